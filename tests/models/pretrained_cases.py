"""Synthetic folders with one setting or a few each, on which Transformers and Sentence Transformers were recorded."""

from tests.models.bert_folder import WIDTH, WORDS, Folder

TEXTS = ["A good film.", "", " Ann films badly ", "a bad film . ann films a good film . Ann films a bad film badly"]
ODD_TEXTS = ["Ann ÁNN ann a字a", "good[SEP] [sep] [PAD]film", "a.film goodly Zebra zebras <x>a", " films\n"]
SENTENCE = ["Ann", "films", "a", "good", "film", "badly"]

BERT, MODEL, POOL = "sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"
TOKENIZER = "tokenizer_config.json"


def steps(*kinds, encoder="", package="sentence_transformers.models"):
    paths = [encoder, *(f"{number}_{kind}" for number, kind in enumerate(kinds[1:], 1))]
    return [
        {"idx": number, "name": str(number), "path": path, "type": f"{package}.{kind}"}
        for number, (kind, path) in enumerate(zip(kinds, paths, strict=True))
    ]


def pool(**settings):
    return {"word_embedding_dimension": WIDTH, **settings}


def prompt(text):
    return {"prompts": {"query": text, "document": "bad "}, "default_prompt_name": "query"}


def added(content, special=False, **options):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"content": content, **plain, "special": special} | options


def tokenizer_json(template=("[CLS]", "A", "[SEP]"), lowercase=True, more=(), **parts):
    single = [{"Sequence" if id == "A" else "SpecialToken": {"id": id, "type_id": 0}} for id in template]
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    special = {token: {"id": token, "ids": [id], "tokens": [token]} for id, token in enumerate(WORDS[:4])}
    normalizer = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": lowercase}
    model = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "version": "1.0",
        "added_tokens": [*({"id": id, **added(token, True)} for id, token in enumerate(WORDS[:4])), *more],
        "normalizer": {"type": "BertNormalizer", **normalizer},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special},
        "model": {"type": "WordPiece", **model, "vocab": {word: id for id, word in enumerate(WORDS)}},
    } | parts


PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]"}
NORMALIZED = steps("Transformer", "Pooling", "Normalize")

# For each case, its files. "config.json" holds arguments of `Folder`.
EMBEDDERS = {
    "max_seq_length before model_max_length, and do_lower_case": {
        BERT: {"max_seq_length": 9, "do_lower_case": True},
        TOKENIZER: {"model_max_length": 5, "do_lower_case": False},
    },
    "a subfolder with an older file name, and truncation on the left": {
        "config.json": {"kind": "distilbert", "layer_norm_eps": 0.5, "sinusoidal_pos_embds": True},
        "modules.json": steps("Transformer", "Pooling", encoder="0_Transformer"),
        "0_Transformer/sentence_distilbert_config.json": {"max_seq_length": 7},
        f"0_Transformer/{TOKENIZER}": {"truncation_side": "left"},
    },
    "arguments for the tokenizer and the configuration": {
        BERT: {
            "max_seq_length": 9,
            "tokenizer_args": {"model_max_length": 6, "do_lower_case": False},
            "config_args": {"layer_norm_eps": 0.5, "hidden_act": "relu"},
            "model_args": {"attn_implementation": "eager"},
        },
    },
    "the newer layout, with a prompt and truncate_dim after Normalize": {
        "modules.json": steps(
            "Transformer", "Pooling", "Normalize", package="sentence_transformers.sentence_transformer.modules"
        ),
        BERT: {
            "transformer_task": "feature-extraction",
            "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
            "module_output_name": "token_embeddings",
        },
        POOL: {"embedding_dimension": WIDTH, "pooling_mode": ["mean"], "include_prompt": True},
        "2_Normalize/config.json": {"module_input_name": "sentence_embedding"},
        MODEL: prompt("good films.") | {"model_type": "SentenceTransformer", "truncate_dim": 5},
        TOKENIZER: {"model_max_length": 10},
    },
    "a prompt that the mean leaves out": {
        POOL: pool(pooling_mode_mean_tokens=True, include_prompt=False),
        MODEL: prompt("Ann films ") | {"truncate_dim": 3},
    },
    "a prompt that the first token leaves out": {
        POOL: pool(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False, include_prompt=False),
        MODEL: prompt("good "),
    },
    "include_prompt with no default prompt, and the truncation of tokenizer.json": {
        POOL: pool(include_prompt=False),
        MODEL: prompt("good ") | {"default_prompt_name": None, "truncate_dim": 100},
        "tokenizer.json": tokenizer_json(
            truncation={"direction": "Left", "max_length": 5, "strategy": "LongestFirst", "stride": 0}
        ),
    },
}
TOKENIZERS = {
    "defaults": {},
    "cased without accents or Chinese": {
        TOKENIZER: {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False}
    },
    "do_lower_case keeps accents": {TOKENIZER: {"do_lower_case": False}, BERT: {"do_lower_case": True}},
    "do_basic_tokenize and never_split": {TOKENIZER: {"do_basic_tokenize": False, "never_split": ["a.film"]}},
    "split_special_tokens": {TOKENIZER: {"split_special_tokens": True}, "tokenizer.json": tokenizer_json()},
    "special_tokens_map": {
        TOKENIZER: {"sep_token": "[SEP]"},
        "special_tokens_map.json": {"sep_token": "[PAD]", "cls_token": {"content": "good", "single_word": True}},
    },
    "additional_special_tokens": {TOKENIZER: {"additional_special_tokens": ["Ann", "film"]}},
    "added_tokens": {"added_tokens.json": {"zebra": 13, "<x>": 14}},
    "added_tokens_decoder": {
        TOKENIZER: {"added_tokens_decoder": {13: added("zebra", single_word=True), 14: added("<x>", True)}},
        "special_tokens_map.json": {"sep_token": "[PAD]"},
    },
    "added tokens of tokenizer.json": {"tokenizer.json": tokenizer_json(more=[{"id": 13, **added("zebra")}])},
    "BERT's class lowers the case by default": {
        TOKENIZER: {"tokenizer_class": "BertTokenizer"},
        "tokenizer.json": tokenizer_json(lowercase=False),
    },
    "the plain class keeps its tokenizer.json": {
        TOKENIZER: PLAIN | {"do_lower_case": True},
        "tokenizer.json": tokenizer_json(lowercase=False),
    },
    "texts are not stripped": {
        TOKENIZER: PLAIN,
        "tokenizer.json": tokenizer_json(
            pre_tokenizer={"type": "Split", "pattern": {"String": " "}, "behavior": "Isolated", "invert": False},
            post_processor={"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        ),
    },
}
CLASSIFIERS = {
    f"{kind} {head}": {
        "config.json": {"kind": kind, "head": head, "labels": ("z", "a", "m"), "depth": 2 if head == "Token" else 1},
        "modules.json": None,
        TOKENIZER: {"model_max_length": 11},
    }
    for kind in ("bert", "distilbert")
    for head in ("Sequence", "Token")
}

RETRIEVERS = {
    "two prompts and the dot product": {
        MODEL: {"prompts": {"query": "good films. ", "document": "bad "}, "similarity_fn_name": "dot"},
    },
    "prompts that the mean leaves out, and Euclid's distance": {
        POOL: pool(include_prompt=False),
        MODEL: {"prompts": {"query": "Ann films ", "document": "a "}, "similarity_fn_name": "euclidean"},
    },
    "a default prompt that documents do not get, and one that fuses with a word": {
        MODEL: {
            "prompts": {"query": "film", "passage": "bad ", "other": "good "},
            "default_prompt_name": "other",
            "similarity_fn_name": "manhattan",
        },
    },
    "a prompt that truncation on the left cuts off": {
        POOL: pool(include_prompt=False),
        MODEL: prompt("a good "),
        TOKENIZER: {"truncation_side": "left"},
    },
}
QUERY = "s good film"
PAIRS = [("Ann films", "a good film"), ("s", ""), ("a bad film . " * 3, "Ann films badly . " * 2)]
SCORER = {"head": "Sequence", "labels": ("score",)}
OLDER_CROSS_ENCODER = {"config.json": SCORER, "modules.json": None, TOKENIZER: {"model_max_length": 12}}
CROSS_ENCODER = OLDER_CROSS_ENCODER | {
    "modules.json": steps("Transformer", package="sentence_transformers.base.modules"),
    BERT: {"transformer_task": "sequence-classification"},
    MODEL: {"model_type": "CrossEncoder"},
}
IDENTITY = "torch.nn.modules.linear.Identity"
CROSS_ENCODERS = {
    "no activation is named": OLDER_CROSS_ENCODER,
    "a cross-encoder's prompt, case, length and activation": CROSS_ENCODER
    | {
        MODEL: prompt("Ann ") | {"model_type": "CrossEncoder", "activation_fn": IDENTITY},
        BERT: CROSS_ENCODER[BERT] | {"max_seq_length": 10, "do_lower_case": True},
        TOKENIZER: {"do_lower_case": False},
    },
    "model_input_names without token types": OLDER_CROSS_ENCODER
    | {TOKENIZER: {"model_max_length": 12, "model_input_names": ["input_ids", "attention_mask"]}},
    "DistilBERT's tokenizer gives no token types": OLDER_CROSS_ENCODER
    | {TOKENIZER: {"model_max_length": 12, "tokenizer_class": "DistilBertTokenizer"}},
    "the plain class gives no token types": OLDER_CROSS_ENCODER
    | {
        TOKENIZER: PLAIN | {"model_max_length": 12},
        "tokenizer.json": tokenizer_json(
            post_processor={"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]}
        ),
    },
    "BERT's class brings its own template": OLDER_CROSS_ENCODER
    | {
        "tokenizer.json": tokenizer_json(
            post_processor={"type": "RobertaProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]}
        ),
    },
    "a cross-encoder that regresses": CROSS_ENCODER | {"config.json": SCORER | {"problem_type": "regression"}},
    "a sigmoid on several labels": CROSS_ENCODER
    | {
        "config.json": {"head": "Sequence"},
        MODEL: {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.activation.Sigmoid"},
    },
    "BERT with the label entailment": OLDER_CROSS_ENCODER
    | {"config.json": {"head": "Sequence", "labels": ("contradiction", "entailment")}},
}


def write(path, files):
    """A folder of Sentence Transformers with these files. None leaves a file out."""
    files = {"modules.json": steps("Transformer", "Pooling"), POOL: pool()} | files
    config = {"vocab_size": 16, "max_position_embeddings": 12} | files.pop("config.json", {})
    path.mkdir(exist_ok=True)
    folder = Folder(path / (files["modules.json"] or [{"path": ""}])[0]["path"], **config)
    folder.path = path
    for name, contents in files.items():
        if contents is not None:
            folder.write(name, contents)
    return path
