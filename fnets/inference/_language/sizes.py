"""The few shapes in which the programs run. Each is compiled at its first use, in about half a second."""

import itertools
from collections.abc import Iterator

PAGE_SLOTS = 64
LEAST_PAGES = 4
LEAST_ROWS = 16
CHUNK_ROWS = 1024  # Tokens of prompts that are read at once, unless one prompt has more.
HEAD_ROWS = 256  # Scored tokens whose logits exist at once.
KEYS_FOR_A_ROW = 4  # Continuations share the rows of their prompt, so there are more keys than rows.
ROWS_FOR_A_SEQUENCE = 2
_LANES = (1, 4, 16, 32, 48)
_MOST_STEP_ROWS = 192
_HALF_STEPS_FROM = {LEAST_PAGES: 32, LEAST_ROWS: 128}


def _ladder(least: int) -> Iterator[int]:
    """Powers of two from `LEAST_PAGES` or `LEAST_ROWS`, and for large sizes also those halfway between."""
    for power in itertools.count():
        size = least << power
        yield size
        if size >= _HALF_STEPS_FROM[least]:
            yield size + size // 2


def room_for(needed: int, least: int) -> int:
    return next(size for size in _ladder(least) if size >= needed)


def rooms_up_to(needed: int, least: int) -> list[int]:
    return [*itertools.takewhile(lambda size: size < needed, _ladder(least)), room_for(needed, least)]


def lane_counts(beam: int) -> list[int]:
    """The numbers of sequences for which a step has a shape."""
    return [lanes for lanes in _LANES if lanes == 1 or lanes * beam <= _MOST_STEP_ROWS]
