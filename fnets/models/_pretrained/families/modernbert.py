"""ModernBERT (Warner et al., 2024): norms first, rotary positions, gated layers, and windows in most blocks."""

from typing import Any

from fnets.models._pretrained.families.base import Config, Family, Fields, Slice
from fnets.models._pretrained.families.bert import BERT

_HEAD = {"head.pooler": "head.dense", "head.norm": "head.norm", "head.fc": "classifier"}


def _rotary_base(config: Config, kind: str, older_key: str, default: float) -> float:
    given = (config.get("rope_parameters") or {}).get(kind) or {}
    if given.get("rope_type", "default") != "default" or config.get("rope_scaling"):
        raise NotImplementedError("scaled rotary positions")
    return float(given.get("rope_theta") or config.get(older_key) or default)


def _fields(config: Config) -> dict[str, Any]:
    layers = range(config["num_hidden_layers"])
    every = config.get("global_attn_every_n_layers", 3)
    if config.get("layer_types"):
        window_layers = tuple(n for n, kind in enumerate(config["layer_types"]) if kind == "sliding_attention")
    else:
        window_layers = tuple(n for n in layers if n % every)
    return {
        "norm_first": True,
        "gated": True,
        "epsilon": config.get("norm_eps", 1e-5),
        "dropout": config.get("mlp_dropout", 0.0),
        "window": config.get("local_attention", 128) // 2,
        "window_layers": window_layers,
        "rotary_base": _rotary_base(config, "full_attention", "global_rope_theta", 160_000),
        "window_rotary_base": _rotary_base(config, "sliding_attention", "local_rope_theta", 10_000),
    }


def _settings(fields: Fields) -> dict[str, Any]:
    """Under the keys of Transformers 5, and under the older keys, which other runtimes read."""
    layers = range(fields["depth"])
    window_layers = fields["window_layers"]
    settings = {
        "norm_eps": fields["epsilon"],
        "mlp_dropout": fields["dropout"],
        "local_attention": 2 * (fields["window"] or 0),
        "layer_types": ["sliding_attention" if n in window_layers else "full_attention" for n in layers],
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": fields["rotary_base"]},
            "sliding_attention": {"rope_type": "default", "rope_theta": fields["window_rotary_base"]},
        },
        "global_rope_theta": fields["rotary_base"],
        "local_rope_theta": fields["window_rotary_base"],
        "cls_token_id": fields["cls_id"],
        "sep_token_id": fields["sep_id"],
    }
    for every in range(1, fields["depth"] + 1):
        if window_layers == tuple(n for n in layers if n % every):
            settings["global_attn_every_n_layers"] = every
    return settings


def _head_settings(fields: Fields) -> dict[str, Any]:
    return {
        "classifier_activation": fields["pooler"] or "gelu",
        "classifier_pooling": "cls" if fields["pooling"] == "first" else "mean",
    }


def _head_fields(config: Config) -> dict[str, Any]:
    return {"pooler": config.get("classifier_activation", "gelu"), "pooler_norm": True}


def _text_head_fields(config: Config) -> dict[str, Any]:
    pooling = "mean" if config.get("classifier_pooling") == "mean" else "first"
    return _head_fields(config) | {"pooling": pooling}


MODERNBERT = Family(
    class_name="ModernBert",
    prefix="model.",
    sizes=BERT.sizes,
    options={"activation": "hidden_activation"},
    layers={
        "encoder.words": "embeddings.tok_embeddings",
        "encoder.norm": "embeddings.norm",
        "encoder.layer{}.norm1": "layers.{}.attn_norm",
        "encoder.layer{}.attention.query": Slice("layers.{}.attn.Wqkv", 0, of=3),
        "encoder.layer{}.attention.key": Slice("layers.{}.attn.Wqkv", 1, of=3),
        "encoder.layer{}.attention.value": Slice("layers.{}.attn.Wqkv", 2, of=3),
        "encoder.layer{}.attention.output": "layers.{}.attn.Wo",
        "encoder.layer{}.norm2": "layers.{}.mlp_norm",
        "encoder.layer{}.fc1": "layers.{}.mlp.Wi",
        "encoder.layer{}.fc2": "layers.{}.mlp.Wo",
        "encoder.last_norm": "final_norm",
    },
    text_head=_HEAD,
    text_head_fields=_text_head_fields,
    word_head=_HEAD,
    word_head_fields=_head_fields,
    special_tokens=BERT.special_tokens,
    fields=_fields,
    settings=_settings,
    head_settings=_head_settings,
    bias_flags={
        "norm": "norm_bias",
        "Wqkv": "attention_bias",
        "attn.Wo": "attention_bias",
        "mlp.Wi": "mlp_bias",
        "mlp.Wo": "mlp_bias",
        "head.dense": "classifier_bias",
    },
)

FAMILIES = {"modernbert": MODERNBERT}
