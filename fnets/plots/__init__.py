"""Pictures of training runs, reports, attention and spans. All but `spans` need Matplotlib, from the extra `plots`."""

from fnets.plots._attention import attention
from fnets.plots._confusion import confusion_matrix
from fnets.plots._learning import learning_curves
from fnets.plots._precision import precision_coverage, precision_recall
from fnets.plots._predictions import predictions
from fnets.plots._spans import spans

__all__ = [
    "attention",
    "confusion_matrix",
    "learning_curves",
    "precision_coverage",
    "precision_recall",
    "predictions",
    "spans",
]
