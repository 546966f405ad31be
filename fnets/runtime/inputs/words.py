"""The input of a tagger: sentences, as the ids of each of their words."""

import copy
import itertools
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from fnets.runtime.calling import expect_count
from fnets.runtime.cells import plain
from fnets.runtime.inputs.text import Text
from fnets.runtime.inputs.windows import Window, plan_windows, sentence_ends
from fnets.runtime.printed import words_of
from fnets.runtime.ragged import Ragged, is_ragged
from fnets.runtime.splitting import Splitting
from fnets.runtime.tokenizing import Tokenizer
from fnets.runtime.words import SplitText

_LEAST_FOR_A_RULE = 2  # Sentences that show how to split. One may be a slip.
_SAMPLE = 1000  # Examples whose sentences are counted.


class Words(Text):
    """A sentence, as the ids of each of its words: a Ragged of two levels.

    Args:
        max_length, reserved: as for `Text`, but a longer text is read in windows, and nothing is cut.
        splitting: how a string is split, which `learn` takes from the training words. By default at `word_offsets`.
        sentences: the most sentences in such a window, which `learn` makes those of a usual training example. The
            windows inside a longer sentence overlap. With None, the model alone divides a long text.
    """

    name = "words"
    form = "words"

    @classmethod
    def parse(cls, cell: Any) -> Any:
        return plain(words_of(cell))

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
        splitting = self.splitting.to_json()
        if splitting:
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
        limits: Mapping[str, Any] | None = None,
    ) -> Self:
        """As `Text` does, and with the way in which these sentences were split into words."""
        words = super().learn(values, vocab_size=vocab_size, min_count=min_count, tokenizer=tokenizer, limits=limits)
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

    def split(self, value: Any) -> Any:
        """The same string, with an attribute `offsets` that holds the start and the end of each word.

        A value that is no string is returned as it is.
        """
        if not isinstance(value, str):
            return value
        text = SplitText(value)
        text.offsets = self.splitting.offsets(value)
        return text

    def _words_of(self, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if isinstance(value, SplitText):
            offsets = value.offsets
        else:
            offsets = self.splitting.offsets(value)
        return [value[start:end] for start, end in offsets]

    def _ids_of(self, values: Iterable[Any], first: int) -> Ragged:
        return self.tokenizer.encode(map(self._words_of, values))

    def _within(self, ids: Ragged, room: int, first: int) -> Ragged:
        if self.sentences is not None and ids.levels > 1:
            return ids
        return super()._within(ids, room, first)

    def windows(self, encoded: Any) -> list[Window] | None:
        """The windows in which to tag these texts, or None if each goes to the model whole."""
        if self.sentences is None or self.max_length is None or not is_ragged(encoded) or encoded.levels != 2:
            return None
        return plan_windows(encoded, self.tokenizer, self.max_length - self.reserved, self.sentences)
