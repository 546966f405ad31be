"""The family of Transformers that computes what an `Encoder` does, and its config.json."""

import dataclasses
from typing import Any

from fnets.models._pretrained.encoder import Encoder
from fnets.models._pretrained.families import Family, Fields, known_families
from fnets.models._pretrained.names import ACTIVATION_BY_NAME, NAME_OF_ACTIVATION

# Beside the sizes, the fields that decide the states of the last block.
_OF_THE_BLOCKS = (
    "activation",
    "epsilon",
    "norm_first",
    "gated",
    "distance_bias",
    "rotary_base",
    "window",
    "window_layers",
    "window_rotary_base",
)


def _fields_of(module: Encoder) -> Fields:
    fields = {field.name: getattr(module, field.name) for field in dataclasses.fields(module)}
    fields["activation"] = NAME_OF_ACTIVATION[module.activation]
    if module.pooler:
        fields["pooler"] = NAME_OF_ACTIVATION[module.pooler]
    return fields


@dataclasses.dataclass(frozen=True)
class Architecture:
    """An `Encoder` as a member of one family.

    What a family can hold is found by reading its config.json back, so the tables are the only source of that.
    """

    module: Encoder
    model_type: str

    @property
    def family(self) -> Family:
        return known_families()[self.model_type]

    def config(self, pad_id: int) -> dict[str, Any]:
        """The config.json of the encoder without a head. `pad_id` is that of the tokenizer."""
        if self.module.padding_id is not None:
            pad_id = self.module.padding_id
        family = self.family
        fields = _fields_of(self.module)
        config = {
            "architectures": [f"{family.class_name}Model"],
            "model_type": self.model_type,
            "dtype": "float32",
            "pad_token_id": pad_id,
            "bos_token_id": fields["cls_id"],
            "eos_token_id": fields["sep_id"],
        }
        config |= {key: fields[field] for field, key in {**family.sizes, **family.options}.items()}
        config |= family.settings(fields)
        config[family.sizes["positions"]] += family.first_position(config)
        return config

    def head_config(self, *, for_words: bool) -> dict[str, Any]:
        """What the family's own head changes in that config.json."""
        level = "Token" if for_words else "Sequence"
        name = f"{self.family.class_name}For{level}Classification"
        return {"architectures": [name], **self.family.head_settings(_fields_of(self.module))}

    def head_fields(self, *, for_words: bool) -> dict[str, Any]:
        """The fields of the family's own head. Where the family has a choice, they follow the module's."""
        fields = self.family.head_fields(self.head_config(for_words=for_words), for_words=for_words)
        pooler = fields.get("pooler")
        if pooler:
            pooler = ACTIVATION_BY_NAME[pooler]
        return {"pooler_norm": False} | fields | {"pooler": pooler}

    def has_head(self, *, for_words: bool) -> bool:
        """Whether the module's head is the family's own."""
        module = self.module
        if module.linear_probe and not for_words:
            return False
        own = {"pooling": module.pooling or "mean", "pooler": module.pooler, "pooler_norm": module.pooler_norm}
        return all(own[name] == value for name, value in self.head_fields(for_words=for_words).items())

    def lacking_fields(self) -> list[str]:
        """The fields of the module whose values this family cannot have."""
        fields = _fields_of(self.module)
        defaults = {field.name: field.default for field in dataclasses.fields(Encoder)}
        read_back = defaults | self.family.encoder_fields(self.config(pad_id=0))
        lacking = [name for name in _OF_THE_BLOCKS if read_back[name] != fields[name]]
        if self.module.padding_id not in (None, read_back["padding_id"]):
            lacking.append("padding_id")
        if self.module.token_types and self.family.token_types is None:
            lacking.append("token_types")
        return lacking


def architecture_of(module: Encoder, *, for_words: bool) -> Architecture:
    """The module's own family, if that fits.

    An older artifact does not name its family. It gets the first family that fits, preferably one with its head.
    """
    everyone = [Architecture(module, model_type) for model_type in known_families()]
    fitting = [architecture for architecture in everyone if not architecture.lacking_fields()]
    own = [architecture for architecture in fitting if architecture.model_type == module.model_type]
    with_head = [architecture for architecture in fitting if architecture.has_head(for_words=for_words)]
    for candidates in (own, with_head, fitting):
        if candidates:
            return candidates[0]
    nearest = min(everyone, key=lambda one: (one.model_type != module.model_type, len(one.lacking_fields())))
    values = ", ".join(f"{name}={getattr(module, name)!r}" for name in nearest.lacking_fields())
    raise ValueError(
        f"This Encoder has {values}, which a {nearest.family.class_name}Model of Transformers cannot have. Train it "
        "without giving Encoder.from_pretrained those fields."
    )


def transformers_head_fields(module: Encoder, *, for_words: bool) -> dict[str, Any]:
    """The fields that give this encoder the head that Transformers has for its family."""
    return architecture_of(module, for_words=for_words).head_fields(for_words=for_words)
