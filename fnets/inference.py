"""A trained model, and the results that it gives. `fit`, `load`, `pretrained` and `evaluate` make them."""

from fnets._inference._explain import Explanation
from fnets._inference._model import Model
from fnets._inference._report import Mistake, Report, Scores
from fnets._inference._tagging import Span

__all__ = ["Explanation", "Mistake", "Model", "Report", "Scores", "Span"]
