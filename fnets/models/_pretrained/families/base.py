"""What a family of encoders states about itself."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fnets.models._pretrained.names import TORCH_PARAMETERS
from fnets.runtime import registered_in

Config = Mapping[str, Any]
"""The contents of a config.json."""

Fields = Mapping[str, Any]
"""The fields of an `Encoder`, with each activation under the name that Transformers gives it."""


class Slice(NamedTuple):
    """One of several equal layers that are stored as one."""

    name: str
    number: int
    of: int


@dataclasses.dataclass(frozen=True)
class Family:
    """How an `Encoder` is read from the files of one architecture, and written to them.

    Attributes:
        class_name: how its classes in Transformers begin: "Bert" for BertModel.
        prefix: what stands before the encoder's weights in a model that has a head.
        sizes: for each size of the `Encoder`, its key in config.json.
        options: the same for fields that have a default.
        layers: for each layer of the `Encoder`, its name among the weights. `{}` stands for a block's number.
        text_head, word_head: the same for a head that labels texts, and for one that tags words.
        text_head_fields, word_head_fields: the fields that describe those heads.
        special_tokens: the tokens for each role, where the tokenizer's files name none.
        fields: any further fields. It raises NotImplementedError, naming the setting, for one that no field holds.
        settings, head_settings: the reverse of `fields`, and of the two functions for heads.
        padding_id: the token that takes up no position, if the family has one. Its row in the table of positions
            is its id, and a text's rows come after that.
        token_types: the table that tells the texts of a pair apart.
        bias_flags: for layers whose names end so, the key in config.json without which they have no bias.
        idle_pooler: a dense layer that the class without a head has, and that adds nothing to its states.
    """

    class_name: str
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
    settings: Callable[[Fields], dict[str, Any]] = lambda fields: {}
    head_settings: Callable[[Fields], dict[str, Any]] = lambda fields: {}
    padding_id: Callable[[Config], int | None] = lambda config: None
    token_types: str | None = None
    bias_flags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    idle_pooler: str | None = None

    def first_position(self, config: Config) -> int:
        """The row of the table of positions that a text's first token has."""
        padding_id = self.padding_id(config)
        if padding_id is None:
            return 0
        return padding_id + 1

    def encoder_fields(self, config: Config) -> dict[str, Any]:
        """All fields that a config.json gives, but those of a head."""
        fields = {field: config[key] for field, key in {**self.sizes, **self.options}.items() if key in config}
        fields |= self.fields(config)
        fields["positions"] -= self.first_position(config)
        fields["padding_id"] = self.padding_id(config)
        return fields

    def head_fields(self, config: Config, *, for_words: bool) -> dict[str, Any]:
        if for_words:
            return self.word_head_fields(config)
        return self.text_head_fields(config)

    def stored_as(self, parameter: str, *, for_words: bool) -> Slice:
        """Where the weights have a parameter such as "encoder.layer0.fc1.w". The name is without the `prefix`."""
        layer, _, kind = parameter.rpartition(".")
        head = self.word_head if for_words else self.text_head
        names = {**self.layers, **head}
        stored = names[re.sub(r"\.layer\d+", ".layer{}", layer)]
        if isinstance(stored, str):
            stored = Slice(stored, 0, of=1)
        name = stored.name.format(*re.findall(r"\.layer(\d+)", layer))
        return stored._replace(name=f"{name}.{TORCH_PARAMETERS[kind]}")

    def bias_flag(self, name: str) -> str | None:
        """The key in config.json without which the weights lack the tensor of this name, if there is such a key."""
        for end, flag in self.bias_flags.items():
            if name.endswith(f"{end}.bias"):
                return flag
        return None


@functools.cache
def known_families() -> dict[str, Family]:
    """By the model_type in config.json."""
    families: dict[str, Family] = {}
    for own in registered_in(__package__, "FAMILIES"):
        families |= own
    return families
