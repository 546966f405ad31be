"""A trained model, and the results that it gives. `fit`, `load`, `pretrained` and `evaluate` make them."""

from fnets.inference._artifacts import load, save
from fnets.inference._explanation import Explanation
from fnets.inference._model import ONLY_INPUT, Model, pretrained
from fnets.tasks import Mistake, Report, Scores, Span

__all__ = ["Explanation", "Mistake", "Model", "Report", "Scores", "Span"]
