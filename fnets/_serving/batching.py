"""Joining the requests that wait into batches. An idle model never waits for more of them to come."""

import asyncio
import collections
import concurrent.futures
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnets._serving.errors import own_names, refusal_of
from fnets._serving.limits import BATCH_EXAMPLES, BATCH_TOKENS, Refusal
from fnets.runtime import (
    HostModel,
    Query,
    cut_into_chunks,
    example_sizes,
    hiding_values,
    join_scores,
    map_scores,
    running_totals,
    slice_examples,
    usable_cores,
)

_MOST_BATCHES_AT_ONCE = 2


class _Piece(NamedTuple):
    """Examples of one request that fit in a batch. `first` is the number of the first, within the request."""

    encoded: tuple[Any, ...]
    first: int
    examples: int
    tokens: int
    requests: np.ndarray | None


@dataclasses.dataclass(eq=False)
class _Job:
    """A request on its way. It has ended once it has an `outcome`, which is its answer or a `Refusal`."""

    prepare: Callable[[], Query]
    future: asyncio.Future[Any]
    query: Query | None = None
    pieces: list[_Piece] = dataclasses.field(default_factory=list)
    scores: list[Any] = dataclasses.field(default_factory=list)  # Of the pieces that have run.
    outcome: Any = None

    @property
    def next_piece(self) -> _Piece:
        return self.pieces[len(self.scores)]


def _pieces_of(query: Query, most_tokens: int | None) -> list[_Piece]:
    encoded = query.encoded
    sizes = example_sizes(encoded)
    if most_tokens is not None and sizes.max(initial=0) > most_tokens:
        raise Refusal(
            413,
            f"Example {sizes.argmax()} (from 0) has {sizes.max():,} tokens, and the limit is {most_tokens:,}. Shorten "
            "it, or start the server with a greater --max-tokens.",
        )
    total = int(sizes.sum())
    if len(sizes) <= BATCH_EXAMPLES and total <= BATCH_TOKENS:
        return [_Piece(encoded, 0, len(sizes), total, query.requests)]
    ends = running_totals(sizes)
    pieces = []
    for chunk in cut_into_chunks(ends, BATCH_TOKENS, BATCH_EXAMPLES):
        own = tuple(slice_examples(x, chunk) for x in encoded)
        requests = None if query.requests is None else slice_examples(query.requests, chunk)
        pieces.append(_Piece(own, chunk.start, len(chunk), int(ends[chunk.stop] - ends[chunk.start]), requests))
    return pieces


def _scores_of(scores: Any, examples: range) -> Any:
    return map_scores(lambda x: slice_examples(x, examples), scores)


class Batcher:
    """Runs queries in batches, in threads of its own. Only the event loop's thread touches the queue.

    Each request is encoded and decoded alone, and only its arrays are joined with those of others. A large request runs
    in pieces, between which the other requests get their turns.

    One batch leaves cores idle during its small operations, so two may run, each with half of the requests. A second
    batch starts only once it has its half, since two small batches are slower than one large batch.

    Args:
        most_tokens: the most tokens in one example.
        observe: a function that is called with the number of examples in each batch.
    """

    def __init__(self, model: HostModel, most_tokens: int | None, observe: Callable[[int], None]) -> None:
        self._model = model
        self._most_tokens = most_tokens
        self._observe = observe
        self._names = own_names(model)
        self._lanes = min(usable_cores(), _MOST_BATCHES_AT_ONCE)
        self._threads = concurrent.futures.ThreadPoolExecutor(self._lanes, "fnets-batches")
        self._waiting: collections.deque[_Job] = collections.deque()
        self._running: dict[asyncio.Future[Any], list[_Job]] = {}
        self._recent_load = 0  # The load when the last batch ended. Its clients are likely to ask again.

    async def answer(self, prepare: Callable[[], Query]) -> Any:
        """What the query's `finish` gives. Raises a `Refusal` for any failure."""
        job = _Job(prepare, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        self._start_batches()
        outcome = await job.future
        if isinstance(outcome, Refusal):
            raise Refusal(outcome.status, outcome.message)  # A new one, whose traceback holds no arrays.
        return outcome

    @property
    def _load(self) -> int:
        return len(self._waiting) + sum(map(len, self._running.values()))

    def _start_batches(self) -> None:
        while self._waiting and len(self._running) < self._lanes:
            share = math.ceil(max(self._load, self._recent_load) / self._lanes)
            if self._running and len(self._waiting) < share - 1:
                return
            jobs = [self._waiting.popleft() for _ in range(min(share, len(self._waiting)))]
            step = asyncio.get_running_loop().run_in_executor(self._threads, self._step, jobs)
            self._running[step] = jobs
            step.add_done_callback(self._end_batch)

    def _end_batch(self, step: asyncio.Future[int]) -> None:
        self._recent_load = self._load
        jobs = self._running.pop(step)
        taken = step.result()
        self._waiting.extendleft(reversed(jobs[taken:]))
        for job in jobs[:taken]:
            if job.outcome is None:
                self._waiting.append(job)
            elif not job.future.cancelled():
                job.future.set_result(job.outcome)
        self._start_batches()

    def _step(self, jobs: Sequence[_Job]) -> int:
        """In a thread: run the next piece of the first jobs, as many as fill a batch. Returns how many those were."""
        with hiding_values(but=self._names):
            taken = self._fill_batch(jobs)
            batch = [job for job in jobs[:taken] if job.outcome is None]
            if batch:
                self._run(batch)
            for job in batch:
                if job.outcome is None and len(job.scores) == len(job.pieces):
                    self._finish(job)
        return taken

    def _encode(self, job: _Job) -> None:
        try:
            job.query = job.prepare()
            job.pieces = _pieces_of(job.query, self._most_tokens)
        except Exception as error:
            job.outcome = refusal_of(error, is_reading=True)

    def _fill_batch(self, jobs: Sequence[_Job]) -> int:
        """Encode jobs from the first on, until a batch is full. Returns how many were taken, counting refused jobs."""
        examples = 0
        tokens = 0
        forms = set()  # Examples with options and examples without run in different programs.
        for number, job in enumerate(jobs):
            if job.query is None:
                self._encode(job)
            if job.outcome is not None:
                continue
            examples += job.next_piece.examples
            tokens += job.next_piece.tokens
            forms.add(job.next_piece.requests is None)
            if number and (examples > BATCH_EXAMPLES or tokens > BATCH_TOKENS or len(forms) > 1):
                return number
        return len(jobs)

    def _run(self, jobs: Sequence[_Job]) -> None:
        """Run the next piece of each job. If that fails, halve the batch until the culprits stand alone."""
        try:
            scores = self._scores([job.next_piece for job in jobs])
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].outcome = _located(refusal_of(error), jobs[0].next_piece)
            else:
                half = len(jobs) // 2
                self._run(jobs[:half])
                self._run(jobs[half:])
            return
        for job, own in zip(jobs, scores, strict=True):
            job.scores.append(own)

    def _scores(self, pieces: Sequence[_Piece]) -> list[Any]:
        counts = [piece.examples for piece in pieces]
        self._observe(sum(counts))
        if len(pieces) == 1:
            return [self._model.run(pieces[0].encoded, pieces[0].requests)]
        requests = None
        if pieces[0].requests is not None:
            requests = join_scores([piece.requests for piece in pieces], counts)
        scores = self._model.run(join_scores([piece.encoded for piece in pieces], counts), requests)
        found = []
        start = 0
        for count in counts:
            found.append(_scores_of(scores, range(start, start + count)))
            start += count
        return found

    def _finish(self, job: _Job) -> None:
        assert job.query is not None
        try:
            if len(job.scores) == 1:
                scores = job.scores[0]
            else:
                scores = join_scores(job.scores, [piece.examples for piece in job.pieces])
            job.outcome = job.query.finish(scores)
        except Exception as error:
            job.outcome = refusal_of(error)


def _located(refusal: Refusal, piece: _Piece) -> Refusal:
    """A program counts examples from the start of its piece."""
    if not piece.first:
        return refusal
    return Refusal(refusal.status, f"Counting from example {piece.first} (from 0): {refusal.message}")
