"""Rewriting a tokenizer.json of version 2.0, as `tokenizers` 1.0 saves it, in the version that every release reads."""

from typing import Any

from fnets.data._native import Definition


def portable(definition: Definition) -> Definition:
    """The same tokenizer as version 1.0, if it is word-level or WordPiece. Other kinds stay as they are."""
    model = definition["model"]
    simple = model.get("type") in ("WordLevel", "WordPiece") and not definition.get("piece_normalizer")
    if definition.get("version") != "2.0" or not simple:
        return definition
    added = [
        {key: value for key, value in token.items() if key != "control"}
        for token in definition.get("added_tokens") or []
    ]
    names = {id: token for token, id in model["vocab"].items()} | {token["id"]: token["content"] for token in added}
    return {
        "version": "1.0",
        "added_tokens": added,
        **{part: _with_plain_patterns(definition.get(part)) for part in ("normalizer", "pre_tokenizer", "decoder")},
        "post_processor": _template(definition.get("post_processor"), names),
        "model": model,
    }


def _with_plain_patterns(part: Any) -> Any:
    if isinstance(part, list):
        return [_with_plain_patterns(item) for item in part]
    if not isinstance(part, dict):
        return part
    if isinstance(part.get("Regex"), dict):
        return {"Regex": part["Regex"]["pattern"]}
    return {key: _with_plain_patterns(value) for key, value in part.items()}


def _template(processor: Definition | None, names: dict[int, str]) -> Definition | None:
    """Version 2.0 gives the special tokens around a text by id, and 1.0 by name."""
    if not processor or processor.get("type") != "TemplateProcessing":
        return processor
    result: Definition = {"type": "TemplateProcessing", "single": [], "pair": [], "special_tokens": {}}
    for form in ("single", "pair"):
        for piece in processor.get(form) or []:
            if "seq" in piece:
                result[form].append({"Sequence": {"id": piece["seq"], "type_id": piece["type_id"]}})
            for id in piece.get("ids", ()):
                result[form].append({"SpecialToken": {"id": names[id], "type_id": piece["type_id"]}})
                result["special_tokens"][names[id]] = {"id": names[id], "ids": [id], "tokens": [names[id]]}
    return result
