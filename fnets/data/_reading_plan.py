"""The options of `read`, checked and filled in with what a trained model implies."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fnets._examples import parse_label_names, parse_targets, target_cells
from fnets._tables import (
    ALL_COLUMNS,
    Choice,
    ColumnName,
    FileOptions,
    Notices,
    Query,
    Table,
    Wanted,
    choose_columns,
    labelled_texts,
    rows_of,
)
from fnets.runtime import (
    INPUTS,
    Category,
    Columns,
    Input,
    LabelForm,
    Notation,
    Output,
    Vectors,
    find_kind,
    show,
    show_all,
)

if TYPE_CHECKING:
    from fnets.tasks import Task


@dataclasses.dataclass(slots=True)
class RawExample:
    """An input and its label, still as the source has them. Each stage brings them nearer to plain values."""

    position: int
    input: Any
    label: Any = None
    weight: Any = None
    group: Any = None  # The sentence of a word, or the series of a frame.
    steps: Sequence[Any] = ()  # What says where in its series a frame is.
    shares: list[float] | None = None  # For a soft label, the probability of each name in `label`.
    judged: Collection[str] | None = None  # The labels of which it says yes or no, if it may leave others open.


@dataclasses.dataclass(frozen=True)
class Reading:
    """One reading of a source.

    Attributes:
        query: what the table's format is told.
        kinds: the class of each input, if they are kept apart. None leaves an input's kind to its cells.
        input_names: what to call the inputs, if not what their columns are called.
        task: the task that was asked for, which parses the labels.
        expected_form: the form of that task's labels, or else of the model's. It says how to take a cell.
        trained: the columns of a model, with its task and its labels.
        notation: the options `decimal` and `day_first`.
        table, choice: once the source is open, its table and the roles of its columns.
    """

    query: Query
    kinds: tuple[type[Input] | None, ...]
    input_names: tuple[str, ...]
    task: "type[Task] | None"
    expected_form: LabelForm | None
    trained: Columns
    label_separator: str | None
    label_names: tuple[str, ...]
    merge_labels: bool
    notation: Notation
    offsets: str | None
    overlaps: str | None
    table: Table = dataclasses.field(default_factory=lambda: labelled_texts("the stream", (), rows_of(None)))
    choice: Choice = dataclasses.field(default_factory=lambda: Choice([0], [1]))

    @property
    def wanted(self) -> Wanted:
        return self.query.wanted

    @property
    def notices(self) -> Notices:
        return self.query.notices

    @property
    def form(self) -> LabelForm | None:
        """The form of the labels, if the task fixes it."""
        if self.task is None:
            return None
        if self.task.compares:
            return "numbers"
        return self.task.label_form

    @property
    def has_named_labels(self) -> bool:
        """Whether the labels are names. Numbers, tokens and the labels of a user's task stay as they are."""
        return self.task is None or self.form in ("one", "several", "per word")

    @property
    def has_numbers(self) -> bool:
        """Whether the labels are plain numbers, and not what a task of the user's makes of its cells."""
        return self.wanted.pairs or (self.task is not None and self.task.parse_label is parse_targets)

    @property
    def has_no_targets(self) -> bool:
        """Whether the examples are conversations or plain texts, from which a language model learns."""
        return self.wanted.writes and not self.choice.labels

    @property
    def is_task_guessed(self) -> bool:
        return self.task is None and self.trained.model_task is None

    @property
    def has_series(self) -> bool:
        """Whether the rows or the columns are frames."""
        return self.choice.series is not None or self.choice.is_wide

    @property
    def is_of_doccano(self) -> bool:
        return "Comments" in self.table.columns

    @property
    def class_names(self) -> tuple[str, ...]:
        """The names that the table keeps for labels that are numbers."""
        if len(self.choice.labels) != 1:
            return ()
        return self.table.class_names(self.choice.labels[0])

    def names_of(self, columns: Sequence[int]) -> tuple[str, ...]:
        """The names of these columns, or none if the user gave them none."""
        names = [self.table.columns[column] for column in columns]
        if self.table.choice is not None or not all(name and type(name) is not int for name in names):
            return ()
        return tuple(map(str, names))

    def place(self, position: int) -> str:
        return self.table.place(position)

    def parse_label(self, cell: Any) -> Any:
        """Numbers stay as they are written, since only their whole column tells how to read them."""
        if self.has_numbers:
            return target_cells(cell, self.label_separator)
        if self.task is None:
            return parse_label_names(cell, self.label_separator)
        return self.task.parse_label(cell, self.label_separator)


def _class_of(given: Any, base: type, known: Mapping[str, Any], what: str) -> Any:
    """The class of a task or of a kind of input, from its name, its class or an instance."""
    if given is None:
        return None
    if not isinstance(getattr(given, "name", given), str):
        raise TypeError(f"A task or a kind of input is given by its name or its class, but got {show(given)}.")
    if isinstance(given, base):
        return type(given)
    return find_kind(given, base, known, what)


def _task_class(given: Any) -> Any:
    from fnets.tasks import TASKS, Task  # It imports JAX, which a bundle lacks.

    return _class_of(given, Task, TASKS, "task")


def _task_classes(asked: Any, model_task: str | type[Output] | None) -> tuple[Any, Any]:
    """The classes of the task that was asked for, and of the model's. To predict, the model's output is enough."""
    if not isinstance(model_task, type):
        return _task_class(asked), _task_class(model_task)
    if asked is None:
        return None, model_task
    if asked == model_task.name:
        return model_task, model_task
    return _task_class(asked), model_task


def _as_columns(given: Any) -> tuple[Any, ...]:
    if given is None:
        return ()
    columns = tuple(given) if isinstance(given, list | tuple) else (given,)
    has_repeats = len(set(map(repr, columns))) < len(columns)
    if not columns or has_repeats:
        raise ValueError(f"Name at least one column, and none twice, but not {show(given, 80)}.")
    return columns


def _as_label_names(given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    names = () if isinstance(given, str | Mapping | set) else tuple(map(str, given))
    has_repeats = len(set(names)) < len(names)
    if not names or has_repeats or not all(map(str.strip, names)):
        raise ValueError(f"label_names must list a different name for each number from 0, but got {show(given)}.")
    return names


def _check_among(option: str, value: Any, allowed: Sequence[Any]) -> None:
    if value is not None and value not in allowed:
        raise ValueError(f"{option} must be {' or '.join(map(repr, allowed))}, but got {show(value)}.")


def with_table(reading: Reading, table: Table) -> Reading:
    """The reading once its source is open: with the columns chosen, and with what the source declares of them."""
    choice = choose_columns(table, reading.wanted)
    reading = dataclasses.replace(reading, table=table, choice=choice)
    declared = list(map(table.declared, choice.inputs))
    if reading.is_task_guessed and list(map(table.declared, choice.labels)) == ["target"]:
        regress = _task_class("regress")
        reading = dataclasses.replace(reading, task=regress, expected_form=regress.label_form)
    if reading.has_series or declared == ["frames"]:
        kinds = [kind for kind in reading.kinds if kind is not None and kind.form == "vectors"]
        return dataclasses.replace(reading, kinds=(next(iter(kinds), Vectors),), input_names=())
    if reading.wanted.all_others:
        others = [str(table.columns[column]) for column in choice.inputs[len(reading.kinds) :]]
        names = (*map(str, reading.wanted.inputs), *others)
        unknown_kinds = (None,) * len(others)
        reading = dataclasses.replace(reading, kinds=reading.kinds + unknown_kinds, input_names=names)
    if table.choice is None and len(reading.kinds) == len(declared) and not reading.wanted.pairs:
        kinds_now = []
        for kind, column, own in zip(reading.kinds, choice.inputs, declared, strict=True):
            is_category = kind is None and (own == "category" or bool(table.class_names(column)))
            kinds_now.append(Category if is_category else kind)
        reading = dataclasses.replace(reading, kinds=tuple(kinds_now))
    return reading


def plan_reading(
    trained: Columns,
    *,
    labelled: bool = True,
    text: Any = None,
    inputs: Any = None,
    label: Any = None,
    sentence: ColumnName | None = None,
    weight: ColumnName | None = None,
    series: ColumnName | bool | None = None,
    task: Any = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    offsets: str | None = None,
    overlaps: str | None = None,
    label_separator: str | None = None,
    label_names: Sequence[str] | None = None,
    merge_labels: bool = True,
    **file_options: Any,
) -> Reading:
    """What is not asked for is read as it was for training. Several inputs or targets must then have the same names."""
    if inputs is not None and text is not None:
        raise ValueError("text joins columns, and inputs keeps them apart. Give only one of them.")
    if label_separator is not None and not (isinstance(label_separator, str) and label_separator):
        raise ValueError(f"The label separator must be a string such as '|', not {show(label_separator)}.")
    _check_among("decimal", decimal, (".", ","))
    _check_among("day_first", day_first, (True, False))
    _check_among("offsets", offsets, ("characters", "utf-16"))
    _check_among("overlaps", overlaps, ("longest",))
    if task is None:
        task = trained.task
    task, model_task = _task_classes(task, trained.model_task)
    expected_form = None if task is None else task.label_form
    if expected_form is None and model_task is not None:
        expected_form = model_task.label_form
    compares = task is not None and task.compares
    if label is False and labelled and not compares and expected_form != "tokens":
        raise ValueError(
            "label=False is for pairs that all match, with task='match', and for plain texts, with task='generate'. "
            "Leave it out."
        )
    columns = _as_columns(text)
    kinds = tuple(trained.kinds)
    asked = inputs if isinstance(inputs, Mapping) else dict.fromkeys(_as_columns(inputs))
    if inputs is not None:
        columns = tuple(column for column in _as_columns(list(asked)) if column != ALL_COLUMNS)
        kinds = tuple(asked[column] for column in columns)
    if asked.get(ALL_COLUMNS) is not None:
        raise ValueError(f"The input {ALL_COLUMNS!r} stands for every other column, and takes no kind. Leave that out.")
    if series is False:
        series = None
    if series is not None and (compares or sentence is not None):
        raise ValueError("series cannot be combined with sentence, or with a task that compares pairs. Leave it out.")
    labels = () if label is False else _as_columns(label)
    if sentence is not None and (compares or len(columns) > 1 or len(labels) > 1):
        raise ValueError("With a word on each row, name one column of words and one of tags, beside the sentence's.")
    if compares and len(labels) > 1:
        raise ValueError("A pair has one score. Name one label column.")
    if compares and not labelled:  # The model was trained on pairs, but takes single texts.
        trained = trained._replace(text=(), label=None)
    input_names: tuple[str, ...] = ()
    if inputs is None and len(kinds) > 1 and not (compares and labelled):
        if text is not None and len(columns) != len(kinds):
            raise ValueError(
                f"The model takes the inputs {show_all(trained.text)} by name. Leave the text column out, or name one "
                "for each input, in that order."
            )
        columns = columns or trained.text
        input_names = trained.text
    if isinstance(trained.label, tuple) and labelled:
        labels = labels or trained.label
    by_options = []
    if text is not None:
        by_options.append("text")
    if labels and label is not None:
        by_options.append("label")
    trained_labels = (trained.label,) if isinstance(trained.label, str) else ()
    wanted = Wanted(
        inputs=columns,
        labels=labels,
        sentence=sentence,
        weight=weight,
        series=series,
        all_others=ALL_COLUMNS in asked,
        by_options=tuple(by_options),
        trained_series=trained.series,
        trained_inputs=trained.text,
        trained_labels=trained_labels,
        labelled=labelled,
        pairs=compares and labelled,
        without_label=label is False,
        words=expected_form == "per word",
        writes=expected_form == "tokens",
    )
    reading = Reading(
        query=Query(FileOptions(**file_options), wanted, Notices()),
        kinds=tuple(_class_of(kind, Input, INPUTS, "input") for kind in kinds),
        input_names=input_names,
        task=task,
        expected_form=expected_form,
        trained=trained,
        label_separator=label_separator,
        label_names=_as_label_names(label_names),
        merge_labels=merge_labels,
        notation=Notation(decimal=decimal, day_first=day_first),
        offsets=offsets,
        overlaps=overlaps,
    )
    if reading.label_names and not reading.has_named_labels:
        raise ValueError(
            f"label_names cannot apply to the task {task.name!r}, whose labels are no classes. Leave it out."
        )
    return reading
