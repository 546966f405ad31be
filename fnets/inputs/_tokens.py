"""The inputs that give ids: texts, the words of sentences, characters, and ids that the user has made."""

import collections
import copy
import dataclasses
import itertools
import math
import statistics
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np

from fnets._core import (
    Ragged,
    as_integers,
    describe,
    expect_count,
    from_known_keys,
    is_ragged,
    offer,
    offsets_of,
    show,
    token_counts,
    warn_the_caller,
)
from fnets.data import MAX_LENGTH, TOKENIZER_FILE, SplitText, Splitting, Tokenizer, are_known, check_texts, extended
from fnets.inputs._base import Input
from fnets.inputs._marks import IS_CUT, IS_UNKNOWN, mark
from fnets.inputs._prompts import Prompts
from fnets.inputs._windows import Window, plan_windows, sentence_ends

Lengths = TypeVar("Lengths", np.ndarray, jax.Array)

_PROBE_LENGTHS = ([5, 0, 11, 1], [1, 1])  # The second is for a module that refuses the first.
_MANY_UNKNOWN = 0.1  # Of a text's characters.
_LEAST_FOR_A_RULE = 2  # Sentences that show how to split. One may be a slip.
_SAMPLE = 1000  # Examples whose sentences are counted.


class _Tokens(Input):
    default_name = "ids"
    paired = False

    def __init__(self, max_length: int | None, reserved: int, cut: str) -> None:
        if cut not in ("right", "left"):
            raise ValueError(f"cut must be 'right' or 'left', but got {show(cut)}.")
        self.max_length, self.reserved, self.cut = max_length, reserved, cut

    def _ids_of(self, values: Iterable[Any], first: int) -> Ragged:
        raise NotImplementedError

    def _given_ids(self, ids: Ragged) -> Ragged:
        return _as_ids(ids)

    @property
    def _levels(self) -> int:
        raise NotImplementedError

    @property
    def options(self) -> dict[str, Any]:
        return {"max_length": self.max_length, "reserved": self.reserved, "cut": self.cut}

    def encode(self, values: Iterable[Any], first: int = 0) -> Ragged:
        """int32 ids. A Ragged is taken to be ids already."""
        if isinstance(values, Ragged):
            ids = self._given_ids(values)
        else:
            check_texts(values)
            ids = self._ids_of(values, first)
        if len(ids.values) > MAX_LENGTH and (lengths := token_counts(ids, np.arange(len(ids)))).max() > MAX_LENGTH:
            raise ValueError(
                f"Text {first + lengths.argmax()} has {lengths.max():,} tokens, and the limit is {MAX_LENGTH:,}. Cut "
                "it, or split it into parts."
            )
        if self.max_length is None or self.paired:
            return ids
        return self._within(ids, self.max_length - self.reserved, first)

    def _within(self, ids: Ragged, room: int, first: int) -> Ragged:
        """Warn of texts that are too long, and cut them, so that their ends take no room in a batch."""
        lengths = token_counts(ids, np.arange(len(ids)))
        if not len(long := np.flatnonzero(lengths > room)):
            return ids
        finding = (
            f"{len(long):,} of {len(ids):,} texts have more than the {self.max_length} tokens that the encoder reads "
            f"at once, first text {first + long[0]} (from 0)"
        )
        if ids.levels > 1:
            warn_the_caller(f"{finding}. Each is read in separate windows.")
            return ids
        end = "start" if self.cut == "right" else "end"
        mark(IS_CUT, long, f"{finding}. Only so many are read, from the {end}.")
        return self._cut_to(ids, np.minimum(lengths, room))

    def _cut_to(self, ids: Ragged, kept: np.ndarray) -> Ragged:
        lengths = np.diff(ids.offsets[0])
        skipped = lengths - kept if self.cut == "left" else np.zeros_like(kept)
        runs = np.stack([skipped, kept, lengths - skipped - kept], 1)
        is_kept = np.repeat(np.tile([False, True, False], len(ids)), runs.ravel())
        return Ragged.from_offsets(ids.values[: len(is_kept)][is_kept], offsets_of(kept))

    def is_blank(self, encoded: Ragged) -> bool:
        return not encoded.offsets[-1][-1]

    def probes(self) -> list[Ragged]:
        """Synthetic ids. They go into the file, so they must owe nothing to the training texts."""
        found = []
        for lengths in _PROBE_LENGTHS:
            offsets = [offsets_of(np.array(lengths))]
            for _ in range(1, self._levels):
                offsets.append(offsets_of(1 + np.arange(offsets[-1][-1]) % 3))
            ids = (self.size or 2) ** np.random.default_rng(0).random(offsets[-1][-1]) - 0.5  # Low ids are frequent.
            found.append(Ragged(ids.astype(np.int32), tuple(offsets)))
        return found


def _as_ids(x: Ragged) -> Ragged:
    values, offsets = np.asarray(x.values), tuple(map(np.asarray, x.offsets))
    if values.dtype == np.int32 and values.ndim == 1:
        return Ragged(values, offsets)
    if values.ndim > 1 or (offsets[-1][-1] and values.dtype.kind not in "iu"):
        raise TypeError(f"This model takes one whole number for each token, but got {x!r}. Pass ids.")
    return Ragged(as_integers(values[: offsets[-1][-1]], "The ids"), offsets)


def _inserted(ids: Ragged, position: int, new: list[int]) -> Ragged:
    """With the new ids at this position of each sequence, or at its end if it is shorter."""
    offsets = ids.offsets[0]
    places = np.minimum(offsets[:-1] + position, offsets[1:])
    values = np.insert(ids.values[: offsets[-1]], np.repeat(places, len(new)), np.array(new * len(ids), np.int32))
    return Ragged.from_offsets(values, offsets_of(np.diff(offsets) + len(new)))


def kept_of_pair(first: Lengths, second: Lengths, room: int) -> tuple[Lengths, Lengths]:
    """The tokens that each text keeps. The longer loses first. An odd token is the longer's, or else the second's."""
    half = (room + (first > second).astype(first.dtype)) // 2
    kept = first.clip(max=(room - second).clip(min=half))
    return kept, second.clip(max=room - kept)


def cut_together(inputs: Sequence[Input], encoded: Sequence[Any], first: int) -> tuple[Any, ...]:
    """The encoded inputs, in which two texts that are `paired` are cut to their common limit, with a warning."""
    texts = [one for one in inputs if isinstance(one, Text) and one.paired]
    if not len(texts) == len(inputs) == 2 or texts[0].max_length is None or len(encoded[0]) != len(encoded[1]):
        return tuple(encoded)
    lengths, room = [np.diff(ids.offsets[0]) for ids in encoded], texts[0].max_length - texts[0].reserved
    if not len(long := np.flatnonzero(lengths[0] + lengths[1] > room)):
        return tuple(encoded)
    mark(
        IS_CUT,
        long,
        f"{len(long):,} of {len(lengths[0]):,} pairs have more than the {texts[0].max_length} tokens that the encoder "
        f"reads at once, first pair {first + long[0]} (from 0). The longer text of each is cut first.",
    )
    return tuple(map(Text._cut_to, texts, encoded, kept_of_pair(lengths[0], lengths[1], room)))


def reading_limits(module: Any) -> dict[str, Any]:
    """The options of `Text` for a module that reads only so many tokens at once."""
    return offer(module, "reading_limits") or {}


class Text(_Tokens):
    """A string, as the ids that a tokenizer gives it: a Ragged of int32. A list of words is joined by spaces.

    Args:
        max_length: cut each text to the tokens that the model reads at once, with a warning.
        reserved: how many of those the model adds itself.
        cut: the end of a long text that is cut off, "right" or "left".
        paired: the limit is for the model's two texts together.
        prompts: those of a pretrained model. The default one goes before each text, and counts towards the limit.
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
        self.tokenizer, self.size, self.paired = tokenizer, tokenizer.vocab_size, paired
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

    def _with_prompt(self, name: str) -> Self:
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
            return _inserted(_as_ids(ids), 0, self._prompt_ids())
        return _as_ids(ids)

    @classmethod
    def learn(
        cls,
        values: Sequence[Any],
        *,
        vocab_size: int | None = None,
        min_count: int = 1,
        tokenizer: Any = None,
        module: Any = None,
    ) -> Self:
        """With the tokenizer given, or else with the commonest of the words that `min_count` texts have."""
        tokenizer = tokenizer or Tokenizer.learn(values, vocab_size=vocab_size, min_texts=min_count)
        return cls(tokenizer, **reading_limits(module))

    @property
    def _levels(self) -> int:
        return self.encode([""]).levels

    def _ids_of(self, values: Iterable[Any], first: int) -> Ragged:
        texts = self._as_texts(values, first)
        if prompt := self.prompts.text:
            texts = (prompt + text if isinstance(text, str) else text for text in texts)
        return self.tokenizer.encode(list(texts) if type(values) is list else texts)

    def _as_texts(self, values: Iterable[Any], first: int) -> Iterator[Any]:
        """The texts, of which none may be a pair. Among lists of other lengths, two strings are two words."""
        pair = None
        has_other_lengths = False
        for number, value in enumerate(values, first):
            if type(value) is str or not _is_words(value):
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
        offsets, values, unknown = encoded.offsets[0], encoded.values, self.tokenizer.unknown_id
        if unknown is None or encoded.levels > 1:
            return
        known = are_known(self.tokenizer, np.asarray(values[: offsets[-1]]))
        if len(encoded) == 1 and known.any():  # For the latency.
            return
        filled = np.flatnonzero(offsets[1:] > offsets[:-1])
        if len(filled) and len(strange := filled[~np.logical_or.reduceat(known, offsets[filled])]):
            mark(
                IS_UNKNOWN,
                strange,
                f"{len(strange):,} of {len(encoded):,} texts have no word that the model knows, first text "
                f"{first + strange[0]} (from 0). Their labels are guesses; check their language and encoding.",
            )

    def grown(self, values: Sequence[Any], most: int | None, *, min_count: int = 1) -> Self:
        return self._with_tokenizer(extended(self.tokenizer, values, most, min_count))

    def _with_tokenizer(self, tokenizer: Tokenizer) -> Self:
        text = copy.copy(self)
        text.tokenizer, text.size = tokenizer, tokenizer.vocab_size
        return text

    @property
    def unknown_id(self) -> int | None:
        return self.tokenizer.unknown_id

    @property
    def files(self) -> dict[str, bytes]:
        return {TOKENIZER_FILE: self.tokenizer.to_json().encode()}

    @classmethod
    def from_stored(cls, options: Mapping[str, Any], files: Mapping[str, bytes]) -> Self:
        return from_known_keys(cls, options, Tokenizer.from_json(files[TOKENIZER_FILE].decode()))


def _is_words(text: Any) -> bool:
    is_list = isinstance(text, list | tuple) or (isinstance(text, np.ndarray) and text.ndim == 1)
    return is_list and all(isinstance(word, str) for word in text)


def _joined(text: Any) -> Any:
    """What is neither a text nor its words is left for the tokenizer to refuse."""
    return " ".join(text) if _is_words(text) else text


class Words(Text):
    """A sentence, as the ids of each of its words: a Ragged of two levels.

    Args:
        max_length, reserved: as for `Text`, but a longer text is read in windows, and nothing is cut.
        splitting: how a string is split, which `learn` takes from the training words. By default at `word_offsets`.
        sentences: the most sentences in such a window, which `learn` makes those of a usual training example. The
            windows inside a longer sentence overlap. With None, the model alone divides a long text.
    """

    name = "words"

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        max_length: int | None = None,
        reserved: int = 0,
        cut: str = "right",
        paired: bool = False,
        splitting: Mapping[str, Any] | None = None,
        sentences: int | None = None,
    ) -> None:
        super().__init__(tokenizer, max_length=max_length, reserved=reserved, cut=cut, paired=paired)
        self.splitting = Splitting.from_json(splitting or {})
        self.sentences = None if sentences is None else expect_count(sentences, "Words", "'sentences'")

    @property
    def options(self) -> dict[str, Any]:
        options = super().options
        if splitting := self.splitting.to_json():
            options["splitting"] = splitting
        if self.sentences is not None:
            options["sentences"] = self.sentences
        return options

    @classmethod
    def learn(
        cls,
        values: Sequence[Any],
        *,
        vocab_size: int | None = None,
        min_count: int = 1,
        tokenizer: Any = None,
        module: Any = None,
    ) -> Self:
        """As `Text` does, and with the way in which these sentences were split into words."""
        words = super().learn(values, vocab_size=vocab_size, min_count=min_count, tokenizer=tokenizer, module=module)
        return words._split_like(values, min_count)

    def grown(self, values: Sequence[Any], most: int | None, *, min_count: int = 1) -> Self:
        return super().grown(values, most, min_count=min_count)._split_like(values, min_count)

    def _split_like(self, values: Sequence[Any], min_count: int) -> Self:
        words = copy.copy(self)
        words.splitting = self.splitting.grown(values, max(min_count, _LEAST_FOR_A_RULE))
        if self.max_length is not None:
            words.sentences = words._sentences_in_an_example(values)
        return words

    def _sentences_in_an_example(self, values: Sequence[Any]) -> int:
        """The usual number of sentences, or 1 if there are no examples."""
        examples = map(self._words_of, itertools.islice(values, _SAMPLE))
        counts = [len(sentence_ends(list(map(str, words)))) for words in examples]
        return statistics.median_low(counts or [1])

    def _split(self, value: Any) -> Any:
        """A string as an equal one whose `offsets` are the start and the end of each word. Other values stay."""
        if not isinstance(value, str):
            return value
        text = SplitText(value)
        text.offsets = self.splitting.offsets(value)
        return text

    def _words_of(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        offsets = value.offsets if isinstance(value, SplitText) else self.splitting.offsets(value)
        return [value[start:end] for start, end in offsets]

    def _ids_of(self, values: Iterable[Any], first: int) -> Ragged:
        return self.tokenizer.encode(map(self._words_of, values))

    def _within(self, ids: Ragged, room: int, first: int) -> Ragged:
        if self.sentences is not None and ids.levels > 1:
            return ids
        return super()._within(ids, room, first)

    def _windows(self, encoded: Any) -> list[Window] | None:
        """The windows in which to tag these texts, or None if each goes to the model whole."""
        if self.sentences is None or self.max_length is None or not is_ragged(encoded) or encoded.levels != 2:
            return None
        return plan_windows(encoded, self.tokenizer, self.max_length - self.reserved, self.sentences)


class Characters(_Tokens):
    """A string, as an id for each character of its NFC form: a Ragged of int32. Letter case counts.

    Args:
        alphabet: the characters that have ids, in their order. Unknown ones share the next id.
        added: the characters whose ids follow that one. `start_from` puts the new ones here.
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
        self.alphabet, self.added, self.size = alphabet, added, len(codes) + 1
        self._ids = np.full(int(codes.max(initial=0)) + 2, len(alphabet), np.int32)
        self._ids[codes] = np.delete(np.arange(len(codes) + 1), len(alphabet))

    @classmethod
    def learn(
        cls, values: Sequence[Any], *, vocab_size: int | None = None, min_count: int = 1, module: Any = None
    ) -> Self:
        """With the characters that `min_count` texts have, the commonest first."""
        most = getattr(module, "vocab_size", None) or vocab_size
        return cls(_commonest_first(values, min_count)[: most and most - 1], **reading_limits(module))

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
        return {"alphabet": self.alphabet, **super().options} | ({"added": self.added} if self.added else {})

    def _ids_of(self, values: Iterable[Any], first: int) -> Ragged:
        texts = list(_normalized(values, first))
        ids = self._ids.take(_code_points("".join(texts)), mode="clip")
        return Ragged.from_offsets(ids, offsets_of(np.array(list(map(len, texts)), np.int32)))

    def warn(self, encoded: Ragged, first: int) -> None:
        offsets = encoded.offsets[0]
        unknown = np.diff(np.flatnonzero(encoded.values == self.unknown_id).searchsorted(offsets))
        if len(strange := np.flatnonzero(unknown > _MANY_UNKNOWN * np.diff(offsets))):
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


class Ids(_Tokens):
    """A list of ids that the user has made, which needs no tokenizer.

    Args:
        size: one more than the greatest id, where that is known.
        levels: how deeply the lists of one example are nested.
        max_length, reserved, cut: as for `Text`.
    """

    name = "ids"

    def __init__(
        self,
        size: int | None = None,
        *,
        levels: int = 1,
        max_length: int | None = None,
        reserved: int = 0,
        cut: str = "right",
    ) -> None:
        super().__init__(max_length, reserved, cut)
        self.size, self.levels = size, levels
        self._limit = math.inf if size is None else size + 1  # The embedding may take one more, as its padding_idx.

    @classmethod
    def learn(
        cls, values: Sequence[Any], *, held_out: Sequence[Any] = (), vocab_size: int | None = None, module: Any = None
    ) -> Self:
        """With the size that the module or `vocab_size` fixes, or else the least that holds every id."""
        fixed, lists = getattr(module, "vocab_size", None), itertools.chain(values, held_out)
        size = fixed or vocab_size or 1 + max(map(max, filter(len, lists)), default=0)
        ids = cls(size, **reading_limits(module))
        ids._limit = size + 1 if fixed else size
        return ids

    @property
    def _levels(self) -> int:
        return self.levels

    @property
    def options(self) -> dict[str, Any]:
        return {"size": self.size, "levels": self.levels, **super().options}

    def _ids_of(self, values: Iterable[Any], first: int) -> Ragged:
        values = list(values)
        if any(isinstance(value, str) for value in values):
            raise TypeError("This model was trained on ids and has no tokenizer, but got texts. Pass lists of ids.")
        return _as_ids(Ragged.from_sequences(values, levels=self.levels if self.levels > 1 else None))

    def check_examples(self, encoded: Ragged, origin: Callable[[int], str]) -> None:
        ids = encoded.values[: encoded.offsets[-1][-1]]
        if len(bad := np.flatnonzero((ids < 0) | (ids >= self._limit))):
            example = int(np.searchsorted(np.cumsum(token_counts(encoded, np.arange(len(encoded)))), bad[0], "right"))
            remedy = "Ids start at 0" if ids[bad[0]] < 0 else f"Train with a vocab_size of {ids.max() + 1} or more"
            raise ValueError(
                f"word id {ids[bad[0]]} in sequence {example}, at {origin(example)}, is outside the table of "
                f"{self.size} rows. {remedy}."
            )
