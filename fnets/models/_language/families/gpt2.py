"""GPT-2 (Radford et al., 2019): a table of positions, layer norms, and a bias in every projection."""

from typing import Any

from fnets.models._language.architecture import PROJECTIONS
from fnets.models._language.families.base import Family
from fnets.models._pretrained import Config, Fields, Slice


def _fields(config: Config) -> dict[str, Any]:
    for key in ("scale_attn_by_inverse_layer_idx", "add_cross_attention"):
        if config.get(key):
            raise NotImplementedError(f"the setting '{key}'")
    return {
        "kv_heads": config["n_head"],
        "head_size": config["n_embd"] // config["n_head"],
        "hidden": config.get("n_inner") or 4 * config["n_embd"],
        "activation": config.get("activation_function", "gelu_new"),
        "norm": "layer",
        "epsilon": config.get("layer_norm_epsilon", 1e-5),
        "biases": PROJECTIONS,
        "scales_scores": config.get("scale_attn_weights", True),
        "tied": config.get("tie_word_embeddings", True),
        "dropout": config.get("resid_pdrop", 0.1),
        "attention_dropout": config.get("attn_pdrop", 0.1),
    }


def _settings(fields: Fields) -> dict[str, Any]:
    return {
        "n_inner": fields["hidden"],
        "activation_function": fields["activation"],
        "layer_norm_epsilon": fields["epsilon"],
        "scale_attn_weights": fields["scales_scores"],
        "tie_word_embeddings": fields["tied"],
        "resid_pdrop": fields["dropout"],
        "embd_pdrop": fields["dropout"],
        "attn_pdrop": fields["attention_dropout"],
    }


GPT2 = Family(
    class_name="GPT2LMHeadModel",
    prefix="transformer.",
    sizes={
        "vocab_size": "vocab_size",
        "positions": "n_positions",
        "width": "n_embd",
        "depth": "n_layer",
        "heads": "n_head",
    },
    layers={
        "words": "wte",
        "positions": "wpe",
        "decoder.blocks.norm1": "h.{}.ln_1",
        "decoder.blocks.attention.query": Slice("h.{}.attn.c_attn", 0, of=3),
        "decoder.blocks.attention.key": Slice("h.{}.attn.c_attn", 1, of=3),
        "decoder.blocks.attention.value": Slice("h.{}.attn.c_attn", 2, of=3),
        "decoder.blocks.attention.output": "h.{}.attn.c_proj",
        "decoder.blocks.norm2": "h.{}.ln_2",
        "decoder.blocks.fc1": "h.{}.mlp.c_fc",
        "decoder.blocks.fc2": "h.{}.mlp.c_proj",
        "decoder.norm": "ln_f",
        "output": "lm_head",
    },
    fields=_fields,
    settings=_settings,
    is_transposed=False,
)

FAMILIES = {"gpt2": GPT2}
