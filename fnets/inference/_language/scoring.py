"""Summing the log-probabilities of continuations. Those of one prompt share its rows, so it is read only once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fnets._core import resize
from fnets.inference._language.decoder import Decoder
from fnets.inference._language.layouts import Keys, Layout, fill_chunks
from fnets.inference._language.sizes import HEAD_ROWS, LEAST_ROWS, ROWS_FOR_A_SEQUENCE, room_for
from fnets.runtime import Continuation

_MOST_CONTINUED_ROWS = 8192  # In one pass. A prompt whose continuations have more is read once for each such share.


class _Group(NamedTuple):
    """A prompt, and continuations by their numbers."""

    prompt: np.ndarray
    continuations: dict[int, Continuation]


def _rows_of(continuation: Continuation) -> int:
    return max(len(continuation.ids), ROWS_FOR_A_SEQUENCE)


def _groups(prompts: Sequence[np.ndarray], continuations: Sequence[Continuation]) -> Iterator[_Group]:
    groups: dict[bytes, _Group] = {}
    rows: dict[bytes, int] = {}
    for number, (prompt, continuation) in enumerate(zip(prompts, continuations, strict=True)):
        if not continuation.is_scored.any():
            continue
        key = prompt.tobytes()
        groups.setdefault(key, _Group(prompt, {})).continuations[number] = continuation
        rows[key] = rows.get(key, 0) + _rows_of(continuation)
        if rows[key] >= _MOST_CONTINUED_ROWS:
            yield groups.pop(key)
            del rows[key]
    yield from groups.values()


def _size_of(group: _Group, decoder: Decoder) -> int:
    """The rows that it takes. A continuation's last token is not read."""
    prompt = max(len(group.prompt), ROWS_FOR_A_SEQUENCE)
    if decoder.has_encoder:
        return max(prompt, sum(map(_rows_of, group.continuations.values())))
    read = (len(own.ids) - 1 for own in group.continuations.values())
    return prompt + sum(max(tokens, ROWS_FOR_A_SEQUENCE) for tokens in read if tokens)


def _after_prompts(decoder: Decoder, groups: Sequence[_Group]) -> tuple[np.ndarray, list[np.ndarray]]:
    """The last block's states, and for each continuation the row that predicts each of its tokens."""
    sequences: list[np.ndarray] = []
    follows: list[int | None] = []
    numbers: list[tuple[int, int | None]] = []  # For each continuation: the sequence of its prompt, and its own.
    for group in groups:
        prompt = len(sequences)
        sequences.append(group.prompt)
        follows.append(None)
        for continuation in group.continuations.values():
            if len(continuation.ids) == 1:
                numbers.append((prompt, None))
                continue
            numbers.append((prompt, len(sequences)))
            sequences.append(continuation.ids[:-1])
            follows.append(prompt)
    layout = Layout.of(sequences, follows)
    rows = []
    for prompt, own in numbers:
        last = layout.rows[prompt][-1:]
        rows.append(last if own is None else np.concatenate([last, layout.rows[own]]))
    return np.asarray(decoder.read(layout)), rows


def _after_sources(decoder: Decoder, groups: Sequence[_Group]) -> tuple[np.ndarray, list[np.ndarray]]:
    """`_after_prompts`, for prompts that an encoder reads."""
    sources = Layout.of([group.prompt for group in groups])
    start = np.array([decoder.sizes.start_id], np.int32)
    sequences = []
    seen = []
    for group, source_rows in zip(groups, sources.rows, strict=True):
        for continuation in group.continuations.values():
            sequences.append(np.concatenate([start, continuation.ids[:-1]]))
            seen.append(source_rows)
    layout = Layout.of(sequences)
    memory = (decoder.encode(sources), Keys.of(seen, len(layout.ids)))
    return np.asarray(decoder.read(layout, memory)), layout.rows


def _log_probabilities(decoder: Decoder, states: np.ndarray, rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    pieces = []
    for start in range(0, len(rows), HEAD_ROWS):
        piece = slice(start, start + HEAD_ROWS)
        count = len(rows[piece])
        room = room_for(count, LEAST_ROWS)
        _, _, logs = decoder.head(states[resize(rows[piece], room)], resize(tokens[piece], room))
        pieces.append(np.asarray(logs)[:count])
    return np.concatenate(pieces)


def log_likelihoods(
    decoder: Decoder, prompts: Sequence[np.ndarray], continuations: Sequence[Continuation]
) -> np.ndarray:
    """float64 `[continuations]`: the sum over the scored tokens of each, after the prompt of the same number."""
    sums = np.zeros(len(continuations))
    groups = list(_groups(prompts, continuations))
    read = _after_sources if decoder.has_encoder else _after_prompts
    for chunk in fill_chunks([_size_of(group, decoder) for group in groups]):
        chosen = [groups[number] for number in chunk]
        states, rows = read(decoder, chosen)
        numbers = [number for group in chosen for number in group.continuations]
        own = [continuations[number] for number in numbers]
        is_scored = np.concatenate([continuation.is_scored for continuation in own])
        tokens = np.concatenate([continuation.ids for continuation in own])
        logs = _log_probabilities(decoder, states, np.concatenate(rows)[is_scored], tokens[is_scored])
        np.add.at(sums, np.repeat(numbers, list(map(len, rows)))[is_scored], logs)
    return sums
