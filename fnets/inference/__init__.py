"""A trained model, and the results that it gives. `fit`, `load`, `pretrained` and `evaluate` make them."""

from fnets.inference._artifacts import load, save
from fnets.inference._explanation import Explanation
from fnets.inference._model import Model, as_given, encode_all, fields_for, pretrained, reading_of
from fnets.tasks import Mistake, Report, Scores, Span

__all__ = ["Explanation", "Mistake", "Model", "Report", "Scores", "Span"]
