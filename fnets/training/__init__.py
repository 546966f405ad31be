"""Training: `Trainer` for any loss, and `fit` and `evaluate` for a module, a table and a task."""

from fnets.training._batches import Batches
from fnets.training._checkpoints import Checkpoints
from fnets.training._examples import check_test, default_module, later_columns, trained_columns
from fnets.training._fit import evaluate, fit
from fnets.training._loop import Hook, Validation
from fnets.training._step import State, StepResult
from fnets.training._trainer import Trainer

__all__ = ["Batches", "Checkpoints", "Hook", "State", "StepResult", "Trainer", "Validation", "evaluate", "fit"]
