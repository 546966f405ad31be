"""The `tokenizers` library behind one interface, whether it is 0.23 or 1.0."""

import functools
import itertools
import json
from typing import Any

import numpy as np

from fnets._messages import show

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

    def encode(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        """All the ids, end to end, and how many each text has."""
        if len(texts) == 1:
            ids = self.ids(texts[0])
            return np.array(ids, np.int32), [len(ids)]
        encode_batch = self._native.encode_batch if self._compiled else self._native.encode_batch_fast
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
