"""Summing the log-probabilities of continuations.

Sequences that begin alike share the rows of that beginning. So a prompt with several continuations is read only once,
and so are the examples that stand before each question of a test.
"""

import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fnets._core import resize
from fnets.inference._language.decoder import Decoder
from fnets.inference._language.layouts import Keys, Layout
from fnets.inference._language.sizes import CHUNK_ROWS, HEAD_ROWS, LEAST_ROWS, ROWS_FOR_A_SEQUENCE, room_for
from fnets.inference._language.threads import in_shares
from fnets.runtime import Continuation, cut_into_chunks, running_totals

_MOST_CONTINUED_ROWS = 8192  # In one pass. A prompt whose continuations have more is read once for each such share.


class _Item(NamedTuple):
    """A continuation with its number and its prompt, and all that the decoder reads for it."""

    number: int
    prompt: np.ndarray
    continuation: Continuation
    read: np.ndarray


def _sorted_items(
    decoder: Decoder, prompts: Sequence[np.ndarray], continuations: Sequence[Continuation]
) -> list[_Item]:
    """The items that have a token to score, sorted so that neighbours begin alike. No last token is read."""
    items = []
    for number, (prompt, continuation) in enumerate(zip(prompts, continuations, strict=True)):
        if continuation.is_scored.any():
            read = np.concatenate([decoder.start_for(prompt), continuation.ids[:-1]])
            items.append(_Item(number, prompt, continuation, read))
    return sorted(items, key=lambda item: (item.prompt.tobytes(), item.read.tobytes()))


def _shared_tokens(decoder: Decoder, before: _Item, item: _Item) -> int:
    """Under an encoder, equal tokens have equal states only after the same prompt."""
    if decoder.has_encoder and not np.array_equal(before.prompt, item.prompt):
        return 0
    length = min(len(before.read), len(item.read))
    differences = np.flatnonzero(before.read[:length] != item.read[:length])
    return int(differences.min(initial=length))


def _shared_counts(decoder: Decoder, items: Sequence[_Item]) -> list[int]:
    """For each item, how many of its first tokens it shares with the item before it."""
    return [0, *(_shared_tokens(decoder, before, item) for before, item in itertools.pairwise(items))]


def _new_rows(decoder: Decoder, items: Sequence[_Item]) -> list[int]:
    """The rows that each item adds to those before it."""
    shared = _shared_counts(decoder, items)
    return [max(len(item.read) - count, ROWS_FOR_A_SEQUENCE) for item, count in zip(items, shared, strict=True)]


def _groups(decoder: Decoder, items: Sequence[_Item]) -> Iterator[list[_Item]]:
    """The items of one prompt, which stay together."""
    for _, found in itertools.groupby(items, lambda item: item.prompt.tobytes()):
        group = list(found)
        ends = running_totals(np.array([0, *_new_rows(decoder, group)[1:]]))
        for part in cut_into_chunks(ends, _MOST_CONTINUED_ROWS, len(group)):
            yield group[part.start : part.stop]


def _chunks(decoder: Decoder, items: Sequence[_Item]) -> Iterator[list[_Item]]:
    """Groups that fill a pass. After a long first group there is room for others, which may well share its rows."""
    chunk: list[_Item] = []
    free = 0
    for group in _groups(decoder, items):
        source_rows = len(group[0].prompt) if decoder.has_encoder else 0
        before = chunk[-1:]
        added = _new_rows(decoder, before + group)[len(before) :]
        rows = max(sum(added), source_rows)
        if rows > free:
            if chunk:
                yield chunk
            chunk = []
            rows = max(sum(_new_rows(decoder, group)), source_rows)
            free = max(room_for(rows + rows // 2, LEAST_ROWS), CHUNK_ROWS)
        chunk += group
        free -= rows
    if chunk:
        yield chunk


def _states(decoder: Decoder, items: Sequence[_Item]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The last block's states, and for each item the row that predicts each token of its continuation."""
    shared = _shared_counts(decoder, items)
    layout = Layout.of([item.read for item in items], shared)
    memory = None
    if decoder.has_encoder:
        prompts = {item.prompt.tobytes(): item.prompt for item in items}
        sources = Layout.of(list(prompts.values()))
        rows_of = dict(zip(prompts, sources.rows, strict=True))
        seen = Keys.of([rows_of[item.prompt.tobytes()] for item in items], len(layout.ids))
        memory = (decoder.encode(sources), seen)
    rows = [own[-len(item.continuation.ids) :] for own, item in zip(layout.rows, items, strict=True)]
    return np.asarray(decoder.read(layout, memory)), rows


def _log_probabilities(decoder: Decoder, states: np.ndarray, rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    pieces = []
    for start in range(0, len(rows), HEAD_ROWS):
        piece = slice(start, start + HEAD_ROWS)
        count = len(rows[piece])
        room = room_for(count, LEAST_ROWS)
        _, _, logs = decoder.head(states[resize(rows[piece], room)], resize(tokens[piece], room))
        pieces.append(np.asarray(logs)[:count])
    return np.concatenate(pieces)


def _add_chunk(decoder: Decoder, items: Sequence[_Item], sums: np.ndarray) -> None:
    states, rows = _states(decoder, items)
    is_scored = np.concatenate([item.continuation.is_scored for item in items])
    tokens = np.concatenate([item.continuation.ids for item in items])
    asked = np.stack([np.concatenate(rows), tokens], dtype=np.int32)[:, is_scored]
    distinct, places = np.unique(asked, axis=1, return_inverse=True)
    logs = _log_probabilities(decoder, states, *distinct)[places.reshape(-1)]
    numbers = np.repeat([item.number for item in items], list(map(len, rows)))
    np.add.at(sums, numbers[is_scored], logs)


def log_likelihoods(
    decoder: Decoder, prompts: Sequence[np.ndarray], continuations: Sequence[Continuation]
) -> np.ndarray:
    """float64 `[continuations]`: the sum over the scored tokens of each, after the prompt of the same number."""

    def sums_of(chunks: Sequence[list[_Item]], is_abandoned: threading.Event) -> np.ndarray:
        sums = np.zeros(len(continuations))
        for items in chunks:
            if is_abandoned.is_set():
                break
            _add_chunk(decoder, items, sums)
        return sums

    chunks = list(_chunks(decoder, _sorted_items(decoder, prompts, continuations)))
    return np.sum(in_shares(sums_of, chunks, least=2), 0)
