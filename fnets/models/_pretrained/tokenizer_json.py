"""The parts of a tokenizer.json: its steps, and the template that puts special tokens around a text."""

import json
from collections.abc import Sequence
from typing import Any

from fnets.runtime import Tokenizer

Definition = dict[str, Any]
"""The contents of a tokenizer.json, or of one of its parts."""

Template = list[tuple[int | str, int]]
"""What a model reads, in order: each an id, or "A" or "B" for a text, with its token type."""


def portable_definition(tokenizer: Tokenizer) -> Definition:
    """Its tokenizer.json, after checking that Transformers can read that."""
    definition = json.loads(tokenizer.to_json())
    if definition.get("version") == "2.0":
        raise ValueError(
            "This model's tokenizer.json has the format of tokenizers 1.0, which Transformers does not read. Train "
            "from a folder whose tokenizer Transformers saved."
        )
    return definition


def byte_level_steps(definition: Definition) -> list[Definition]:
    first = definition.get("pre_tokenizer") or {}
    return [step for step in first.get("pretokenizers", [first]) if step.get("type") == "ByteLevel"]


def normalizer_steps(definition: Definition) -> list[Definition]:
    normalizer = definition.get("normalizer")
    if not normalizer:
        return []
    return normalizer.get("normalizers", [normalizer])


def read_template(processor: Definition, form: str) -> Template:
    """What a post-processor makes of a "single" text or a "pair". Empty if it is of an unknown kind."""
    match processor:
        case {"processors": [only] | [{"type": "ByteLevel"}, only]}:
            return read_template(only, form)
        case {"cls": [_, cls], "sep": [_, sep], "type": kind}:
            single: Template = [(cls, 0), ("A", 0), (sep, 0)]
            if form == "single":
                return single
            if kind == "BertProcessing":
                return [*single, ("B", 1), (sep, 1)]
            return [*single, (sep, 0), ("B", 0), (sep, 0)]
    found: Template = []
    for piece in processor.get(form) or ():
        match piece:
            case {"SpecialToken": {"id": name, "type_id": kind}}:
                found += [(id, kind) for id in processor["special_tokens"][name]["ids"]]
            case {"ids": ids, "type_id": kind}:  # Version 2.0 of the format, like "seq".
                found += [(id, kind) for id in ids]
            case {"Sequence": {"id": text, "type_id": kind}} | {"seq": text, "type_id": kind}:
                found.append((text, kind))
    return found


def template_processor(single: Template, pair: Template, vocabulary: Sequence[str]) -> Definition:
    """The post-processor that has these templates. It is the reverse of `read_template`."""

    def entry(piece: int | str, token_type: int) -> Definition:
        if isinstance(piece, str):
            return {"Sequence": {"id": piece, "type_id": token_type}}
        return {"SpecialToken": {"id": vocabulary[piece], "type_id": token_type}}

    ids = {vocabulary[piece]: piece for piece, _ in [*single, *pair] if not isinstance(piece, str)}
    return {
        "type": "TemplateProcessing",
        "single": [entry(*piece) for piece in single],
        "pair": [entry(*piece) for piece in pair],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]} for token, id in ids.items()},
    }
