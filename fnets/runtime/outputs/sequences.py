"""From the ids of generated or transcribed tokens to texts."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from fnets.runtime.inputs import mark
from fnets.runtime.language import Generation, WritingRequest, as_requests, seeds_for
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
    """An output whose answers are sequences of tokens. Token i has the id i + 1, and 0 is for the task's own use."""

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


class Answer(NamedTuple):
    """One hypothesis. It was finished by the "end" token, by a "stop" string, or by its "length"."""

    text: str
    score: float
    finish_reason: str


def _answer(text: str, score: float, is_cut: bool, stop: Sequence[str]) -> Answer:
    starts = [text.index(string) for string in stop if string in text]
    if starts:
        return Answer(text[: min(starts)], score, "stop")
    if is_cut:
        return Answer(text, score, "length")
    return Answer(text, score, "end")


class GenerationOutput(SequenceOutput):
    """The best of each example's hypotheses, from a dict of their `tokens`, `scores` and `is_cut`.

    Attributes:
        generation: the options that its answers are written with.
    """

    name = "generate"
    methods: ClassVar[tuple[str, ...]] = ("predict", "generate", "n_best")
    generation = Generation()
    _when_cut = (
        "the model's max_length, first that of example {example} (from 0). Give shorter inputs, or raise max_length"
    )

    def __init__(
        self,
        tokens: Sequence[str] = (),
        tokenizer: Tokenizer | str | None = None,
        longest_source: int | None = None,
        generation: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(tokens, tokenizer)
        self.longest_source = longest_source
        self.generation = Generation.from_json(generation or {})

    @property
    def options(self) -> dict[str, Any]:
        options = super().options | {"longest_source": self.longest_source}
        if self.generation.to_json():
            options["generation"] = self.generation.to_json()
        return options

    def with_generation(self, options: Mapping[str, Any]) -> Self:
        """A copy with new defaults for the options of `Model.generate`."""
        output = copy.copy(self)
        output.generation = self.generation.with_options(options)
        output._check_generation()
        return output

    def _check_generation(self) -> None:
        if self.generation.repetition_penalty != 1 or self.generation.special_tokens:
            raise ValueError(
                "repetition_penalty and special_tokens are for a pretrained language model. Leave them out."
            )

    def requests(self, encoded: Sequence[Any], first: int) -> np.ndarray | None:
        """A request for each example, or None if the stored search will do. A stop string only cuts the text."""
        options = self.generation
        seeds = seeds_for(options.seed, len(encoded[0]), first)
        if options.max_tokens is None and options.beam is None:
            return None
        return as_requests([WritingRequest(options, seed) for seed in seeds])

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
        """Warn of answers that were cut off, unless the caller set `max_tokens` and so expects that."""
        if self.generation.max_tokens is not None or not any(map(any, scores["is_cut"].to_list())):
            return
        answers = self._answers(scores)
        cut = [number for number, own in enumerate(answers) if own and own[0].finish_reason == "length"]
        if cut:
            where = self._when_cut.format(example=first + cut[0])
            mark("is_cut", cut, f"{len(cut):,} of {len(answers):,} answers were cut off at {where}.")

    def _texts(self, scores: dict[str, Ragged]) -> list[list[str]]:
        return [list(map(self._text, hypotheses)) for hypotheses in scores["tokens"].to_list()]

    def _answers(self, scores: dict[str, Ragged]) -> list[list[Answer]]:
        examples = zip(self._texts(scores), scores["scores"].to_list(), scores["is_cut"].to_list(), strict=True)
        answers = []
        for example in examples:
            hypotheses = zip(*example, strict=True)
            answers.append([_answer(text, score, is_cut, self.generation.stop) for text, score, is_cut in hypotheses])
        return answers

    def n_best(self, scores: dict[str, Ragged]) -> list[list[tuple[str, float]]]:
        """For each example, the text and the score of each hypothesis, the best first."""
        return [[(answer.text, answer.score) for answer in own] for own in self._answers(scores)]

    def decode(self, scores: dict[str, Ragged]) -> list[str]:
        return [own[0].text if own else "" for own in self._answers(scores)]

    def records(self, values: Sequence[Any], scores: dict[str, Ragged]) -> list[dict[str, Any]]:
        records = []
        for answers in self._answers(scores):
            best = answers[0] if answers else Answer("", -math.inf, "end")
            records.append(
                {
                    "text": best.text,
                    "finish_reason": best.finish_reason,
                    "is_cut": best.finish_reason == "length",
                    "n_best": [{"text": answer.text, "score": answer.score} for answer in answers],
                }
            )
        return records


class TranscriptOutput(SequenceOutput):
    """A text for each example, from a Ragged of ids."""

    name = "transcribe"
    per_token = True

    def decode(self, scores: Ragged) -> list[str]:
        return list(map(self._text, scores.to_list()))
