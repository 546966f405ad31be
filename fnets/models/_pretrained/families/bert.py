"""BERT (Devlin et al., 2019), and those that share its shape, such as MiniLM, E5 and BGE."""

from fnets.models._pretrained.families.base import Family

BERT = Family(
    class_name="Bert",
    prefix="bert.",
    sizes={
        "vocab_size": "vocab_size",
        "positions": "max_position_embeddings",
        "width": "hidden_size",
        "depth": "num_hidden_layers",
        "heads": "num_attention_heads",
        "hidden": "intermediate_size",
    },
    options={"activation": "hidden_act", "dropout": "hidden_dropout_prob", "epsilon": "layer_norm_eps"},
    layers={
        "encoder.words": "embeddings.word_embeddings",
        "encoder.positions": "embeddings.position_embeddings",
        "encoder.norm": "embeddings.LayerNorm",
        "encoder.layer{}.attention.query": "encoder.layer.{}.attention.self.query",
        "encoder.layer{}.attention.key": "encoder.layer.{}.attention.self.key",
        "encoder.layer{}.attention.value": "encoder.layer.{}.attention.self.value",
        "encoder.layer{}.attention.output": "encoder.layer.{}.attention.output.dense",
        "encoder.layer{}.norm1": "encoder.layer.{}.attention.output.LayerNorm",
        "encoder.layer{}.fc1": "encoder.layer.{}.intermediate.dense",
        "encoder.layer{}.fc2": "encoder.layer.{}.output.dense",
        "encoder.layer{}.norm2": "encoder.layer.{}.output.LayerNorm",
    },
    text_head={"head.pooler": "pooler.dense", "head.fc": "classifier"},
    text_head_fields=lambda config: {"pooling": "first", "pooler": "tanh"},
    special_tokens={role: f"[{role.upper()}]" for role in ("cls", "sep", "unk", "pad", "mask")},
    token_types="embeddings.token_type_embeddings.weight",
    idle_pooler="pooler.dense",
)

FAMILIES = {"bert": BERT}
