"""What a family of encoders states about itself."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fnets.runtime import modules_of

Config = Mapping[str, Any]
"""The contents of a config.json."""


class Slice(NamedTuple):
    """One of several equal layers that are stored as one."""

    name: str
    number: int
    of: int


@dataclasses.dataclass(frozen=True)
class Family:
    """How an `Encoder` is read from the files of one architecture.

    Attributes:
        prefix: what stands before the encoder's weights in a model that has a head.
        sizes: for each size of the `Encoder`, its key in config.json.
        options: the same for fields that have a default.
        layers: for each layer of the `Encoder`, its name among the weights. `{}` stands for a block's number.
        text_head, word_head: the same for a head that labels texts, and for one that tags words.
        text_head_fields, word_head_fields: the fields that describe those heads.
        special_tokens: the tokens for each role, where the tokenizer's files name none.
        fields: any further fields. It raises NotImplementedError, naming the setting, for one that no field holds.
        first_position: the row of the table of positions that a text's first token has.
        token_types: the table that tells the texts of a pair apart.
        bias_flags: for layers whose names end so, the key in config.json without which they have no bias.
    """

    prefix: str
    sizes: Mapping[str, str]
    options: Mapping[str, str]
    layers: Mapping[str, str | Slice]
    text_head: Mapping[str, str]
    text_head_fields: Callable[[Config], dict[str, Any]]
    special_tokens: Mapping[str, str]
    word_head: Mapping[str, str] = dataclasses.field(default_factory=lambda: {"head.fc": "classifier"})
    word_head_fields: Callable[[Config], dict[str, Any]] = lambda config: {}
    fields: Callable[[Config], dict[str, Any]] = lambda config: {}
    first_position: Callable[[Config], int] = lambda config: 0
    token_types: str | None = None
    bias_flags: Mapping[str, str] = dataclasses.field(default_factory=dict)


@functools.cache
def known_families() -> dict[str, Family]:
    """By the model_type in config.json."""
    families: dict[str, Family] = {}
    for module in modules_of(__package__):
        families |= getattr(module, "FAMILIES", {})
    return families
