"""A tiny random language model of each family, as Transformers saves one. `record.py` runs that library on them."""

import json

import numpy as np
from safetensors.numpy import save_file

WIDTH, HIDDEN, DEPTH, HEADS, KV_HEADS, HEAD_SIZE, CONTEXT, ROWS = 16, 24, 2, 4, 2, 6, 200, 48
KINDS = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "t5", "flan"]
WORDS = ["a", "good", "bad", "film", "user", "."]
PROMPTS = ["a good film .", "bad", "a bad film . good " * 18 + "a", "a a film"]  # The third is past a page and a tile.
CONTINUATIONS = [" a bad film", " .", " good" * 40]
STRIDE = 9  # Of the logits, only those of every ninth token are recorded.
NEW_TOKENS = 12
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ '<turn>' + message.role[:4] + ' ' }}"
    "{% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %} {% endfor %}"
    "{% if add_generation_prompt %}<turn>assi {% endif %}"
)
CHAT = [
    {"role": "user", "content": "a good film"},
    {"role": "assistant", "content": "bad . "},
    {"role": "user", "content": "a film"},
]
# Settings of generation_config.json, and the kinds for which they are recorded.
SETTINGS = {
    "greedy": ({}, KINDS),
    "beam": ({"num_beams": 3}, KINDS),
    "penalty": ({"repetition_penalty": 1.7, "min_new_tokens": 4, "suppress_tokens": [9, 12]}, ["gpt2", "t5"]),
    "no repeats": ({"no_repeat_ngram_size": 2, "begin_suppress_tokens": list(range(5, 25))}, ["llama", "flan"]),
    "two ends": ({"num_beams": 4, "eos_token_id": [2, 11, 20], "length_penalty": 0.3}, ["gpt2", "t5"]),
    "early": ({"num_beams": 4, "eos_token_id": [2, 11, 20], "early_stopping": True}, ["gpt2", "t5"]),
    "never": ({"num_beams": 2, "eos_token_id": [2, 11, 20], "early_stopping": "never"}, ["gpt2", "t5"]),
    "beam penalty": ({"num_beams": 3, "repetition_penalty": 1.5, "min_length": 9, "eos_token_id": [2, 11]}, ["gpt2"]),
}
SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<turn>"]


def _pieces(space):
    """A vocabulary and merges that spell each word, with and without a space before it."""
    merges = [[word[:n], word[n]] for word in WORDS for n in range(1, len(word))] + [[space, word] for word in WORDS]
    return list(dict.fromkeys([*SPECIAL, space, *"".join(WORDS), *map("".join, merges)])), merges


def _template(*names):
    def pieces(text):
        kinds = [("Sequence", text) if name == "A" else ("SpecialToken", name) for name in names]
        return [{kind: {"id": name, "type_id": 0}} for kind, name in kinds]

    special = {token: {"id": token, "ids": [id], "tokens": [token]} for id, token in enumerate(SPECIAL)}
    return {
        "type": "TemplateProcessing",
        "single": pieces("A"),
        "pair": pieces("A") + pieces("B"),
        "special_tokens": special,
    }


def _tokenizer(kind):
    """The tokenizer.json and its class."""
    options = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    definition = {"version": "1.0", "added_tokens": [{"id": n, "content": x, **options} for n, x in enumerate(SPECIAL)]}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    if kind in ("t5", "flan"):
        scores = [[piece, 0.0 if piece in SPECIAL else -1.0] for piece in _pieces("▁")[0]]
        model = {"type": "Unigram", "unk_id": 3, "vocab": scores}
        parts = {"pre_tokenizer": spaces, "decoder": spaces, "post_processor": _template("A", "</s>")}
        return definition | parts | {"model": model}, "PreTrainedTokenizerFast"
    pieces, merges = _pieces("▁" if kind in ("llama", "mistral") else "Ġ")
    model = {"type": "BPE", "vocab": {piece: id for id, piece in enumerate(pieces)}, "merges": merges}
    if kind in ("llama", "mistral"):
        model |= {"byte_fallback": True, "unk_token": "<unk>"}
        parts = {"pre_tokenizer": spaces, "decoder": spaces, "post_processor": _template("<s>", "A")}
        return definition | parts | {"model": model}, "LlamaTokenizer" if kind == "llama" else "PreTrainedTokenizerFast"
    split = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return definition | {"pre_tokenizer": split, "decoder": split, "model": model}, "GPT2Tokenizer"


def _gpt2():
    config = {"architectures": ["GPT2LMHeadModel"], "n_embd": WIDTH, "n_head": HEADS, "n_layer": DEPTH}
    layers = {"ln_1": (WIDTH,), "ln_2": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    layers |= {"mlp.c_fc": (WIDTH, 4 * WIDTH), "mlp.c_proj": (4 * WIDTH, WIDTH)}
    layers = {f"h.{n}.{name}": shape for n in range(DEPTH) for name, shape in layers.items()} | {"ln_f": (WIDTH,)}
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[-1:] for name, shape in layers.items()}
    return config | {"n_positions": CONTEXT}, shapes | {"wte.weight": (ROWS, WIDTH), "wpe.weight": (CONTEXT, WIDTH)}


def _llama(kind):
    config = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": DEPTH, "head_dim": HEAD_SIZE}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "max_position_embeddings": CONTEXT}
    band = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    config |= {
        "llama": {"attention_bias": True, "mlp_bias": True, "rope_theta": 100.0},
        "mistral": {"sliding_window": 9, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        "qwen2": {"tie_word_embeddings": True, "sliding_window": 4, "rms_norm_eps": 0.01},
        "qwen3": {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    }[kind]
    if kind == "llama":
        config["rope_scaling"] = {"rope_type": "llama3", "factor": 8.0, **band}
    inner, narrow = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
    attention = {
        "q_proj": (inner, WIDTH),
        "k_proj": (narrow, WIDTH),
        "v_proj": (narrow, WIDTH),
        "o_proj": (WIDTH, inner),
    }
    mlp = {"gate_proj": (HIDDEN, WIDTH), "up_proj": (HIDDEN, WIDTH), "down_proj": (WIDTH, HIDDEN)}
    matrices = {f"self_attn.{name}": x for name, x in attention.items()} | {f"mlp.{name}": x for name, x in mlp.items()}
    block = {f"{name}.weight": shape for name, shape in matrices.items()}
    block |= {"input_layernorm.weight": (WIDTH,), "post_attention_layernorm.weight": (WIDTH,)}
    biased = {"llama": list(matrices), "qwen2": list(matrices)[:3]}.get(kind, [])
    block |= {f"{name}.bias": matrices[name][:1] for name in biased}
    if kind == "qwen3":
        block |= {"self_attn.q_norm.weight": (HEAD_SIZE,), "self_attn.k_norm.weight": (HEAD_SIZE,)}
    shapes = {f"model.layers.{n}.{name}": shape for n in range(DEPTH) for name, shape in block.items()}
    shapes |= {"model.embed_tokens.weight": (ROWS, WIDTH), "model.norm.weight": (WIDTH,)}
    if kind != "qwen2":
        shapes["lm_head.weight"] = (ROWS, WIDTH)
    return config | {"architectures": [f"{kind.capitalize()}ForCausalLM"]}, shapes


def _t5(kind):
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}
    config |= {"d_model": WIDTH, "d_ff": HIDDEN, "d_kv": HEAD_SIZE, "num_heads": HEADS, "num_layers": DEPTH}
    config |= {"n_positions": CONTEXT, "decoder_start_token_id": 0}
    shapes = {"shared.weight": (ROWS, WIDTH)}
    feed_forward = {"wi": (HIDDEN, WIDTH), "wo": (WIDTH, HIDDEN)}
    if kind == "flan":
        config |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": DEPTH - 1}
        config |= {"relative_attention_num_buckets": 12, "relative_attention_max_distance": 20}
        shapes["lm_head.weight"] = (ROWS, WIDTH)
        feed_forward = {"wi_0": (HIDDEN, WIDTH), "wi_1": (HIDDEN, WIDTH), "wo": (WIDTH, HIDDEN)}
    attention = dict.fromkeys("qkv", (HEADS * HEAD_SIZE, WIDTH)) | {"o": (WIDTH, HEADS * HEAD_SIZE)}
    parts = {"SelfAttention": attention, "EncDecAttention": attention, "DenseReluDense": feed_forward}
    for stack, depth in (("encoder", DEPTH), ("decoder", config.get("num_decoder_layers", DEPTH))):
        buckets = config.get("relative_attention_num_buckets", 32)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = (buckets, HEADS)
        shapes[f"{stack}.final_layer_norm.weight"] = (WIDTH,)
        own = [part for part in parts if stack == "decoder" or part != "EncDecAttention"]
        for layer, part in ((f"{stack}.block.{n}.layer.{m}", part) for n in range(depth) for m, part in enumerate(own)):
            shapes[f"{layer}.layer_norm.weight"] = (WIDTH,)
            shapes |= {f"{layer}.{part}.{name}.weight": shape for name, shape in parts[part].items()}
    return config, shapes


def write(folder, kind, *, config=None, generation=None, tokenizer=None, dtype=np.float32):
    """The folder. The dicts add to, or replace, the entries of their files."""
    own, shapes = _gpt2() if kind == "gpt2" else _t5(kind) if kind in ("t5", "flan") else _llama(kind)
    rng = np.random.default_rng(KINDS.index(kind))
    tensors = {}
    for name, shape in shapes.items():
        is_scale = len(shape) == 1 and name.endswith("weight")
        tensors[name] = (rng.normal(size=shape) * (0.2 if len(shape) == 1 else 0.4) + is_scale).astype(dtype)
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    definition, tokenizer_class = _tokenizer(kind)
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    files = {
        "config.json": {"model_type": kind, "vocab_size": ROWS, **ids, **own, **(config or {})},
        "generation_config.json": ids
        | {"decoder_start_token_id": own.get("decoder_start_token_id"), **(generation or {})},
        "tokenizer.json": definition,
        "tokenizer_config.json": {
            "tokenizer_class": tokenizer_class,
            "chat_template": TEMPLATE,
            **named,
            **(tokenizer or {}),
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents))
    return folder
