"""The host's account of a cache in pages: each sequence's pages, and what each hypothesis sees in them."""

from collections.abc import Sequence

import jax
import numpy as np

from fnets._core import ceil_div
from fnets.inference._language.decoder import Decoder, Keep, Pages, View
from fnets.inference._language.layouts import Layout
from fnets.inference._language.sizes import LEAST_PAGES, PAGE_SLOTS, room_for
from fnets.runtime import aligned_zeros

NOWHERE = np.iinfo(np.int32).max  # A slot past every page, and a position after every token.


class Lease:
    """The pages of one sequence.

    Attributes:
        filled: how many of their slots are in use.
        positions: `[beam, slots]`, the position of each slot's token, or `NOWHERE` if the hypothesis does not see it.
    """

    def __init__(self, beam: int) -> None:
        self.pages: list[int] = []
        self.filled = 0
        self.positions = np.zeros((beam, 0), np.int32)

    def add_page(self, page: int) -> None:
        self.pages.append(page)
        self.positions = np.hstack([self.positions, np.full((len(self.positions), PAGE_SLOTS), NOWHERE, np.int32)])

    def _take_slots(self, count: int) -> np.ndarray:
        own = np.arange(self.filled, self.filled + count)
        self.filled += count
        return np.array(self.pages, np.int32)[own // PAGE_SLOTS] * PAGE_SLOTS + own % PAGE_SLOTS

    def add_prompt(self, tokens: int) -> np.ndarray:
        """The slots for a prompt, which all hypotheses see."""
        self.positions[:, :tokens] = np.arange(tokens)
        return self._take_slots(tokens)

    def add_step(self, position: int) -> np.ndarray:
        """The slot for each hypothesis's new token."""
        hypotheses = np.arange(len(self.positions))
        self.positions[hypotheses, self.filled + hypotheses] = position
        return self._take_slots(len(hypotheses))

    def follow(self, parents: np.ndarray) -> None:
        """Each hypothesis takes over the past of its parent."""
        self.positions = self.positions[parents]


class Cache:
    """Pages for every block. A step reads all of them, so their number follows the need, in a few sizes."""

    def __init__(self, decoder: Decoder, beam: int) -> None:
        self._decoder = decoder
        self._beam = beam
        self.size = 0
        self.pages: list[Pages] = []

    def resize(self, size: int, leases: Sequence[Lease] = ()) -> None:
        """Move the pages of these leases to the start of so many new pages. It is rare, so the host does it."""
        kept = [page for lease in leases for page in lease.pages]
        kv_heads, head_size, _ = self._decoder.sizes
        shapes = ((size, kv_heads, head_size, PAGE_SLOTS), (size, kv_heads, PAGE_SLOTS, head_size))
        old = self.pages
        self.pages = []
        for _ in range(self._decoder.depth):
            keys, values = map(aligned_zeros, shapes)
            if kept:
                old_keys, old_values = old.pop(0)
                keys[: len(kept)] = np.asarray(old_keys)[kept]
                values[: len(kept)] = np.asarray(old_values)[kept]
            self.pages.append(self._decoder.put((keys, values)))
        start = 0
        for lease in leases:
            lease.pages = list(range(start, start + len(lease.pages)))
            start += len(lease.pages)
        self.size = size

    def make_room(self, leases: Sequence[Lease], more: Sequence[int]) -> None:
        """Give each lease pages for so many more slots. Any page that none of them has is free."""
        wanted = [ceil_div(lease.filled + slots, PAGE_SLOTS) for lease, slots in zip(leases, more, strict=True)]
        size = room_for(sum(wanted), LEAST_PAGES)
        if not self.size // 3 < size <= self.size:
            self.resize(size, leases)
        taken = {page for lease in leases for page in lease.pages}
        free = (page for page in range(self.size) if page not in taken)
        for lease, count in zip(leases, wanted, strict=True):
            while len(lease.pages) < count:
                lease.add_page(next(free))

    def keeper(self, layout: Layout, leases: Sequence[Lease]) -> Keep:
        """The function that stores each sequence of the layout as the prompt of its lease."""
        slots = np.full(len(layout.ids), NOWHERE, np.int32)
        for rows, lease in zip(layout.rows, leases, strict=True):
            slots[rows] = lease.add_prompt(len(rows))
        placed = self._decoder.put(slots)

        def keep(block: int, keys: jax.Array, values: jax.Array) -> None:
            self.pages[block] = self._decoder.store(self.pages[block], keys, values, placed)

        return keep

    def seen_from(self, leases: Sequence[Lease], positions: Sequence[int]) -> tuple[list[Pages], View]:
        """The pages, and their view for a step in which lane i has lease i and its token is at `positions[i]`."""
        owners = np.zeros(self.size, np.int32)
        distances = np.full((self.size, self._beam, PAGE_SLOTS), -1, np.int32)
        for lane, (lease, position) in enumerate(zip(leases, positions, strict=True)):
            owners[lease.pages] = lane
            by_page = lease.positions.reshape(self._beam, len(lease.pages), PAGE_SLOTS).swapaxes(0, 1)
            distances[lease.pages] = position - by_page
        return self.pages, View(owners, distances)
