"""A tiny random model of each family as Transformers saves one. `record_families.py` runs that library on them."""

import json

import numpy as np
from safetensors.numpy import save_file

from tests.models.pretrained_cases import added

WIDTH, HIDDEN, DEPTH, LIMIT = 8, 12, 3, 180
WORDS = ["a", "good", "bad", "film", "ly", "s", "."]
TEXTS = ["a good film .", "", "badly", "a bad film . good films " * 24]  # The last is past every window and bucket.
SPELLED_PADDING = ["<pad>a good<pad><pad> film", "a bad film", "<pad>"]
STRIDE = 7  # Of the states, only every seventh is recorded.
PAIR_LIMIT = 12
PAIRS = [
    (" ".join((["a", "good", "film"] * 5)[:first]), " ".join((["bad", "film", "."] * 5)[:second]))
    for first, second in [(2, 3), (0, 1), (2, 12), (12, 1), (7, 7), (9, 7), (7, 9), (14, 13)]
]
SENTENCE = ["good", "films", "a", "badly"]
KINDS = ["bert", "roberta", "xlm-roberta", "mpnet", "modernbert"]
ANGLED = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
SQUARE = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
SQUARED, NORM = (WIDTH, WIDTH), (WIDTH,)


def _byte_level(special):
    """A vocabulary and merges that spell each word with and without a space before it."""
    merges = [(word[:n], word[n]) for word in WORDS for n in range(1, len(word))] + [("Ġ", word) for word in WORDS[:4]]
    tokens = dict.fromkeys([*special, "Ġ", *"".join(WORDS), *map("".join, merges)])
    return {token: id for id, token in enumerate(tokens)}, merges


def _tokenizer_json(special, separators, **parts):
    def pieces(*names):
        return [{"Sequence" if name in "AB" else "SpecialToken": {"id": name, "type_id": 0}} for name in names]

    cls, _, sep = special[:3]
    processor = {
        "type": "TemplateProcessing",
        "single": pieces(cls, "A", sep),
        "pair": pieces(cls, "A", *[sep] * separators, "B", sep),
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]} for id, token in enumerate(special)},
    }
    tokens = [{"id": id, **added(token, True)} for id, token in enumerate(special)]
    return json.dumps({"version": "1.0", "added_tokens": tokens, "post_processor": processor, **parts})


def _tokenizer_files(kind):
    if kind in ("bert", "mpnet"):
        special = SQUARE if kind == "bert" else [*ANGLED, "[UNK]"]
        return {"vocab.txt": "\n".join([*special, *WORDS, "##ly", "##s"])}
    if kind == "roberta":
        vocabulary, merges = _byte_level(ANGLED)
        return {
            "vocab.json": json.dumps(vocabulary),
            "merges.txt": "\n".join(["#version: 0.2", *map(" ".join, merges)]),
        }
    if kind == "xlm-roberta":
        scored = [[token, -1.0] for token in (*ANGLED, "▁", "ly", "s", *(f"▁{word}" for word in WORDS))]
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
        split = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]}
        model = {"type": "Unigram", "unk_id": 3, "vocab": scored}
        return {"tokenizer.json": _tokenizer_json(ANGLED, 2, pre_tokenizer=split, model=model)}
    vocabulary, merges = _byte_level(SQUARE)
    split = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges}
    roles = dict(zip(("cls_token", "pad_token", "sep_token", "unk_token", "mask_token"), SQUARE, strict=True))
    return {
        "tokenizer.json": _tokenizer_json(SQUARE, 1, pre_tokenizer=split, model=model),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **roles}),
    }


def _with_biases(layers):
    return {f"{n}.weight": shape for n, shape in layers.items()} | {f"{n}.bias": s[:1] for n, s in layers.items()}


def _encoder_shapes(kind, config):
    rows = (config["vocab_size"], WIDTH)
    if kind == "modernbert":
        block = {"attn_norm": NORM, "attn.Wqkv": (3 * WIDTH, WIDTH), "attn.Wo": SQUARED, "mlp_norm": NORM}
        block |= {"mlp.Wi": (2 * HIDDEN, WIDTH), "mlp.Wo": (WIDTH, HIDDEN)}
        layers = {
            f"layers.{n}.{name}": shape for n in range(config["num_hidden_layers"]) for name, shape in block.items()
        }
        layers |= {"embeddings.tok_embeddings": rows, "embeddings.norm": NORM, "final_norm": NORM}
        del layers["layers.0.attn_norm"]
        biased = {name: shape for name, shape in layers.items() if ".attn." in name and config.get("attention_bias")}
        return {f"{name}.weight": shape for name, shape in layers.items()} | _with_biases(biased)
    names = "attn.q attn.k attn.v attn.o LayerNorm"
    *projections, norm = (
        names if kind == "mpnet" else "self.query self.key self.value output.dense output.LayerNorm"
    ).split()
    block = {f"attention.{name}": SQUARED for name in projections} | {f"attention.{norm}": NORM}
    block |= {"intermediate.dense": (HIDDEN, WIDTH), "output.dense": (WIDTH, HIDDEN), "output.LayerNorm": NORM}
    layers = {
        f"encoder.layer.{n}.{name}": shape for n in range(config["num_hidden_layers"]) for name, shape in block.items()
    }
    tables = {"word": rows, "position": (config["max_position_embeddings"], WIDTH)}
    tables |= {} if kind == "mpnet" else {"token_type": (config["type_vocab_size"], WIDTH)}
    shapes = {f"embeddings.{name}_embeddings.weight": shape for name, shape in tables.items()}
    shapes |= {"encoder.relative_attention_bias.weight": (32, 2)} if kind == "mpnet" else {}
    pooler = {"pooler.dense": SQUARED} if kind == "bert" else {}
    return shapes | _with_biases(layers | {"embeddings.LayerNorm": NORM} | pooler)


def _head_shapes(kind, head, outputs):
    last = (outputs, WIDTH)
    if kind == "modernbert":
        return {"head.dense.weight": SQUARED, "head.norm.weight": NORM} | _with_biases({"classifier": last})
    if kind == "bert" or head == "Token":
        return _with_biases({"classifier": last})
    return _with_biases({"classifier.dense": SQUARED, "classifier.out_proj": last})


def write(path, kind, head=None, labels=("score",), **settings):
    """`head` is None, "Sequence" or "Token"."""
    config = {"model_type": kind, "vocab_size": 48, "hidden_size": WIDTH, "intermediate_size": HIDDEN}
    config |= {"num_hidden_layers": DEPTH, "num_attention_heads": 2, "pad_token_id": 1}
    config |= {"max_position_embeddings": LIMIT + (0 if kind in ("bert", "modernbert") else 2)}
    config |= {"architectures": [f"AnyFor{head}Classification" if head else "AnyModel"]}
    config |= {"id2label": dict(enumerate(labels)), "type_vocab_size": 2 if kind == "bert" else 1}
    if kind == "modernbert":
        config |= {"local_attention": 8, "global_attn_every_n_layers": 2, "global_rope_theta": 500.0}
        config |= {"local_rope_theta": 20.0, "classifier_pooling": "mean", "attention_bias": head == "Token"}
        config |= {"bos_token_id": 0, "cls_token_id": 0, "eos_token_id": 2, "sep_token_id": 2}
    config |= settings
    prefix = {"xlm-roberta": "roberta.", "modernbert": "model."}.get(kind, f"{kind}.") if head else ""
    shapes = {prefix + name: shape for name, shape in _encoder_shapes(kind, config).items()}
    shapes |= _head_shapes(kind, head, len(labels)) if head else {}
    rng = np.random.RandomState(0)  # NumPy promises that this one's numbers never change.
    weights = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    weights |= {name: 1 + w / 3 for name, w in weights.items() if name.lower().endswith("norm.weight")}
    path.mkdir(exist_ok=True)
    save_file(weights, path / "model.safetensors")
    for name, text in (_tokenizer_files(kind) | {"config.json": json.dumps(config)}).items():
        (path / name).write_text(text, encoding="utf-8")
    return path
