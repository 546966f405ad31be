"""Training and evaluation, for built-in models and your own alike."""

from fnets.training._evaluate import evaluate
from fnets.training._fit import fit

__all__ = ["evaluate", "fit"]
