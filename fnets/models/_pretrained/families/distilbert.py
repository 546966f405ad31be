"""DistilBERT (Sanh et al., 2019): BERT under other names, with no token types."""

from fnets.models._pretrained.families.base import Family
from fnets.models._pretrained.families.bert import BERT

DISTILBERT = Family(
    class_name="DistilBert",
    prefix="distilbert.",
    sizes={**BERT.sizes, "width": "dim", "depth": "n_layers", "heads": "n_heads", "hidden": "hidden_dim"},
    options={"activation": "activation", "dropout": "dropout"},
    layers={
        "encoder.words": "embeddings.word_embeddings",
        "encoder.positions": "embeddings.position_embeddings",
        "encoder.norm": "embeddings.LayerNorm",
        "encoder.layer{}.attention.query": "transformer.layer.{}.attention.q_lin",
        "encoder.layer{}.attention.key": "transformer.layer.{}.attention.k_lin",
        "encoder.layer{}.attention.value": "transformer.layer.{}.attention.v_lin",
        "encoder.layer{}.attention.output": "transformer.layer.{}.attention.out_lin",
        "encoder.layer{}.norm1": "transformer.layer.{}.sa_layer_norm",
        "encoder.layer{}.fc1": "transformer.layer.{}.ffn.lin1",
        "encoder.layer{}.fc2": "transformer.layer.{}.ffn.lin2",
        "encoder.layer{}.norm2": "transformer.layer.{}.output_layer_norm",
    },
    text_head={"head.pooler": "pre_classifier", "head.fc": "classifier"},
    text_head_fields=lambda config: {"pooling": "first", "pooler": "relu"},
    special_tokens=BERT.special_tokens,
)

FAMILIES = {"distilbert": DISTILBERT}
