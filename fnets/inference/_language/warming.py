"""Compiling ahead every shape that writing can need."""

import itertools

import numpy as np

from fnets._core import ceil_div
from fnets.inference._language.cache import NOWHERE, Cache, Lease
from fnets.inference._language.decoder import Decoder
from fnets.inference._language.layouts import Layout
from fnets.inference._language.sizes import (
    CHUNK_ROWS,
    LEAST_PAGES,
    LEAST_ROWS,
    PAGE_SLOTS,
    ROWS_FOR_A_SEQUENCE,
    lane_counts,
    rooms_up_to,
)


def _cache_of(decoder: Decoder, beam: int, pages: int) -> Cache:
    cache = Cache(decoder, beam)
    cache.resize(pages)
    return cache


def _prefills(decoder: Decoder, beam: int, rows: int, pages: int) -> None:
    for room, size in itertools.product(rooms_up_to(rows, LEAST_ROWS), rooms_up_to(pages, LEAST_PAGES)):
        layout = Layout.of([np.zeros(0, np.int32)], least_rows=room)
        keep = _cache_of(decoder, beam, size).keeper(layout, [Lease(beam)])
        decoder.prefill(layout, keep)


def _steps(decoder: Decoder, beam: int, lanes: int, pages: int) -> None:
    ids = np.zeros(lanes * beam, np.int32)
    for size in rooms_up_to(pages, LEAST_PAGES):
        cache = _cache_of(decoder, beam, size).seen_from([], [])
        memory = None
        if decoder.has_encoder:
            memory = _cache_of(decoder, beam, size).seen_from([], [])
        x = decoder.step(ids, np.zeros(lanes, np.int32), np.full_like(ids, NOWHERE), cache, memory)
        decoder.head(x, ids)[0].block_until_ready()


def warm_up(decoder: Decoder, beam: int, prompts: int, tokens: int, written: int, most_pages: int) -> None:
    """Compile for up to so many `prompts` of up to so many `tokens`, and answers of up to so many `written` tokens.

    The decoder needs only one block, since all share their programs.
    """
    counts = lane_counts(beam)
    too_small = sum(count < prompts for count in counts)
    counts = counts[: too_small + 1]
    busy_lanes = min(prompts, counts[-1])
    lane_pages = ceil_div(tokens, PAGE_SLOTS) + ceil_div(beam * written, PAGE_SLOTS)
    pages = max(min(busy_lanes * lane_pages, most_pages), lane_pages)
    all_rows = prompts * max(tokens, ROWS_FOR_A_SEQUENCE)
    rows = max(min(all_rows, CHUNK_ROWS), tokens)
    _prefills(decoder, beam, rows, pages)
    for lanes in counts:
        _steps(decoder, beam, lanes, pages)
