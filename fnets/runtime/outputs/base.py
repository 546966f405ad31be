"""The base class of all outputs, and that of the outputs whose answers are labels."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from fnets.runtime.messages import expect_ordered, show
from fnets.runtime.ragged import is_ragged

LabelForm = Literal["one", "several", "per word", "numbers", "tokens", "none"]

OUTPUTS: dict[str, type["Output"]] = {}
"""Each subclass of `Output` that has a name of its own, by that name."""

NOT_FINITE = (
    "The model gave NaN or infinity for {example}, so it has no answer. Check that input for values far outside those "
    "of training, and the model's parameters for NaN."
)


class NotFinite(ValueError):
    """The scores of the example with this number hold NaN or infinity. `name` says better which example it is."""

    def __init__(self, example: int, name: str | None = None) -> None:
        super().__init__(NOT_FINITE.format(example=name or f"example {example} (from 0)"))
        self.example = example
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.example, self.name)


def refuse_not_finite(scores: np.ndarray, first: int = 0) -> None:
    """`scores` is `[examples, ...]`, and the examples count from `first`."""
    is_finite = np.isfinite(scores)
    if not is_finite.all():
        raise NotFinite(first + int(is_finite.reshape(len(scores), -1).all(1).argmin()))


class Output:
    """How a model's scores become its answers, in NumPy on the host. Each `fnets.tasks.Task` is an Output.

    Attributes:
        name: what `fit`'s option, `Model.task` and artifacts call it.
        methods: the names of the methods of `Model` that give its answers.
        per_token: whether it answers for each token, which `fit` puts into a module's field of that name.
        compares: whether an example's inputs are of one kind, and each goes through the module alone, as in "match".
            A task's `loss` and `report` then get `[examples, inputs, ...]`, and the model takes single values.
        label_form: the form of its examples' labels, as in `Dataset.label_form`. With None, the labels tell.
        labels: the names of its labels, if it has any.
    """

    name: ClassVar[str]
    methods: ClassVar[tuple[str, ...]] = ("predict",)
    per_token: ClassVar[bool] = False
    compares: ClassVar[bool] = False
    label_form: ClassVar[LabelForm | None] = None
    labels: Sequence[str] = ()

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            OUTPUTS[cls.name] = cls

    @property
    def has_built_in_scores(self) -> bool:
        """Whether fnets makes the scores, so that only finite ones mean anything."""
        return type(self).__module__.startswith("fnets.")

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's arguments besides any `labels`, as JSON can hold them. An artifact stores them."""
        return {}

    def requests(self, encoded: Sequence[Any], first: int) -> np.ndarray | None:
        """For a model that generates, a request with the options for each example; otherwise None.

        The examples count from `first`.
        """
        return None

    def restored(self, scores: Any) -> Any:
        """The program's result, with anything added back that float32 could not hold, such as a large offset."""
        return scores

    def warn(self, scores: Any, first: int) -> None:
        """Warn of answers that were cut off. Messages count the examples from `first`."""

    def warn_of_inputs(self, encoded: Sequence[Any], first: int) -> None:
        """Warn of encoded inputs for which the answers will be poor."""

    def decode(self, scores: Any) -> list[Any]:
        """The answers of `Model.predict`."""
        if is_ragged(scores):
            return scores.to_list()
        return scores.tolist()

    def records(self, values: Sequence[Any], scores: Any) -> list[dict[str, Any]]:
        """For `Model.records` and `fnets predict`: the JSON object of each answer."""
        return [{"value": answer} for answer in self.decode(scores)]

    def fields(self, record: dict[str, Any]) -> list[str]:
        """For `fnets predict`: the fields of an answer's line."""
        return [str(record["value"])]

    def headings(self) -> list[str]:
        """For `fnets predict --csv`: the names of the columns that `cells` fills."""
        return ["value"]

    def cells(self, record: dict[str, Any]) -> list[str]:
        """For `fnets predict --csv`: the cells of an answer."""
        return self.fields(record)


class LabelOutput(Output):
    """An output whose answers are among a list of labels.

    Attributes:
        label_numbers: the place of each label among `labels`.
    """

    def __init__(self, labels: Sequence[str]) -> None:
        expect_ordered(labels, "labels")
        self.labels = list(map(str, labels))
        self.label_numbers = {label: number for number, label in enumerate(self.labels)}
        if not 0 < len(self.label_numbers) == len(self.labels):
            raise ValueError(f"The task {self.name!r} needs labels that all differ, but got {show(labels, 80)}.")
