"""Whether the head that a model was published with fits a task, and its weights for that task."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fnets.models import ModelFiles
from fnets.runtime import positive_label, spelling_key
from fnets.tasks import TASKS, Classify, Multilabel, Regress, Task

Layer = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class HeadMatch:
    """How a task's outputs follow from those of a published head.

    Attributes:
        columns: for each output of the task, the number of the head's output.
        factors: what each of these outputs is multiplied by. One score s becomes the two logits -s/2 and s/2.
        needs_order: the names of the two labels do not say which label goes with a high score.
    """

    columns: list[int]
    factors: list[float]
    needs_order: bool = False

    def layer(self, published: Layer) -> Layer:
        """The last dense layer, from the published one."""
        factors = np.array(self.factors, np.float32)
        return {"w": published["w"][:, self.columns] * factors[None], "b": published["b"][self.columns] * factors}


def _by_name(names: Sequence[str], published: Sequence[str]) -> HeadMatch | None:
    """A published LABEL_3 also stands for the name 3."""
    numbers = {}
    for number, name in enumerate(published):
        numbers[spelling_key(name)] = number
        numbers[spelling_key(name.removeprefix("LABEL_"))] = number
    columns = [numbers[key] for key in map(spelling_key, names) if key in numbers]
    if len(set(columns)) < len(names):
        return None
    return HeadMatch(columns, [1.0] * len(columns))


def _from_one_score(task: Task) -> HeadMatch | None:
    if isinstance(task, Regress) and task.classes == 1:
        return HeadMatch([0], [1.0])
    if isinstance(task, Multilabel) or not isinstance(task, Classify) or len(task.labels) != 2:
        return None
    positive = positive_label(task.labels)
    if positive == task.labels[0]:
        return HeadMatch([0, 0], [0.5, -0.5])
    return HeadMatch([0, 0], [-0.5, 0.5], needs_order=positive is None)


def match_head(files: ModelFiles, task: Task) -> HeadMatch | None:
    """None if the model has no head, or if its head is for other labels."""
    published_task = files.published_task()
    if published_task is None:
        return None
    labels = files.published_labels()
    if len(labels) == 1:
        return _from_one_score(task)
    if not isinstance(task, TASKS[published_task]):
        return None
    if isinstance(task, Regress):
        return _by_name(task.names, labels)
    return _by_name(task.labels, labels)


def in_order_of_labels(layer: Layer, logits: np.ndarray, labels: np.ndarray) -> Layer:
    """The layer or its reverse, whichever gives the second of two labels the higher score on these examples."""
    scores = logits[:, 1] - logits[:, 0]
    if scores @ (labels - labels.mean()) >= 0:
        return layer
    return {name: -array for name, array in layer.items()}


def on_scale_of_targets(layer: Layer, outputs: np.ndarray, targets: np.ndarray, task: Regress) -> Layer:
    """The layer for standardised targets `[examples, targets]`.

    Its `outputs` are taken to be in the targets' units, unless it fits better to give them the targets' spread.
    """
    centered = outputs - outputs.mean(0, keepdims=True)
    signs = np.where((centered * targets).sum(0) < 0, -1.0, 1.0)
    matched_slope = signs / np.maximum(outputs.std(0), 1e-6)
    slopes = np.stack([1 / task.scale, matched_slope])
    shifts = np.stack([-task.mean / task.scale, -outputs.mean(0) * matched_slope])
    errors = np.square(outputs[None] * slopes[:, None] + shifts[:, None] - targets[None]).sum((1, 2))
    slope = slopes[errors.argmin()].astype(np.float32)
    shift = shifts[errors.argmin()].astype(np.float32)
    return {"w": layer["w"] * slope[None], "b": layer["b"] * slope + shift}
