"""Llama (Touvron et al., 2023), as in SmolLM2, with rotary positions, RMS norms and gated layers.

Mistral adds a window, Qwen2 a bias on queries, keys and values, and Qwen3 a norm on the heads of queries and keys.
"""

import dataclasses
from typing import Any

from fnets.models._language.families.base import Family
from fnets.models._pretrained import Config, Fields
from fnets.runtime import show

_BAND = ("low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_ATTENTION = ("query", "key", "value", "output")


def _rotary_fields(config: Config) -> dict[str, Any]:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = given.get("rope_type", given.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise NotImplementedError(f"rotary positions of the type {show(kind)}")
    if given.get("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        raise NotImplementedError("the setting 'partial_rotary_factor'")
    fields: dict[str, Any] = {"rotary_base": float(given.get("rope_theta") or config.get("rope_theta") or 10_000)}
    if kind != "default":
        fields["rotary_factor"] = float(given["factor"])
    if kind == "llama3":
        fields["rotary_band"] = tuple(given[key] for key in _BAND)
    return fields


def _rotary_settings(fields: Fields) -> dict[str, Any]:
    """Under the older keys, which all versions of Transformers and other runtimes read."""
    scaling = None
    if fields["rotary_band"]:
        band = dict(zip(_BAND, fields["rotary_band"], strict=True))
        scaling = {"rope_type": "llama3", "factor": fields["rotary_factor"], **band}
    elif fields["rotary_factor"] != 1:
        scaling = {"rope_type": "linear", "factor": fields["rotary_factor"]}
    return {"rope_theta": fields["rotary_base"], "rope_scaling": scaling}


def _shared_fields(config: Config) -> dict[str, Any]:
    heads = config["num_attention_heads"]
    return {
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_size": config.get("head_dim") or config["hidden_size"] // heads,
        "activation": config.get("hidden_act", "silu"),
        "gated": True,
        "epsilon": config.get("rms_norm_eps", 1e-6),
        "tied": config.get("tie_word_embeddings", False),
        "attention_dropout": config.get("attention_dropout") or None,
        **_rotary_fields(config),
    }


def _attention_biases(config: Config) -> tuple[str, ...]:
    if config.get("attention_bias"):
        return _ATTENTION
    return ()


def _window(config: Config) -> int | None:
    """The window of Transformers counts the query itself."""
    tokens = config.get("sliding_window", 4096)
    if tokens is None:
        return None
    return tokens - 1


def _window_of_qwen(config: Config) -> int | None:
    if not config.get("use_sliding_window"):
        return None
    first = config.get("max_window_layers", 28)
    has_window = {number >= first for number in range(config["num_hidden_layers"])}
    if config.get("layer_types"):
        has_window = {kind == "sliding_attention" for kind in config["layer_types"]}
    if len(has_window) > 1:
        raise NotImplementedError("a sliding window in only some of its layers")
    if has_window.pop():
        return _window(config)
    return None


def _llama_fields(config: Config) -> dict[str, Any]:
    others = ("fc1", "fc2") if config.get("mlp_bias") else ()
    return _shared_fields(config) | {"biases": (*_attention_biases(config), *others)}


def _mistral_fields(config: Config) -> dict[str, Any]:
    return _shared_fields(config) | {"window": _window(config)}


def _qwen2_fields(config: Config) -> dict[str, Any]:
    return _shared_fields(config) | {"biases": ("query", "key", "value"), "window": _window_of_qwen(config)}


def _qwen3_fields(config: Config) -> dict[str, Any]:
    own = {"biases": _attention_biases(config), "head_norm": True, "window": _window_of_qwen(config)}
    return _shared_fields({"head_dim": 128, **config}) | own


def _settings(fields: Fields) -> dict[str, Any]:
    return {
        "num_key_value_heads": fields["kv_heads"],
        "head_dim": fields["head_size"],
        "hidden_act": fields["activation"],
        "rms_norm_eps": fields["epsilon"],
        "tie_word_embeddings": fields["tied"],
        "attention_dropout": fields["attention_dropout"],
        **_rotary_settings(fields),
    }


def _llama_settings(fields: Fields) -> dict[str, Any]:
    return _settings(fields) | {"attention_bias": "output" in fields["biases"], "mlp_bias": "fc1" in fields["biases"]}


def _mistral_settings(fields: Fields) -> dict[str, Any]:
    tokens = None if fields["window"] is None else fields["window"] + 1
    return _settings(fields) | {"sliding_window": tokens}


def _qwen2_settings(fields: Fields) -> dict[str, Any]:
    return _mistral_settings(fields) | {"use_sliding_window": fields["window"] is not None, "max_window_layers": 0}


def _qwen3_settings(fields: Fields) -> dict[str, Any]:
    return _qwen2_settings(fields) | {"attention_bias": "output" in fields["biases"]}


LLAMA = Family(
    class_name="LlamaForCausalLM",
    prefix="model.",
    sizes={
        "vocab_size": "vocab_size",
        "positions": "max_position_embeddings",
        "width": "hidden_size",
        "depth": "num_hidden_layers",
        "heads": "num_attention_heads",
        "hidden": "intermediate_size",
    },
    layers={
        "words": "embed_tokens",
        "decoder.blocks.norm1": "layers.{}.input_layernorm",
        "decoder.blocks.attention.query": "layers.{}.self_attn.q_proj",
        "decoder.blocks.attention.key": "layers.{}.self_attn.k_proj",
        "decoder.blocks.attention.value": "layers.{}.self_attn.v_proj",
        "decoder.blocks.attention.output": "layers.{}.self_attn.o_proj",
        "decoder.blocks.query_norm": "layers.{}.self_attn.q_norm",
        "decoder.blocks.key_norm": "layers.{}.self_attn.k_norm",
        "decoder.blocks.norm2": "layers.{}.post_attention_layernorm",
        "decoder.blocks.fc1": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
        "decoder.blocks.fc2": "layers.{}.mlp.down_proj",
        "decoder.norm": "norm",
        "output": "lm_head",
    },
    fields=_llama_fields,
    settings=_llama_settings,
)

FAMILIES = {
    "llama": LLAMA,
    "mistral": dataclasses.replace(
        LLAMA, class_name="MistralForCausalLM", fields=_mistral_fields, settings=_mistral_settings
    ),
    "qwen2": dataclasses.replace(LLAMA, class_name="Qwen2ForCausalLM", fields=_qwen2_fields, settings=_qwen2_settings),
    "qwen3": dataclasses.replace(LLAMA, class_name="Qwen3ForCausalLM", fields=_qwen3_fields, settings=_qwen3_settings),
}
