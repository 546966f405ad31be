"""The files of a tokenizer that gives Transformers the ids that an `Encoder` reads, with the special tokens.

They name the plain class, which runs a tokenizer.json as it is. A family's own class would rebuild parts of it.
"""

import json
from typing import Any

from fnets.models._pretrained.families import Family, known_families
from fnets.models._pretrained.tokenizer_json import (
    Definition,
    Template,
    byte_level_steps,
    portable_definition,
    template_processor,
)
from fnets.models._pretrained.writing.base import Export, Files, json_file

_ROLES = ("pad", "unk", "mask")  # The module knows the ids of the other two.


class TokenizerWriter:
    def __init__(self, export: Export, family: Family) -> None:
        self._module = export.module
        self._family = family
        self._vocabulary = export.tokenizer.vocabulary
        self._definition = portable_definition(export.tokenizer)
        self._special = {token["content"] for token in self._definition.get("added_tokens") or () if token["special"]}
        self._tokens = self._token_for_each_role()

    def _token_for_each_role(self) -> dict[str, str]:
        """An artifact keeps no roles, so they are known by their usual tokens, the family's own first.

        Transformers takes each of these out of a text. So if the tokenizer has special tokens, only those will do.
        """
        tokens = {"cls": self._vocabulary[self._module.cls_id], "sep": self._vocabulary[self._module.sep_id]}
        known = self._special or set(self._vocabulary)
        families = (self._family, *known_families().values())
        for role in _ROLES:
            found = [family.special_tokens[role] for family in families if family.special_tokens[role] in known]
            if found:
                tokens[role] = found[0]
        if "pad" not in tokens or not known.issuperset(tokens.values()):
            raise ValueError(
                "Transformers needs special tokens that start a text, end it and pad it, such as [CLS], [SEP] and "
                "[PAD], or <s>, </s> and <pad>. This model's tokenizer lacks one. Train from a model that has them."
            )
        return tokens

    @property
    def pad_id(self) -> int:
        return self._vocabulary.index(self._tokens["pad"])

    def _pair_layout(self) -> tuple[int, bool]:
        """The separators between two texts, and whether the second has a token type of its own.

        A model of single texts gets the usual layout, for anyone who later trains it on pairs.
        """
        if self._module.separators:
            return self._module.separators, bool(self._module.token_types)
        if self._tokens["sep"] == "</s>":
            return 2, False
        return 1, self._family.token_types is not None

    def _post_processor(self) -> Definition:
        module = self._module
        separators, is_typed = self._pair_layout()
        second_type = int(is_typed)
        start: Template = [(id, 0) for id in (module.cls_id, *module.prompt_ids)]
        between: Template = [(module.sep_id, 0)] * separators
        single: Template = [*start, ("A", 0), (module.sep_id, 0)]
        pair: Template = [*start, ("A", 0), *between, ("B", second_type), (module.sep_id, second_type)]
        return template_processor(single, pair, self._vocabulary)

    def _tokenizer_json(self) -> Definition:
        definition = dict(self._definition)
        definition["post_processor"] = self._post_processor()
        definition["truncation"] = {
            "direction": self._module.truncation_side.title(),
            "max_length": self._module.token_limit,
            "strategy": "LongestFirst",
            "stride": 0,
        }
        byte_level = byte_level_steps(definition)
        if byte_level:  # So that a token's offsets leave out the space before it.
            steps = [byte_level[0] | {"trim_offsets": True}, definition["post_processor"]]
            definition["post_processor"] = {"type": "Sequence", "processors": steps}
        model = definition["model"]
        if model.get("type") == "WordPiece" and not definition.get("decoder"):  # A pipeline joins pieces with it.
            definition["decoder"] = {"type": "WordPiece", "prefix": model["continuing_subword_prefix"], "cleanup": True}
        return definition

    def _tokenizer_config(self) -> dict[str, Any]:
        _, is_typed = self._pair_layout()
        input_names = ["input_ids", "attention_mask"]
        if is_typed:
            input_names.insert(1, "token_type_ids")
        config: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": input_names,
            "model_max_length": self._module.token_limit,
            "truncation_side": self._module.truncation_side,
            "padding_side": "right",
            "split_special_tokens": not self._special,
        }
        config |= {f"{role}_token": token for role, token in self._tokens.items()}
        for step in byte_level_steps(self._definition):
            config["add_prefix_space"] = step["add_prefix_space"]
        return config

    def files(self) -> Files:
        return {
            "tokenizer.json": json.dumps(self._tokenizer_json(), ensure_ascii=False).encode(),
            "tokenizer_config.json": json_file(self._tokenizer_config()),
        }
