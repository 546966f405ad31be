"""Checkpoints."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class Position:
    """How far a run has come, apart from its arrays."""

    epoch: int = 0
    batch: int = 0
    sums: list[float] = dataclasses.field(default_factory=lambda: [0.0] * 4)
    seconds: float = 0.0
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_epoch: int = 0
    best_merit: list[float] | None = None
    temperature: float = 1.0
    shapes: Any = ((), ())


Checkpoints = Any
