"""A trained model, and the results that it gives. `fit`, `load`, `pretrained` and `evaluate` make them."""

from fnets.inference._bundling import write_bundle
from fnets.inference._explanation import Explanation
from fnets.inference._forward import as_given, features_predictor, fields_for
from fnets.inference._loading import load
from fnets.inference._model import Model, untrained_model
from fnets.inference._pretrained import pretrained
from fnets.inference._saving import save
from fnets.inference._scoring import dataset_scores
from fnets.inference._transformers import to_transformers
from fnets.runtime import Ranked, ScoredSpan, Span
from fnets.tasks import Curve, Mistake, Report, Scores

__all__ = ["Curve", "Explanation", "Mistake", "Model", "Ranked", "Report", "ScoredSpan", "Scores", "Span"]
