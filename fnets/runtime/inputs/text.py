"""The input of texts, alone or in pairs, as the ids of a tokenizer."""

import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from fnets.runtime.calling import from_known_keys
from fnets.runtime.inputs.base import Input
from fnets.runtime.inputs.marks import IS_CUT, IS_UNKNOWN, mark
from fnets.runtime.inputs.prompts import Prompts
from fnets.runtime.inputs.tokens import StoresTokenizer, TokenInput, as_ids, is_words
from fnets.runtime.messages import describe, show
from fnets.runtime.ragged import Ragged, offsets_of
from fnets.runtime.tokenizing import Tokenizer, are_known, extended

Lengths = TypeVar("Lengths", bound=Any)  # An array of NumPy or of JAX.


class Text(TokenInput, StoresTokenizer):
    """A string, as the ids that a tokenizer gives it: a Ragged of int32. A list of words is joined by spaces.

    Args:
        max_length: cut each text to the tokens that the model reads at once, with a warning.
        reserved: how many of the `max_length` tokens the model adds itself.
        cut: the end of a long text that is cut off, "right" or "left".
        paired: the limit is for the model's two texts together.
        prompts: a pretrained model's prompts. The default prompt goes before each text, and counts towards the limit.
    """

    name = "text"

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        max_length: int | None = None,
        reserved: int = 0,
        cut: str = "right",
        paired: bool = False,
        prompts: Mapping[str, Any] | Prompts | None = None,
    ) -> None:
        if not isinstance(tokenizer, Tokenizer):
            raise TypeError(f"{type(self).__name__} takes a fnets.data.Tokenizer, but got {describe(tokenizer)}.")
        super().__init__(max_length, reserved, cut)
        self.tokenizer = tokenizer
        self.size = tokenizer.vocab_size
        self.paired = paired
        if isinstance(prompts, Mapping):
            prompts = from_known_keys(Prompts, prompts)
        self.prompts = prompts or Prompts()
        self._check_prompt()

    @property
    def options(self) -> dict[str, Any]:
        options = super().options
        if self.paired:
            options["paired"] = True
        if self.prompts.texts:
            options["prompts"] = dataclasses.asdict(self.prompts)
        return options

    def with_prompt(self, name: str) -> Self:
        """The input that puts this prompt before each text, in place of the default one."""
        text = copy.copy(self)
        text.prompts = dataclasses.replace(self.prompts, default=name)
        text._check_prompt()
        return text

    def _prompt_ids(self) -> list[int]:
        return self.tokenizer.encode([self.prompts.text]).to_list()[0]

    def _check_prompt(self) -> None:
        if self.prompts.text and self.max_length and len(self._prompt_ids()) >= self.max_length - self.reserved:
            raise ValueError(
                f"The prompt leaves a text none of the {self.max_length} tokens. Give a larger max_length."
            )

    def encode(self, values: Iterable[Any], first: int = 0) -> Ragged:
        """int32 ids. A Ragged is taken to be ids already."""
        ids = super().encode(values, first)
        if self.prompts.text and self.prompts.end_id is not None:
            return _inserted(ids, len(self._prompt_ids()), [self.prompts.end_id])
        return ids

    def _given_ids(self, ids: Ragged) -> Ragged:
        if self.prompts.text:
            return _inserted(as_ids(ids), 0, self._prompt_ids())
        return as_ids(ids)

    @classmethod
    def learn(
        cls,
        values: Sequence[Any],
        *,
        vocab_size: int | None = None,
        min_count: int = 1,
        tokenizer: Any = None,
        limits: Mapping[str, Any] | None = None,
    ) -> Self:
        """With the tokenizer given, or else with the commonest of the words that `min_count` texts have."""
        tokenizer = tokenizer or Tokenizer.learn(values, vocab_size=vocab_size, min_texts=min_count)
        return cls(tokenizer, **(limits or {}))

    @property
    def _levels(self) -> int:
        return self.encode([""]).levels

    def _ids_of(self, values: Iterable[Any], first: int) -> Ragged:
        texts = self._as_texts(values, first)
        prompt = self.prompts.text
        if prompt:
            texts = (prompt + text if isinstance(text, str) else text for text in texts)
        if type(values) is list:  # The tokenizer has a quick path for a list of one text.
            return self.tokenizer.encode(list(texts))
        return self.tokenizer.encode(texts)

    def _as_texts(self, values: Iterable[Any], first: int) -> Iterator[Any]:
        """The texts, of which none may be a pair. Among lists of other lengths, two strings are two words."""
        pair = None
        has_other_lengths = False
        for number, value in enumerate(values, first):
            if type(value) is str or not is_words(value):
                yield value
                continue
            if len(value) != 2:
                has_other_lengths = True
            elif pair is None and self._looks_like_a_pair(value):
                pair = f"Text {number} is a pair, {show(value)}"
            yield " ".join(value)
        if pair is not None and not has_other_lengths:
            raise ValueError(
                f"{pair}, but this model reads single texts. Pass strings; to have both read as one text, join them "
                "with a space. A model for pairs is trained on two inputs, or loaded with "
                "fnets.pretrained(name, pairs=True)."
            )

    def _looks_like_a_pair(self, strings: Sequence[str]) -> bool:
        """Only encoders have a limit, and the pairs of an encoder are tuples."""
        if self.max_length is not None and isinstance(strings, tuple):
            return True
        return any(len(text.split()) > 1 for text in strings)

    def is_blank(self, encoded: Ragged) -> bool:
        ids = encoded.values[: encoded.offsets[-1][-1]]
        return not len(ids) or bool(ids.min() == ids.max() == self.tokenizer.unknown_id)

    def warn(self, encoded: Ragged, first: int) -> None:
        offsets = encoded.offsets[0]
        values = encoded.values
        unknown = self.tokenizer.unknown_id
        if unknown is None or encoded.levels > 1:
            return
        known = are_known(self.tokenizer, np.asarray(values[: offsets[-1]]))
        if len(encoded) == 1 and known.any():  # For the latency.
            return
        filled = np.flatnonzero(offsets[1:] > offsets[:-1])
        if not len(filled):
            return
        has_known_word = np.logical_or.reduceat(known, offsets[filled])
        strange = filled[~has_known_word]
        if len(strange):
            mark(
                IS_UNKNOWN,
                strange,
                f"{len(strange):,} of {len(encoded):,} texts have no word that the model knows, first text "
                f"{first + strange[0]} (from 0). Their labels are guesses; check their language and encoding.",
            )

    def grown(self, values: Sequence[Any], most: int | None, *, min_count: int = 1) -> Self:
        return self.with_tokenizer(extended(self.tokenizer, values, most, min_count))

    def with_tokenizer(self, tokenizer: Tokenizer) -> Self:
        """The input with another tokenizer, and all else as it is."""
        text = copy.copy(self)
        text.tokenizer = tokenizer
        text.size = tokenizer.vocab_size
        return text

    @property
    def unknown_id(self) -> int | None:
        return self.tokenizer.unknown_id


def _inserted(ids: Ragged, position: int, new: list[int]) -> Ragged:
    """With the new ids at this position of each sequence, or at its end if it is shorter."""
    offsets = ids.offsets[0]
    places = np.minimum(offsets[:-1] + position, offsets[1:])
    values = np.insert(ids.values[: offsets[-1]], np.repeat(places, len(new)), np.array(new * len(ids), np.int32))
    return Ragged.from_offsets(values, offsets_of(np.diff(offsets) + len(new)))


def kept_of_pair(first: Lengths, second: Lengths, room: int) -> tuple[Lengths, Lengths]:
    """How many tokens each text of a pair keeps, so that both fit in `room`. The longer text is cut first.

    If both are cut and `room` is odd, the longer text keeps the extra token. On a tie, the second text does.
    """
    half = (room + (first > second).astype(first.dtype)) // 2
    kept = first.clip(max=(-second + room).clip(min=half))
    return kept, second.clip(max=room - kept)


def cut_together(inputs: Sequence[Input], encoded: Sequence[Any], first: int) -> tuple[Any, ...]:
    """The encoded inputs, in which two texts that are `paired` are cut to their common limit, with a warning."""
    texts = [one for one in inputs if isinstance(one, Text) and one.paired]
    if not len(texts) == len(inputs) == 2 or texts[0].max_length is None or len(encoded[0]) != len(encoded[1]):
        return tuple(encoded)
    lengths = [np.diff(ids.offsets[0]) for ids in encoded]
    room = texts[0].max_length - texts[0].reserved
    long = np.flatnonzero(lengths[0] + lengths[1] > room)
    if not len(long):
        return tuple(encoded)
    mark(
        IS_CUT,
        long,
        f"{len(long):,} of {len(lengths[0]):,} pairs have more than the {texts[0].max_length} tokens that the encoder "
        f"reads at once, first pair {first + long[0]} (from 0). The longer text of each is cut first.",
    )
    return tuple(map(Text.cut_to, texts, encoded, kept_of_pair(lengths[0], lengths[1], room)))
