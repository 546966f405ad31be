"""The loop under beam search, greedy decoding and sampling.

Each lane holds the hypotheses of one sequence, and has its own clock. When a sequence is done, the next one that waits
takes its lane, so no step is spent on sequences that have ended, and the whole search is one loop of one shape.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import Size, ceil_div, iota, keep_rows, take_rows, vary


class Candidates(NamedTuple):
    """Ways to extend each lane's hypotheses, the best first. Each array is `[lanes, candidates]`."""

    scores: jax.Array  # The log-probability of the whole hypothesis.
    parents: jax.Array
    tokens: jax.Array


class FinishedHypotheses(NamedTuple):
    """The best hypotheses that are over, for each sequence. Where there are too few, the scores are minus infinity."""

    tokens: jax.Array  # [sequences, n_best, max_length]
    lengths: jax.Array  # [sequences, n_best], like the others.
    scores: jax.Array
    is_cut: jax.Array


class Tasks(NamedTuple):
    """What each sequence is given."""

    starts: jax.Array  # The token that the first step reads.
    limits: jax.Array
    prompts: jax.Array  # The tokens that later steps are made to read, end to end.
    prompt_offsets: jax.Array
    order: jax.Array  # In which the sequences get a lane.


class _Lanes(NamedTuple):
    place: jax.Array  # [lanes]: the place of the lane's sequence in `Tasks.order`.
    time: jax.Array  # [lanes]: the tokens so far. It is negative while a prompt is read.
    ended: jax.Array  # [lanes]: how many hypotheses have ended.
    last: jax.Array  # [lanes, beam]
    scores: jax.Array  # [lanes, beam]
    tokens: jax.Array  # [lanes, beam, max_length]


def _pick(x: jax.Array, which: jax.Array) -> jax.Array:
    """`x[i, which[i, j]]`."""
    return take_rows(x.reshape(-1, *x.shape[2:]), iota(x.shape[0])[:, None] * x.shape[1] + which)


def largest(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The greatest entries of each row, and their places. Ties go to the first. `lax.top_k` is not plain StableHLO."""

    def take(x: jax.Array, _: None) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        top = x.max(1)
        column = iota(x.shape[1])[None]
        at = jnp.where(x < top[:, None], x.shape[1], column).min(1)
        return jnp.where(column == at[:, None], -jnp.inf, x), (top, at)

    tops, places = lax.scan(take, x, length=count)[1]
    return tops.T, places.T


def normalisers(logits: jax.Array, tops: jax.Array) -> jax.Array:
    """`logsumexp` over the last axis, whose maxima are known. It is 0 where every token is forbidden."""
    tops = jnp.where(tops == -jnp.inf, 0, tops)
    totals = jnp.exp(logits - tops[..., None]).sum(-1)
    return tops + jnp.log(jnp.where(totals == 0, 1, totals))


def best_candidates(logits: jax.Array, scores: jax.Array, count: int) -> Candidates:
    """From `logits[lanes, beam, vocabulary]`. The best entries lie in the blocks that have the best maxima."""
    lanes, beam, vocabulary = logits.shape
    size = 1 << (math.isqrt(vocabulary).bit_length() - 1)  # The greatest power of two up to the root.
    blocks = ceil_div(vocabulary, size)
    padded = jnp.pad(logits, ((0, 0), (0, 0), (0, blocks * size - vocabulary)), constant_values=-jnp.inf)
    padded = padded.reshape(lanes, beam * blocks, size)
    maxima = padded.max(2).reshape(lanes, beam, blocks)
    shifts = scores - normalisers(padded.reshape(lanes, beam, -1), maxima.max(2))  # Only `padded` is written out.
    maxima = keep_rows(scores != -jnp.inf, maxima + shifts[..., None], -jnp.inf)
    tops, chosen = largest(maxima.reshape(lanes, -1), min(count, beam * blocks))
    entries = keep_rows(tops != -jnp.inf, _pick(padded, chosen) + _pick(shifts, chosen // blocks)[..., None], -jnp.inf)
    best, at = largest(entries.reshape(lanes, -1), count)
    block = _pick(chosen, at // size)
    return Candidates(best, block // blocks, jnp.minimum(block % blocks * size + at % size, vocabulary - 1))


@dataclasses.dataclass(frozen=True)
class Search:
    """`propose(logits[lanes, beam, vocabulary], scores, sequences, time)` gives at least `beam` candidates."""

    propose: Callable[..., Candidates]
    end: int | None
    max_length: int
    beam: int = 1
    n_best: int = 1
    length_penalty: float = 0.0

    def _normalised(self, scores: jax.Array, lengths: jax.Array) -> jax.Array:
        return scores / jnp.maximum(lengths, 1).astype(scores.dtype)[:, None] ** self.length_penalty

    def _started(self, tasks: Tasks, place: jax.Array, dtype: Any) -> _Lanes:
        sequence = _sequences(tasks, place)
        shape = (place.shape[0], self.beam)
        return _Lanes(
            place,
            -take_rows(jnp.diff(tasks.prompt_offsets), sequence),
            jnp.zeros_like(place),
            jnp.broadcast_to(take_rows(tasks.starts, sequence)[:, None], shape),
            jnp.broadcast_to(jnp.where(iota(self.beam) == 0, 0, -jnp.inf).astype(dtype)[None], shape),
            jnp.zeros((*shape, self.max_length), jnp.int32),
        )

    def _extended(self, lanes: _Lanes, chosen: Candidates) -> jax.Array:
        is_now = iota(self.max_length)[None, None] == lanes.time[:, None, None]
        return jnp.where(is_now, chosen.tokens[..., None], _pick(lanes.tokens, chosen.parents))

    def _advance(
        self, lanes: _Lanes, found: FinishedHypotheses, offered: Candidates, limits: jax.Array
    ) -> tuple[Any, ...]:
        """The lanes one token later, each hypothesis's parent, the best found so far, and whether each lane is done."""
        length = lanes.time + 1
        end = -1 if self.end is None else self.end
        is_end = offered.tokens == end
        top = Candidates(*(x[:, : self.beam] for x in offered))
        top_is_end = is_end[:, : self.beam]
        stops = top_is_end | (length >= limits)[:, None]
        is_over = (stops & (top.scores != -jnp.inf)) | jnp.isnan(top.scores)
        scores = jnp.where(is_over, self._normalised(top.scores, length), -jnp.inf)
        new = FinishedHypotheses(
            self._extended(lanes, top), length[:, None] - top_is_end.astype(jnp.int32), scores, ~top_is_end
        )
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), found, new)
        scores, kept = largest(both.scores, self.n_best)
        found = FinishedHypotheses(*(_pick(x, kept) for x in both))._replace(scores=scores)

        scores, kept = largest(jnp.where(is_end, -jnp.inf, offered.scores), self.beam)
        alive = Candidates(scores, _pick(offered.parents, kept), _pick(offered.tokens, kept))
        ended = lanes.ended + is_over.sum(1, dtype=jnp.int32)
        now, at_the_limit = (self._normalised(scores[:, :1], n)[:, 0] for n in (length, limits))
        # Once a beam's worth has ended, the others no longer get the benefit of the tokens that they might yet add.
        hope = jnp.where(ended >= self.beam, now, jnp.maximum(now, at_the_limit))
        is_done = (length >= limits) | ~(hope > found.scores[:, -1])
        lanes = _Lanes(lanes.place, length, ended, alive.tokens, scores, self._extended(lanes, alive))
        return lanes, alive.parents, found, is_done

    def run(self, model: Any, tasks: Tasks, count: Size, dtype: Any, others: Any) -> tuple[FinishedHypotheses, Any]:
        """What was found for each sequence in `count` lanes, and the model's last state.

        The model has `start(sequences)`, `step(state, sequences, tokens)`, which also gives logits, and
        `follow(state, parents, is_new, sequences)`. Its rows are the hypotheses, lane by lane.
        """
        sequences = tasks.limits.shape[0]
        waiting = jnp.where(take_rows(tasks.limits, tasks.order) > 0, iota(sequences) + 1, 0).max()

        def step(carry: tuple[_Lanes, FinishedHypotheses, Any]) -> tuple[_Lanes, FinishedHypotheses, Any]:
            lanes, found, state = carry
            sequence = _sequences(tasks, lanes.place)
            is_free = lanes.time >= 0
            limits = take_rows(tasks.limits, sequence)
            is_busy = (lanes.place < waiting) & (limits > 0)
            state, logits = model.step(state, sequence, lanes.last.reshape(-1))
            offered = self.propose(logits.reshape(count, self.beam, -1), lanes.scores, sequence, lanes.time)
            own = FinishedHypotheses(*(take_rows(x, sequence) for x in found))
            advanced, parents, own, is_done = self._advance(lanes, own, offered, limits)
            target = jnp.where(is_busy & is_free, sequence, sequences)
            found = jax.tree.map(lambda every, part: every.at[target].set(part, mode="drop"), found, own)

            forced = take_rows(tasks.prompts, jnp.where(is_free, 0, tasks.prompt_offsets[sequence + 1] + lanes.time))
            prompted = lanes._replace(time=lanes.time + 1, last=jnp.broadcast_to(forced[:, None], lanes.last.shape))
            lanes = jax.tree.map(lambda a, b: keep_rows(is_free, a, b), advanced, prompted)
            parents = iota(count)[:, None] * self.beam + keep_rows(is_free, parents)

            is_new = (is_done & is_free) | ~is_busy  # An idle lane starts again at each step, so nothing overflows.
            place = jnp.minimum(lanes.place.max() + jnp.cumsum(is_new, dtype=jnp.int32), waiting)
            lanes = jax.tree.map(lambda a, b: keep_rows(is_new, a, b), self._started(tasks, place, dtype), lanes)
            is_new = jnp.repeat(is_new, self.beam)
            return lanes, found, model.follow(state, parents.reshape(-1), is_new, _sequences(tasks, lanes.place))

        shape = (sequences, self.n_best)
        is_empty = (tasks.limits <= 0)[:, None] & (iota(self.n_best) == 0)[None]
        found = FinishedHypotheses(
            jnp.zeros((*shape, self.max_length), jnp.int32),
            jnp.zeros(shape, jnp.int32),
            jnp.where(is_empty, 0, -jnp.inf).astype(dtype),
            jnp.zeros(shape, bool),
        )
        first = (self._started(tasks, iota(count), dtype), found, model.start(_sequences(tasks, iota(count))))
        _, found, state = lax.while_loop(lambda carry: carry[0].place.min() < waiting, step, vary(first, others))
        return found, state


def _sequences(tasks: Tasks, place: jax.Array) -> jax.Array:
    return take_rows(tasks.order, jnp.minimum(place, tasks.order.shape[0] - 1))
