"""From one hypothesis's logits to its next token, on the host, as Transformers orders the rules."""

from collections.abc import Sequence

import numpy as np

from fnets.runtime import Generation, WritingRequest


def _would_repeat(history: np.ndarray, size: int) -> np.ndarray:
    """The tokens that would complete an n-gram of this size for the second time."""
    if len(history) < size:
        return history[:0]
    ngrams = np.lib.stride_tricks.sliding_window_view(history, size)
    latest = history[len(history) - size + 1 :]
    begins_alike = (ngrams[:, :-1] == latest).all(1)
    return ngrams[begins_alike, -1]


def _forbidden(request: WritingRequest, written: int) -> list[int]:
    options = request.options
    forbidden = list(options.suppressed)
    if not written:
        forbidden += options.suppressed_first
    if written < options.min_tokens:
        forbidden += request.end_ids
    return forbidden


def has_constraints(request: WritingRequest, written: int) -> bool:
    """Whether `constrained` may change anything after so many tokens."""
    options = request.options
    return bool(options.repetition_penalty != 1 or options.no_repeat_ngram_size or _forbidden(request, written))


def constrained(scores: np.ndarray, prompt: np.ndarray, written: Sequence[int], request: WritingRequest) -> np.ndarray:
    """`scores[vocabulary]` under the penalty, with minus infinity for each token that may not come next."""
    if not has_constraints(request, len(written)):
        return scores
    options = request.options
    scores = scores.copy()
    history = np.concatenate([prompt, np.array(written, np.int32)])
    seen = scores[history]
    scores[history] = np.where(seen < 0, seen * options.repetition_penalty, seen / options.repetition_penalty)
    if options.no_repeat_ngram_size:
        scores[_would_repeat(history, options.no_repeat_ngram_size)] = -np.inf
    scores[_forbidden(request, len(written))] = -np.inf
    return scores


def sampling_weights(logits: np.ndarray, options: Generation) -> np.ndarray:
    """Weights in proportion to each token's chance. A token that ties with the last kept token is kept too."""
    with np.errstate(over="ignore", invalid="ignore"):
        weights = np.exp((logits.astype(np.float64) - logits.max()) / options.temperature)
    if 0 < options.top_k < len(weights):
        least_logit = np.partition(logits, -options.top_k)[-options.top_k]
        weights[logits < least_logit] = 0
    if options.top_p < 1:
        falling = -np.sort(-weights[weights > 0])
        totals = np.cumsum(falling)
        least_weight = falling[np.searchsorted(totals, options.top_p * totals[-1])]
        weights[weights < least_weight] = 0
    if options.min_p:
        weights[weights < options.min_p] = 0
    return weights


def drawn(weights: np.ndarray, generator: np.random.Generator) -> int:
    """Each token runs a race with a random time of its own, so rounding changes the winner only in a near tie.

    One number against the cumulative sum would be cheaper, but any token's rounding moves all the bounds after it.
    """
    times = generator.standard_exponential(len(weights), np.float32)
    return int(np.argmax(weights / np.maximum(times, np.finfo(np.float32).tiny)))
