"""From examples to a trained model: `prepare` plans a run, and `fit` carries the plan out with a `Trainer`."""

from fnets.fitting._examples import check_test, default_module, later_columns, trained_columns
from fnets.fitting._fit import evaluate, fit

__all__ = ["evaluate", "fit"]
