"""What is asked of a model for one prompt. Each prompt has its own, so any prompts can run together."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fnets.runtime.language.options import Generation, Seed


@dataclasses.dataclass(frozen=True)
class WritingRequest:
    """To write an answer.

    Attributes:
        options: its `max_tokens` and `min_tokens` already allow for the prompt's length.
        end_ids: the tokens that end an answer.
        has_stop: whether the text of these ids has a stop string. None if there are no such strings.
        starts_text: whether no words come before the answer. The scores repeat it, for decoding.
    """

    options: Generation
    seed: Seed
    end_ids: tuple[int, ...] = ()
    has_stop: Callable[[Sequence[int]], bool] | None = None
    starts_text: bool = True


class Continuation(NamedTuple):
    """Tokens that follow a prompt, and whether each counts towards the sum."""

    ids: np.ndarray
    is_scored: np.ndarray


@dataclasses.dataclass(frozen=True)
class ScoringRequest:
    """To sum the log-probabilities of each continuation."""

    continuations: Sequence[Continuation]


def as_requests(requests: Sequence[WritingRequest] | Sequence[ScoringRequest]) -> np.ndarray:
    """An array of objects, which can be cut and joined like any other member of a batch."""
    return np.fromiter(requests, object, len(requests))
