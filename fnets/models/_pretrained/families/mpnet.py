"""MPNet (Song et al., 2020): RoBERTa, with a bias for the distance of two tokens that all blocks share."""

import dataclasses

from fnets.models._pretrained.families.roberta import ROBERTA

MPNET = dataclasses.replace(
    ROBERTA,
    class_name="MPNet",
    prefix="mpnet.",
    layers={
        **ROBERTA.layers,
        "encoder.distances": "encoder.relative_attention_bias",
        "encoder.layer{}.attention.query": "encoder.layer.{}.attention.attn.q",
        "encoder.layer{}.attention.key": "encoder.layer.{}.attention.attn.k",
        "encoder.layer{}.attention.value": "encoder.layer.{}.attention.attn.v",
        "encoder.layer{}.attention.output": "encoder.layer.{}.attention.attn.o",
        "encoder.layer{}.norm1": "encoder.layer.{}.attention.LayerNorm",
    },
    special_tokens={**ROBERTA.special_tokens, "unk": "[UNK]"},
    fields=lambda config: {"distance_bias": True},
    padding_id=lambda config: 1,
    token_types=None,
)

FAMILIES = {"mpnet": MPNET}
