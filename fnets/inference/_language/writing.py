"""Writing the answers to many prompts. Each takes a lane until its search is done, and the next prompt then gets it."""

import collections
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fnets._core import ceil_div
from fnets.inference._language.cache import NOWHERE, Cache, Lease
from fnets.inference._language.decoder import Decoder
from fnets.inference._language.layouts import Layout, fill_chunks, padded
from fnets.inference._language.searches import Hypothesis, search_for
from fnets.inference._language.sizes import PAGE_SLOTS, ROWS_FOR_A_SEQUENCE, lane_counts
from fnets.inference._language.threads import in_shares
from fnets.runtime import NotFinite, WritingRequest

_CACHE_BYTES = 2 << 30  # No further prompt starts if all answers at their longest would need more.
_SHARE_THAT_WAITS = 8  # New prompts wait until one lane in so many is free, since a pass for few tokens costs a step.


def most_pages(decoder: Decoder) -> int:
    """The limit on the pages of all lanes together. A single lane may exceed it."""
    kv_heads, head_size, _ = decoder.sizes
    return _CACHE_BYTES // (2 * decoder.depth * kv_heads * head_size * PAGE_SLOTS * np.float32().itemsize)


class Job(NamedTuple):
    """A prompt's ids and its request, with the number by which errors call it."""

    example: int
    prompt: np.ndarray
    request: WritingRequest


class _Lane:
    """A job that has started. The decoder's last token goes through the first step, and all before it in one pass."""

    def __init__(self, job: Job, decoder: Decoder, beam: int) -> None:
        self.example = job.example
        self.prefilled = job.prompt if decoder.has_encoder else job.prompt[:-1]
        start = decoder.start_for(job.prompt)
        self.search = search_for(start, job.request)
        self.position = len(start) - 1
        self.lease = Lease(beam)
        self.memory_lease = Lease(beam)
        written = beam * (job.request.options.max_tokens or 0)
        self.most_pages = ceil_div(len(self.prefilled), PAGE_SLOTS) + ceil_div(written, PAGE_SLOTS)


class _Writer:
    """The lanes and the caches for prompts that have one width of beam."""

    def __init__(self, decoder: Decoder, beam: int) -> None:
        self._decoder = decoder
        self._beam = beam
        self._lane_counts = lane_counts(beam)
        self._lanes: list[_Lane] = []
        self._cache = Cache(decoder, beam)
        self._memory = Cache(decoder, beam)

    def _admit(self, waiting: collections.deque[_Lane]) -> None:
        free = self._lane_counts[-1] - len(self._lanes)
        if free * _SHARE_THAT_WAITS < self._lane_counts[-1] and free < len(waiting):
            return
        pages = most_pages(self._decoder) - sum(lane.most_pages for lane in self._lanes)
        new: list[_Lane] = []
        while waiting and len(new) < free:
            is_alone = not self._lanes and not new
            if waiting[0].most_pages > pages and not is_alone:
                break
            new.append(waiting.popleft())
            pages -= new[-1].most_pages
        if new:
            self._start(new)

    def _lease_for_prompt(self, lane: _Lane) -> Lease:
        if self._decoder.has_encoder:
            return lane.memory_lease
        return lane.lease

    def _start(self, new: list[_Lane]) -> None:
        decoder = self._decoder
        cache = self._memory if decoder.has_encoder else self._cache
        more = [0] * len(self._lanes) + [len(lane.prefilled) for lane in new]
        self._lanes += new
        cache.make_room(list(map(self._lease_for_prompt, self._lanes)), more)
        new = [lane for lane in new if len(lane.prefilled)]
        for chunk in fill_chunks([max(len(lane.prefilled), ROWS_FOR_A_SEQUENCE) for lane in new]):
            layout = Layout.of([new[number].prefilled for number in chunk])
            keep = cache.keeper(layout, [self._lease_for_prompt(new[number]) for number in chunk])
            decoder.prefill(layout, keep)

    def _logits(self) -> tuple[np.ndarray, np.ndarray]:
        """The logits of one step, `[lanes, beam, vocabulary]`, and their `logsumexp`."""
        lanes = self._lanes
        count = next(count for count in self._lane_counts if count >= len(lanes))
        rows = count * self._beam
        leases = [lane.lease for lane in lanes]
        positions = [lane.position for lane in lanes]
        self._cache.make_room(leases, [self._beam] * len(lanes))
        slots = np.concatenate([lane.lease.add_step(lane.position) for lane in lanes])
        ids = padded(np.concatenate([lane.search.last for lane in lanes]), rows)
        memory = None
        if self._decoder.has_encoder:
            memory = self._memory.seen_from([lane.memory_lease for lane in lanes], [NOWHERE - 1] * len(lanes))
        cache = self._cache.seen_from(leases, positions)
        x = self._decoder.step(ids, padded(np.array(positions), count), padded(slots, rows, NOWHERE), cache, memory)
        logits, normalisers, _ = self._decoder.head(x, ids)
        return np.asarray(logits).reshape(count, self._beam, -1), np.asarray(normalisers).reshape(count, self._beam)

    def _step(self) -> None:
        for lane, logits, normalisers in zip(self._lanes, *self._logits(), strict=False):
            if not np.isfinite(normalisers).all():
                raise NotFinite(lane.example)
            parents = lane.search.advance(logits, normalisers)
            if parents is not None:
                lane.lease.follow(parents)
            lane.position += 1

    def write(self, jobs: Sequence[Job], is_abandoned: threading.Event) -> dict[int, list[Hypothesis]]:
        found = {job.example: [Hypothesis([], 0.0, is_cut=True)] for job in jobs if not job.request.options.max_tokens}
        waiting = collections.deque(_Lane(job, self._decoder, self._beam) for job in jobs if job.example not in found)
        while (waiting or self._lanes) and not is_abandoned.is_set():
            if waiting:
                self._admit(waiting)
            self._step()
            found |= {lane.example: lane.search.found for lane in self._lanes if lane.search.is_done}
            self._lanes = [lane for lane in self._lanes if not lane.search.is_done]
        return found


def write(decoder: Decoder, beam: int, jobs: Sequence[Job]) -> dict[int, list[Hypothesis]]:
    """The hypotheses of each job's example, the best first. Long prompts start first, as their answers may be long."""

    def write_share(share: Sequence[Job], is_abandoned: threading.Event) -> dict[int, list[Hypothesis]]:
        return _Writer(decoder, beam).write(share, is_abandoned)

    longest_first = sorted(jobs, key=lambda job: -len(job.prompt))
    found: dict[int, list[Hypothesis]] = {}
    for share in in_shares(write_share, longest_first, least=lane_counts(beam)[-1]):
        found |= share
    return found
