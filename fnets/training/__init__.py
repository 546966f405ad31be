"""Training and evaluation, for built-in models and your own alike."""

from fnets._inference._model import Model
from fnets._inference._report import Report
from fnets.training._evaluate import evaluate
from fnets.training._fit import fit

__all__ = ["Model", "Report", "evaluate", "fit"]
