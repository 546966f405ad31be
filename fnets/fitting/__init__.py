"""From examples to a trained model: `prepare` plans a run, and `fit` carries the plan out with a `Trainer`."""

from fnets.fitting._evaluate import check_test, evaluate
from fnets.fitting._fit import fit
from fnets.fitting._nets import default_module
from fnets.fitting._plan import Plan
from fnets.fitting._prepare import prepare
from fnets.fitting._settings import Settings
from fnets.fitting._sources import is_one_kind, later_columns, trained_columns
from fnets.fitting._starts import choose_start

__all__ = ["Plan", "Settings", "evaluate", "fit", "prepare"]
