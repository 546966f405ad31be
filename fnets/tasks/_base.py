"""`Task`, and `LabelTask` for the tasks whose answers are labels."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from fnets._core import Ragged, plain_json
from fnets._examples import (
    Dataset,
    describe_respelling,
    first_with_label,
    known_spellings,
    label_counts,
    parse_label_names,
    respelled,
)
from fnets.runtime import (
    Input,
    LabelForm,
    LabelOutput,
    Output,
    Text,
    count_of,
    describe,
    expect_ordered,
    from_known_keys,
    is_ragged,
    show,
    show_all,
    warn_the_caller,
)
from fnets.tasks._report import Report

_UNKNOWN_LABEL = (
    "Correct it, remove the example, or train on examples of it. To count it as wrong in a test, give evaluate "
    "unknown_labels='wrong' (--unknown-labels wrong)"
)

TASKS: dict[str, type["Task"]] = {}
"""Each subclass of `Task` that has a name of its own, by that name."""


class UnknownTarget(ValueError):
    """A label or a token that the task lacks. The best remedy depends on where the task and the examples came from."""

    def __init__(self, finding: str, remedy: str = "Correct it, or add it to the task's labels") -> None:
        super().__init__(f"{finding}. {remedy}.")
        self.finding = finding


class Task(Output):
    """What a model is for: its targets, loss, metrics and answers.

    In the methods, `outputs` are what the model's module returns, and `scores` are what `finish` makes of the outputs.

    A subclass sets `name`, and defines `targets`, `loss` and `metrics`; all the rest has a default. Defining the class
    is what makes its name known to `fit` and `load`. As a `fnets.runtime.Output`, it also turns scores into answers.

    Attributes:
        name: the task's name in `fit(task=...)`, in `Model.task` and in artifacts.
        input: the `Input` that encodes strings for this task, as a class or as an instance.
        methods: the names of the methods of `Model` that give this task's answers.
        default_model: the name of the model that `fit` trains if none is given.
        label_form: the form of the labels that `parse_label` gives, as in `Dataset.label_form`. With None, the labels
            tell.
        per_token: whether the task answers for each token. `fit` puts this into a module's field `per_token`.
        compares: whether an example's inputs are of one kind, and each goes through the module alone, as in "match".
            `loss` and `report` then get `[examples, inputs, ...]`, and the model takes single values.
        takes_logits: whether a module must return logits. A module that ends in a softmax is then refused.
        searches: whether an answer is found by a chain of choices, so that coarse rounding can change all of it.
            Where rounding is coarse, an artifact's check of a Ragged of ids then needs only most examples to agree.
        allows_nan: whether its module may return NaN in prediction. Otherwise that is an error, unless `finish`
            replaces the NaN by numbers.
        labels: the names of its labels, if it has any.
    """

    input: type[Input] | Input = Text
    default_model: ClassVar[str] = "ngram"
    takes_logits: ClassVar[bool] = False
    searches: ClassVar[bool] = False
    allows_nan: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    @staticmethod
    def parse_label(cell: Any, separator: str | None) -> Any:
        """For `fnets.read`: the label in a cell, or None. `separator` is the option `label_separator`."""
        return parse_label_names(cell, separator)

    @classmethod
    def learn(cls, data: Dataset) -> Self:
        """Make the task from the training examples, learning its labels or other options from them.

        A subclass's method may also take the arguments `tokenizer` and `min_count`.
        """
        return cls()

    @classmethod
    def model_for(cls, inputs: Sequence[Input | type[Input]]) -> str:
        """The name of the model that `fit` trains on these inputs if none is given."""
        if len(inputs) > 1:
            return "tabular"
        return inputs[0].default_model or cls.default_model

    @property
    def has_built_in_scores(self) -> bool:
        finish = type(self).finish
        return finish is not Task.finish and finish.__module__.startswith("fnets.")

    @property
    def classes(self) -> int | None:
        """The number of outputs for each example or word, which `fit` puts into a module's field `classes`."""
        return len(self.labels) or 1

    def conform(self, data: Dataset, *, training: bool = False) -> Dataset:
        """Check the examples, and return them as this task takes them. `training` is set for the training examples."""
        return data

    def grown(self, data: Dataset) -> Self:
        """For `start_from`: the task with the new labels of these examples added after its own labels."""
        return self

    def targets(self, data: Dataset) -> np.ndarray | Ragged:
        """What the loss compares the outputs with: an entry for each example."""
        raise NotImplementedError

    def strata(self, targets: Any) -> np.ndarray:
        """`[examples]`: each example's stratum, for a validation split that takes the same share of each stratum."""
        return np.zeros(len(targets), int)

    def weighted(self, class_weights: str | Mapping[str, float], data: Dataset) -> Self:
        """The task with a loss that weighs its labels."""
        raise ValueError(f"class_weights cannot apply to the task {self.name!r}. Leave it out.")

    def check_examples(self, inputs: Any, targets: Any, origin: Callable[[int], str]) -> None:
        """Before training, refuse encoded examples that cannot be learned. `origin(i)` says where example i is from."""

    def trained_on(self, inputs: Any) -> Self:
        """Before training: the task with any facts that it keeps about the encoded inputs, such as their length."""
        return self

    def for_training(self, inputs: Any, targets: Any) -> tuple[Any, Any]:
        """The "inputs" and the "targets" of batches, from the encoded inputs and from what `targets` gave."""
        return inputs, targets

    def check_batch_size(self, examples: int, targets: Any) -> None:
        """Before training, refuse a batch size of `examples` if the loss can learn nothing from so small a batch."""

    def training_arguments(self, targets: Any) -> tuple[Any, ...]:
        """Under a trace: what a module gets after its input while it is trained, such as the earlier target tokens."""
        return ()

    def check_outputs(self, outputs: Any, examples: int) -> None:
        """Refuse a module's outputs if they do not suit the task."""

    def loss(self, outputs: Any, targets: Any) -> jax.Array | Ragged:
        """Under a trace: the loss of each example, or a Ragged with the loss of each token."""
        raise NotImplementedError

    def training_metrics(self, outputs: Any, targets: Any) -> dict[str, Any]:
        """Under a trace: values for each example or token, whose means the history of training keeps."""
        return {}

    def finish(self, outputs: Any, temperature: jax.Array) -> Any:
        """Under a trace: the scores, which the artifact gives. `temperature` is what `calibrate` gave, or 1."""
        return outputs

    def metrics(self, scores: Any, targets: Any) -> dict[str, float]:
        """On the host: a dict of metrics by name. The best epoch has the least "loss", or else the most "accuracy"."""
        raise NotImplementedError

    def to_score(self, data: Dataset) -> tuple[tuple[Any, ...], np.ndarray] | None:
        """For validation: the arguments of `Model.run`, if the examples' encoded inputs will not do."""
        return None

    def report(self, scores: Any, data: Dataset) -> Report:
        """The `Report` that `evaluate` returns for these scores and examples."""
        found = {name: float(value) for name, value in self.metrics(scores, self.targets(data)).items()}
        accuracy = found.pop("accuracy", None)
        loss = found.pop("loss", None)
        metrics = plain_json(found)
        fields = {name: metrics[name] for name in ("precision", "recall", "f1", "coverage") if name in metrics}
        taken = [x.name for x in dataclasses.fields(Report) if x.name in metrics and x.name not in fields]
        if taken:
            raise ValueError(
                f"The task {self.name!r} has a metric called {taken[0]!r}, which means something else in a Report. "
                "Rename it."
            )
        return Report(len(data), accuracy=accuracy, loss=loss, other_metrics=metrics, **fields)

    def merit(self, report: Report) -> list[float]:
        """The numbers that choose the best epoch. Lists are compared in order, and the greatest wins."""
        if report.loss is not None:
            return [-report.loss]
        if report.accuracy is None:
            raise ValueError(
                f"The task {self.name!r} has no metric called 'loss' or 'accuracy', so validation cannot choose an "
                "epoch. Return one from its method metrics, or define merit."
            )
        return [report.accuracy]

    def calibrate(self, scores: Any, data: Dataset) -> float:
        """The temperature for these held-out scores."""
        return 1.0

    def with_unknown_labels(self, data: Dataset) -> Self:
        """The task whose `report` counts these examples' unknown labels as wrong instead of refusing them."""
        return self

    def advice(self, scores: Any, data: Dataset, report: Report) -> str | None:
        """A warning for `fit` to give about these held-out scores and their report, or None."""
        return None

    def __repr__(self) -> str:
        labels = count_of(len(self.labels), "label") if self.labels else ""
        return f"{type(self).__name__}({labels})"


def describe_logits(outputs: Any) -> str:
    """What a module returned, for a task that expects a Ragged of logits."""
    if is_ragged(outputs):
        return f"{outputs.levels} level(s) of {list(outputs.row_shape)}"
    return describe(outputs)


def make_task(kind: type[Task], labels: Sequence[str], options: Mapping[str, Any]) -> Task:
    """A task from what an artifact keeps of it."""
    expect_ordered(labels, "labels")
    return from_known_keys(kind, {"labels": list(labels), **options})


def conform_for_training(task: Task, data: Dataset, remedy: str) -> Dataset:
    """`Task.conform`, with this remedy for a label or a token that the task lacks."""
    try:
        return task.conform(data, training=True)
    except UnknownTarget as error:
        raise UnknownTarget(error.finding, remedy) from None


class LabelTask(Task, LabelOutput):
    """A task whose targets are among a list of labels."""

    takes_logits = True
    forms: ClassVar[tuple[LabelForm, ...]]  # The forms of labels that it takes.
    _weights: np.ndarray | None = None

    @classmethod
    def _check_form(cls, data: Dataset) -> None:
        if data.label_form not in cls.forms:
            raise ValueError(
                f"The model's task is {cls.name!r}, but these examples' labels are for {data.task!r}. Read them as the "
                "training data was read."
            )

    @classmethod
    def _labels_of(cls, data: Dataset) -> list[str]:
        cls._check_form(data)
        labels = sorted(label_counts(data), key=_natural)
        if len(labels) < 2:
            found = f"one label, {show(labels[0])}" if labels else "examples with no label"
            raise ValueError(
                f"The training data has only {found}. A model needs examples of at least two; check that the label "
                "column is the right one."
            )
        return labels

    @classmethod
    def learn(cls, data: Dataset) -> Self:
        return cls(cls._labels_of(data))

    def grown(self, data: Dataset) -> Self:
        self._check_form(data)
        spelling = known_spellings(set(label_counts(data)), self.labels)
        task = copy.copy(self)
        names = {spelling.get(name, name) for name in label_counts(data)}
        new = sorted(names.difference(self.labels), key=_natural)
        absent = self._forgotten(names)
        if absent and (new or len(names) < 2):
            if new:
                brought = f"add {show_all(new, 5)} to the model's labels"
            else:
                brought = "have only one of the model's labels"
            raise ValueError(
                f"The examples {brought}, and have none of {show_all(absent, 5)}, so the model would unlearn those. "
                "Mix in some examples of each."
            )
        LabelOutput.__init__(task, [*self.labels, *new])
        task._weights = None
        return task

    def _forgotten(self, names: set[str]) -> list[str]:
        """The labels that the model would unlearn, if it were trained on examples of `names` alone."""
        return [label for label in self.labels if label not in names]

    def conform(self, data: Dataset, *, training: bool = False) -> Dataset:
        """With the model's spelling for each label that differs from it only in case or spacing."""
        self._check_form(data)
        names = set(label_counts(data))
        spelling = known_spellings(names, self.labels)
        if spelling:
            shown = describe_respelling(spelling)
            _, origin = first_with_label(data, spelling)
            warn_the_caller(
                f"Some labels differ from the model's only in case or spacing. Read {shown}; the first is {origin}."
            )
            data = respelled(data, spelling)
        unknown = names.difference(self.labels, spelling)
        if unknown:
            self._on_unknown_labels(data, unknown, training)
        return data

    def _on_unknown_labels(self, data: Dataset, unknown: set[str], training: bool) -> None:
        label, origin = first_with_label(data, unknown)
        finding = f"The label {show(label)} at {origin} is not among the model's: {show_all(self.labels, 10)}"
        if training:
            raise UnknownTarget(finding)
        raise UnknownTarget(finding, _UNKNOWN_LABEL)

    def weighted(self, class_weights: str | Mapping[str, float], data: Dataset) -> Self:
        found = label_counts(data)
        task = copy.copy(self)
        counts = np.array([max(found[label], 1) for label in self.labels])
        if isinstance(class_weights, Mapping):
            given = {str(label): weight for label, weight in class_weights.items()}
            for label, weight in given.items():
                if label not in self.labels or not 0 < weight < math.inf:
                    raise ValueError(
                        f"class_weights gives {show(label)} the weight {weight}. Give weights above 0 to labels of the "
                        f"data: {show_all(self.labels, 10)}."
                    )
            asked = np.array([given.get(label, 1.0) for label in self.labels])
        elif isinstance(class_weights, str) and class_weights == "balanced":
            asked = None
        else:
            raise ValueError(
                f"class_weights must be 'balanced' or a dict from label to weight, but got {show(class_weights)}."
            )
        task._weights = self._scale_weights(asked, counts, len(data)).astype(np.float32)
        return task

    def _scale_weights(self, asked: np.ndarray | None, counts: np.ndarray, examples: int) -> np.ndarray:
        """The weights that were asked for, or else balanced weights, scaled to average 1 over the examples."""
        weights = 1 / counts if asked is None else asked
        return weights * counts.sum() / (weights @ counts)

    def merit(self, report: Report) -> list[float]:
        loss = report.loss or 0.0
        if self._weights is not None:
            return [report.macro_f1, -loss]
        return [report.f1 or 0.0, -loss]


def _natural(label: str) -> tuple[bool, int, str]:
    """Sorts "2" before "10"."""
    is_number = label.isascii() and label.removeprefix("-").isdigit() and len(label) < 19
    if is_number:
        return False, int(label), label
    return True, 0, label
