"""`Trainer`, for any loss over any pytree of arrays and Raggeds, with its `State` and its checkpoints."""

import importlib
from typing import Any

from fnets.training._batches import DEFAULT_BATCH_SIZE, Batches, check_counts, check_seed
from fnets.training._checkpoints import Checkpoints
from fnets.training._hooks import Hook
from fnets.training._identity import check_processes_agree
from fnets.training._options import is_optimizer
from fnets.training._schedule import SCHEDULES, Scheduled
from fnets.training._state import State, StepResult
from fnets.training._trainer import Trainer
from fnets.training._validation import Validation

__all__ = ["Batches", "Checkpoints", "Hook", "State", "StepResult", "Trainer", "Validation"]


def __getattr__(name: str) -> Any:
    """`fit` and `evaluate` can be imported from here too."""
    if name in ("evaluate", "fit"):
        return getattr(importlib.import_module("fnets"), name)
    raise AttributeError(f"module 'fnets.training' has no attribute {name!r}")
