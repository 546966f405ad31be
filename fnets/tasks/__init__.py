"""What a model is for: its targets, loss, answers and scores. Subclass `Task` for one of your own."""

from fnets.tasks._base import Task, conform_for_training, make_task
from fnets.tasks._classify import Classify, Multilabel
from fnets.tasks._embed import Embed, Match, cosines, unit_rows
from fnets.tasks._finite import NOT_FINITE, has_built_in_scores, refuse_nan_outputs
from fnets.tasks._logits import refuse_probabilities
from fnets.tasks._regress import Regress
from fnets.tasks._report import Mistake, Report, Scores
from fnets.tasks._sequences import Generate, Transcribe
from fnets.tasks._tag import ScoredSpan, Span, Tag
from fnets.tasks._thresholds import Curve, ThresholdSpec, UnreachableGoal, has_goal

__all__ = ["Classify", "Embed", "Generate", "Match", "Multilabel", "Regress", "Tag", "Task", "Transcribe"]
