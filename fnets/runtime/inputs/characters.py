"""The input that reads a text character by character."""

import collections
import copy
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from fnets.runtime.inputs.marks import IS_UNKNOWN, mark
from fnets.runtime.inputs.tokens import TokenInput, is_words
from fnets.runtime.messages import describe
from fnets.runtime.ragged import Ragged, offsets_of_sequences

_MANY_UNKNOWN = 0.1  # Of a text's characters.


class Characters(TokenInput):
    """A string, as an id for each character of its NFC form: a Ragged of int32. Letter case counts.

    Args:
        alphabet: the characters that have ids, in their order. Unknown characters share the next id.
        added: the characters whose ids follow the unknown id. `start_from` puts new characters here.
        max_length, reserved, cut: as for `Text`.
    """

    name = "characters"
    _levels = 1

    def __init__(
        self, alphabet: str, *, added: str = "", max_length: int | None = None, reserved: int = 0, cut: str = "right"
    ) -> None:
        super().__init__(max_length, reserved, cut)
        self._set_characters(alphabet, added)

    def _set_characters(self, alphabet: str, added: str) -> None:
        codes = _code_points(alphabet + added)
        self.alphabet = alphabet
        self.added = added
        self.size = len(codes) + 1
        self._ids = np.full(int(codes.max(initial=0)) + 2, len(alphabet), np.int32)
        self._ids[codes] = np.delete(np.arange(len(codes) + 1), len(alphabet))

    @classmethod
    def learn(
        cls,
        values: Sequence[Any],
        *,
        vocab_size: int | None = None,
        min_count: int = 1,
        module: Any = None,
        limits: Mapping[str, Any] | None = None,
    ) -> Self:
        """With the characters that `min_count` texts have, the commonest first."""
        most = getattr(module, "vocab_size", None) or vocab_size
        alphabet = _commonest_first(values, min_count)
        if most is not None:
            alphabet = alphabet[: max(most - 1, 0)]  # One id is for unknown characters.
        return cls(alphabet, **(limits or {}))

    def grown(self, values: Sequence[Any], most: int | None, *, min_count: int = 1) -> Self:
        known = set(self.alphabet + self.added)
        grown = copy.copy(self)
        new = "".join(character for character in _commonest_first(values, min_count) if character not in known)
        grown._set_characters(self.alphabet, self.added + new[:most])
        return grown

    @property
    def unknown_id(self) -> int:
        return len(self.alphabet)

    @property
    def options(self) -> dict[str, Any]:
        options = {"alphabet": self.alphabet, **super().options}
        if self.added:
            options["added"] = self.added
        return options

    def _ids_of(self, values: Iterable[Any], first: int) -> Ragged:
        texts = list(_normalized(values, first))
        ids = self._ids.take(_code_points("".join(texts)), mode="clip")
        return Ragged.from_offsets(ids, offsets_of_sequences(texts))

    def warn(self, encoded: Ragged, first: int) -> None:
        offsets = encoded.offsets[0]
        positions = np.flatnonzero(encoded.values == self.unknown_id)
        unknown = np.diff(positions.searchsorted(offsets))
        strange = np.flatnonzero(unknown > _MANY_UNKNOWN * np.diff(offsets))
        if len(strange):
            mark(
                IS_UNKNOWN,
                strange,
                f"In {len(strange):,} of {len(encoded):,} texts, over {_MANY_UNKNOWN:.0%} of the characters are "
                f"unknown to the model, first in text {first + strange[0]} (from 0). Their answers are guesses; check "
                "their letter case and script.",
            )


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4")


def _commonest_first(texts: Iterable[Any], min_texts: int) -> str:
    occurrences: collections.Counter[str] = collections.Counter()
    texts_with: collections.Counter[str] = collections.Counter()
    for text in _normalized(texts, 0):
        occurrences.update(text)
        texts_with.update(set(text))
    return "".join(character for character, _ in occurrences.most_common() if texts_with[character] >= min_texts)


def _normalized(texts: Iterable[Any], first: int) -> Iterator[str]:
    for number, text in enumerate(map(_joined, texts), first):
        if not isinstance(text, str):
            raise TypeError(f"Text {number} is {describe(text)}, but characters come from a string.")
        yield unicodedata.normalize("NFC", text)


def _joined(text: Any) -> Any:
    """A list of words as one text. Any other value is returned as it is."""
    if is_words(text):
        return " ".join(text)
    return text
