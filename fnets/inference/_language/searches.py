"""The search for one prompt's answer, a token at a time, on the host."""

import abc
from typing import NamedTuple

import numpy as np

from fnets.inference._language.choosing import constrained, drawn, has_constraints, sampling_weights
from fnets.runtime import WritingRequest

_GROUPS = 256


class Hypothesis(NamedTuple):
    """`tokens` are without the end token, and `is_cut` says whether the limit came first."""

    tokens: list[int]
    score: float
    is_cut: bool


class Search(abc.ABC):
    """A search that continues `prompt`, the ids that the decoder starts from. There is at least one.

    Attributes:
        last: `[beam]`, the token that each hypothesis reads next.
        found: the finished hypotheses, the best first.
    """

    def __init__(self, prompt: np.ndarray, request: WritingRequest) -> None:
        self._prompt = prompt
        self._request = request
        self._options = request.options
        self._beam = request.options.beam or 1
        self.last = np.full(self._beam, prompt[-1], np.int32)
        self.found: list[Hypothesis] = []
        self.is_done = False

    def _ended(self, tokens: list[int], score: float) -> Hypothesis | None:
        """The hypothesis with these tokens, if the last of them finishes it."""
        if tokens[-1] in self._request.end_ids:
            return Hypothesis(tokens[:-1], score, is_cut=False)
        if self._request.has_stop is not None and self._request.has_stop(tokens):
            return Hypothesis(tokens, score, is_cut=False)
        if len(tokens) == self._options.max_tokens:
            return Hypothesis(tokens, score, is_cut=True)
        return None

    @abc.abstractmethod
    def advance(self, logits: np.ndarray, normalisers: np.ndarray) -> np.ndarray | None:
        """Take `logits[beam, vocabulary]` and their `logsumexp`. Returns each hypothesis's parent, if they change."""


class GreedyOrSampling(Search):
    """Takes the likeliest token, or draws a token. The score is the sum of the model's own log-probabilities."""

    def __init__(self, prompt: np.ndarray, request: WritingRequest) -> None:
        super().__init__(prompt, request)
        self._tokens: list[int] = []
        self._score = 0.0
        self._generator = np.random.Generator(np.random.PCG64(request.seed))

    def advance(self, logits: np.ndarray, normalisers: np.ndarray) -> None:
        scores = constrained(logits[0], self._prompt, self._tokens, self._request)
        if self._options.samples:
            token = drawn(sampling_weights(scores, self._options), self._generator)
        else:
            token = int(scores.argmax())
        self._tokens.append(token)
        self._score += float(logits[0, token] - normalisers[0])
        self.last[0] = token
        ended = self._ended(self._tokens, self._score)
        if ended is not None:
            self.found = [ended]
            self.is_done = True


def greatest(values: np.ndarray, count: int) -> np.ndarray:
    """The places of the greatest values above minus infinity, the greatest first. On a tie, the earlier place.

    At least `count` values reach the `count`-th greatest maximum of the groups, and few more do.
    """
    least = np.finfo(values.dtype).min
    if count <= _GROUPS <= len(values):
        maxima = values[: len(values) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(0)
        least = max(np.partition(maxima, -count)[-count], least)
    places = np.flatnonzero(values >= least)
    return places[np.argsort(-values[places], kind="stable")[:count]]


class BeamSearch(Search):
    """Transformers' beam search. A score is the log-probability over `length ** length_penalty`; the end counts."""

    def __init__(self, prompt: np.ndarray, request: WritingRequest) -> None:
        super().__init__(prompt, request)
        self._tokens: list[list[int]] = [[]]
        self._scores = [0.0]

    def _normalised(self, score: float, length: int) -> float:
        return score / length**self._options.length_penalty

    def _totals(self, logits: np.ndarray, normalisers: np.ndarray) -> np.ndarray:
        """`[hypotheses, vocabulary]`: the score that each next token would give."""
        count = len(self._tokens)
        scores = np.array(self._scores, np.float32)[:, None]
        if not has_constraints(self._request, len(self._tokens[0])):
            return logits[:count] + (scores - normalisers[:count, None])
        logs = zip(logits[:count] - normalisers[:count, None], self._tokens, strict=True)
        return np.stack([constrained(row, self._prompt, tokens, self._request) for row, tokens in logs]) + scores

    def _may_improve(self) -> bool:
        if not self._tokens:
            return False
        if len(self.found) < self._beam:
            return True
        if self._options.early_stopping is True:
            return False
        length = len(self._tokens[0])
        if self._options.early_stopping == "never" and self._options.length_penalty > 0:
            length = self._options.max_tokens or length
        return self._normalised(self._scores[0], length) > self.found[-1].score

    def advance(self, logits: np.ndarray, normalisers: np.ndarray) -> np.ndarray:
        totals = self._totals(logits, normalisers)
        candidates = max(2, 1 + len(self._request.end_ids)) * self._beam  # So that a whole beam can go on.
        alive: list[tuple[int, list[int], float]] = []
        for rank, place in enumerate(greatest(totals.reshape(-1), candidates).tolist()):
            parent, token = divmod(place, totals.shape[1])
            tokens = [*self._tokens[parent], token]
            score = float(totals[parent, token])
            ended = self._ended(tokens, self._normalised(score, len(tokens)))
            if ended is None:
                alive.append((parent, tokens, score))
            elif rank < self._beam:
                self.found.append(ended)
            if len(alive) == self._beam:
                break
        self.found = sorted(self.found, key=lambda hypothesis: -hypothesis.score)[: self._beam]
        self._tokens = [tokens for _, tokens, _ in alive]
        self._scores = [score for _, _, score in alive]
        self.last[: len(alive)] = [tokens[-1] for tokens in self._tokens]
        self.is_done = not self._may_improve()
        parents = np.zeros(self._beam, np.int32)
        parents[: len(alive)] = [parent for parent, _, _ in alive]
        return parents


def search_for(prompt: np.ndarray, request: WritingRequest) -> Search:
    if (request.options.beam or 1) > 1:
        return BeamSearch(prompt, request)
    return GreedyOrSampling(prompt, request)
