"""From the ids of generated or transcribed tokens to texts."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnets.runtime.inputs import mark
from fnets.runtime.messages import expect_ordered, show
from fnets.runtime.outputs.base import Output
from fnets.runtime.ragged import Ragged, is_ragged
from fnets.runtime.tokenizing import Tokenizer

_LEAST_EXCESS = 16  # Tokens. In a small vocabulary, one new word may be spelled with nearly so many.


def source_lengths(encoded: Sequence[Any]) -> np.ndarray:
    """`[examples]`: the tokens or frames of each example's longest input."""
    sequences = [np.diff(x.offsets[0]) for x in encoded if is_ragged(x)]
    return np.max([np.zeros(len(encoded[0]), np.int32), *sequences], 0)


class SequenceOutput(Output):
    """Token i has the id i + 1, and 0 is for the task's own use."""

    label_form = "tokens"

    def __init__(self, tokens: Sequence[str] = (), tokenizer: Tokenizer | str | None = None) -> None:
        self.tokenizer = Tokenizer.from_json(tokenizer) if isinstance(tokenizer, str) else tokenizer
        expect_ordered(tokens, "tokens")
        self.tokens = list(map(str, tokens)) if self.tokenizer is None else self.tokenizer.vocabulary
        self._ids = {token: id for id, token in enumerate(self.tokens, 1)}
        if self.tokenizer is None and not 0 < len(self._ids) == len(self.tokens):
            name = type(self).__name__
            raise ValueError(
                f"The task {self.name!r} needs a tokenizer, or tokens that all differ, but got {show(tokens, 80)}. "
                f"To take them from the examples, call fnets.tasks.{name}.learn(data)."
            )

    @property
    def options(self) -> dict[str, Any]:
        if self.tokenizer is None:
            return {"tokens": self.tokens}
        return {"tokenizer": self.tokenizer.to_json()}

    def _text(self, ids: Sequence[int]) -> str:
        if self.tokenizer is not None:
            return self.tokenizer.decode(id - 1 for id in ids)
        return " ".join(self.tokens[id - 1] for id in ids)

    def records(self, values: Sequence[Any], scores: Any) -> list[dict[str, Any]]:
        return [{"text": text} for text in self.decode(scores)]

    def fields(self, record: dict[str, Any]) -> list[str]:
        return [record["text"]]

    def headings(self) -> list[str]:
        return ["text"]


class GenerationOutput(SequenceOutput):
    """The best of each example's hypotheses, from a dict of their `tokens`, `scores` and `is_cut`."""

    name = "generate"
    methods = ("predict", "n_best")

    def __init__(
        self, tokens: Sequence[str] = (), tokenizer: Tokenizer | str | None = None, longest_source: int | None = None
    ) -> None:
        super().__init__(tokens, tokenizer)
        self.longest_source = longest_source

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"longest_source": self.longest_source}

    def warn_of_inputs(self, encoded: Sequence[Any], first: int) -> None:
        if self.longest_source is None:
            return
        lengths = source_lengths(encoded)
        long = np.flatnonzero(lengths > self.longest_source + max(self.longest_source, _LEAST_EXCESS))
        if len(long):
            mark(
                "beyond_training",
                long,
                f"{len(long):,} of {len(lengths):,} sources are over twice as long as any in training, first example "
                f"{first + long[0]} (from 0), with {lengths[long[0]]:,} tokens against {self.longest_source:,}. Their "
                "answers will leave much out. Split them into sentences.",
            )

    def warn(self, scores: dict[str, Ragged], first: int) -> None:
        cut = [number for number, flags in enumerate(scores["is_cut"].to_list()) if any(flags[:1])]
        if cut:
            mark(
                "is_cut",
                cut,
                f"{len(cut):,} of {len(scores['is_cut']):,} answers were cut off at the model's max_length, first that "
                f"of example {first + cut[0]} (from 0). Give shorter inputs, or raise max_length.",
            )

    def n_best(self, scores: dict[str, Ragged]) -> list[list[tuple[str, float]]]:
        """For each example, the text and the score of each hypothesis, the best first."""
        examples = zip(scores["tokens"].to_list(), scores["scores"].to_list(), strict=True)
        return [list(zip(map(self._text, tokens), own, strict=True)) for tokens, own in examples]

    def decode(self, scores: dict[str, Ragged]) -> list[str]:
        return [self._text(hypotheses[0]) if hypotheses else "" for hypotheses in scores["tokens"].to_list()]

    def records(self, values: Sequence[Any], scores: dict[str, Ragged]) -> list[dict[str, Any]]:
        return [
            {
                "text": found[0][0] if found else "",
                "is_cut": any(flags[:1]),
                "n_best": [{"text": text, "score": score} for text, score in found],
            }
            for found, flags in zip(self.n_best(scores), scores["is_cut"].to_list(), strict=True)
        ]


class TranscriptOutput(SequenceOutput):
    """A text for each example, from a Ragged of ids."""

    name = "transcribe"
    per_token = True

    def decode(self, scores: Ragged) -> list[str]:
        return list(map(self._text, scores.to_list()))
