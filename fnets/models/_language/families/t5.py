"""T5 (Raffel et al., 2020) and Flan-T5: an encoder and a decoder, with a learned bias by distance and no other."""

from typing import Any

from fnets.models._language.families.base import Family
from fnets.models._pretrained import Config, Fields

_ATTENTION = {"query": "q", "key": "k", "value": "v", "output": "o"}
_FEED_FORWARD = {"encoder": "encoder.block.{}.layer.1", "decoder": "decoder.block.{}.layer.2"}


def _fields(config: Config) -> dict[str, Any]:
    kind = str(config.get("feed_forward_proj", "relu"))
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    return {
        "depth": config.get("num_decoder_layers") or config["num_layers"],
        "kv_heads": config["num_heads"],
        "positions": config.get("n_positions") or 512,
        "activation": config.get("dense_act_fn", activation),
        "gated": config.get("is_gated_act", kind.startswith("gated-")),
        "epsilon": config.get("layer_norm_epsilon", 1e-6),
        "scales_scores": False,
        "scales_output": config.get("scale_decoder_outputs", config.get("tie_word_embeddings") is not False),
        "tied": True,  # Transformers 5 goes by the weights alone.
        "distance_buckets": config.get("relative_attention_num_buckets", 32),
        "farthest": config.get("relative_attention_max_distance", 128),
        "dropout": config.get("dropout_rate", 0.1),
    }


def _settings(fields: Fields) -> dict[str, Any]:
    return {
        "is_encoder_decoder": True,
        "num_decoder_layers": fields["depth"],
        "n_positions": fields["positions"],
        "feed_forward_proj": f"gated-{fields['activation']}" if fields["gated"] else fields["activation"],
        "layer_norm_epsilon": fields["epsilon"],
        "tie_word_embeddings": fields["scales_output"],
        "scale_decoder_outputs": fields["scales_output"],
        "relative_attention_num_buckets": fields["distance_buckets"],
        "relative_attention_max_distance": fields["farthest"],
        "dropout_rate": fields["dropout"],
    }


def _stack(name: str) -> dict[str, str]:
    attention = name + ".block.{}.layer.0"
    return {
        f"{name}.distances": f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{name}.blocks.norm1": f"{attention}.layer_norm",
        **{f"{name}.blocks.attention.{ours}": f"{attention}.SelfAttention.{x}" for ours, x in _ATTENTION.items()},
        f"{name}.blocks.norm2": f"{_FEED_FORWARD[name]}.layer_norm",
        f"{name}.blocks.fc1": f"{_FEED_FORWARD[name]}.DenseReluDense.wi",
        f"{name}.blocks.fc2": f"{_FEED_FORWARD[name]}.DenseReluDense.wo",
        f"{name}.norm": f"{name}.final_layer_norm",
    }


T5 = Family(
    class_name="T5ForConditionalGeneration",
    prefix="",
    sizes={
        "vocab_size": "vocab_size",
        "width": "d_model",
        "encoder_depth": "num_layers",
        "heads": "num_heads",
        "head_size": "d_kv",
        "hidden": "d_ff",
    },
    layers={
        "words": "shared",
        **_stack("encoder"),
        **_stack("decoder"),
        "decoder.blocks.cross_norm": "decoder.block.{}.layer.1.layer_norm",
        **{
            f"decoder.blocks.cross_attention.{ours}": "decoder.block.{}.layer.1.EncDecAttention." + theirs
            for ours, theirs in _ATTENTION.items()
        },
        "output": "lm_head",
    },
    gated_layers={
        f"{name}.blocks.fc1": (f"{layer}.DenseReluDense.wi_0", f"{layer}.DenseReluDense.wi_1")
        for name, layer in _FEED_FORWARD.items()
    },
    fields=_fields,
    settings=_settings,
)

FAMILIES = {"t5": T5}
