"""What a model is for: its targets, loss, answers and scores. Subclass `Task` for one of your own."""

from fnets.tasks._base import TASKS, Task, conform_for_training, make_task
from fnets.tasks._classify import Classify, Multilabel
from fnets.tasks._embed import Embed, Match
from fnets.tasks._finite import refuse_nan_outputs
from fnets.tasks._language import LanguageTask
from fnets.tasks._logits import refuse_probabilities
from fnets.tasks._regress import Regress
from fnets.tasks._report import Mistake, Report, Scores
from fnets.tasks._sequences import Generate, Transcribe
from fnets.tasks._tag import Tag
from fnets.tasks._thresholds import Curve, ThresholdSpec, UnreachableGoal, has_goal
from fnets.tasks._towers import Towers, as_seen, grouped, towers_of, ungrouped

__all__ = ["Classify", "Embed", "Generate", "Match", "Multilabel", "Regress", "Tag", "Task", "Transcribe"]
