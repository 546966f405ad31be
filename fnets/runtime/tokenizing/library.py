"""The `tokenizers` library behind one interface, whether it is 0.23 or 1.0."""

import functools
import itertools
import json
from typing import Any

import numpy as np

from fnets.runtime.messages import show

Definition = dict[str, Any]
"""The contents of a tokenizer.json."""


class Engine:
    """A compiled tokenizer.json, which never adds special tokens."""

    def __init__(self, text: str) -> None:
        import tokenizers

        try:
            loaded = tokenizers.Tokenizer.from_str(text)
            self._compiled = hasattr(loaded, "compile")
            self._native: Any = loaded.compile() if self._compiled else loaded
        except Exception as error:  # 0.23 raises nothing more specific.
            version = tokenizers.__version__
            newer = version.startswith("0.") and '"version": "2.0"' in text
            cause = "it needs tokenizers 1.0" if newer else show(str(error), 200)
            raise ValueError(f"tokenizers {version} cannot load it: {cause}") from None

    def vocabulary(self) -> dict[str, int]:
        return self._native.get_vocab(with_added_tokens=True)

    def ids(self, text: str) -> list[int]:
        return self._native.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self._native.decode(ids, skip_special_tokens=False)

    def encode(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        """All the ids, end to end, and how many each text has."""
        if len(texts) == 1:
            ids = self.ids(texts[0])
            return np.array(ids, np.int32), [len(ids)]
        if self._compiled:
            encode_batch = self._native.encode_batch
        else:
            encode_batch = self._native.encode_batch_fast
        encodings = encode_batch(texts, add_special_tokens=False)
        lengths = list(map(len, encodings))
        if self._compiled and sum(lengths) > 50 * len(texts):  # DLPack costs more for each text, less for each id.
            arrays = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
            return np.concatenate(arrays, dtype=np.int32, casting="unsafe"), lengths
        flat = itertools.chain.from_iterable(encoding.ids for encoding in encodings)
        return np.fromiter(flat, np.int32, sum(lengths)), lengths


def spell(rules: Definition, texts: list[str]) -> list[bytes]:
    """Each text as the normalizer and pre-tokenizer in `rules` leave it, in UTF-8, with a space after each piece.

    Version 1.0 has no call for this, so a model whose only tokens are the 256 bytes spells the pieces out.
    """
    if not texts:
        return []
    ids, lengths = _speller(json.dumps(rules)).encode(texts)
    data = ids.astype(np.uint8).tobytes()
    return [data[start:stop] for start, stop in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


@functools.cache
def _speller(rules: str) -> Engine:
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True, "end_of_word_suffix": " "}
    return Engine(json.dumps(json.loads(rules) | {"model": model}))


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
