"""Checking the options of `read`, and filling in those that a trained model implies."""

from collections.abc import Mapping
from typing import Any, TypeVar

from fnets._core import find_kind, show, show_all
from fnets.data._dataset import USUAL_TASK, Columns, LabelForm
from fnets.data._reading.cells import KINDS
from fnets.data._reading.source import NO_QUOTING, Kind, Request

T = TypeVar("T")

# The classes of `fnets.tasks` and `fnets.inputs`, and the user's own, enter themselves here under their names.
TASKS: dict[str, type[Any]] = {}
INPUTS: dict[str, type[Any]] = {}

_LABEL_FORMS: dict[str, LabelForm] = {task: form for form, task in USUAL_TASK.items()}
_LABEL_FORMS |= {"transcribe": "tokens", "embed": "none"}
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def _resolved(
    given: Any, built_in: Mapping[str, T], defined: Mapping[str, type[Any]], what: str
) -> tuple[str | None, T | None]:
    """The name of a task or a kind of input, and the entry of the nearest built-in one among its base classes."""
    if given is None:
        return None, None
    if not isinstance(name := getattr(given, "name", given), str):
        raise TypeError(f"A task or a kind of input is given by its name or its class, but got {show(given)}.")
    if isinstance(given, str):
        given = find_kind(name, object, {**dict.fromkeys(built_in, object), **defined}, what)
    bases = (given if isinstance(given, type) else type(given)).__mro__
    names = (name, *(getattr(base, "name", "") for base in bases))
    return name, next((built_in[own] for own in names if own in built_in), None)


def _kind(given: Any) -> Kind:
    name, kind = _resolved(given, KINDS, INPUTS, "input")
    return (kind or Kind())._replace(name=name)


def _task(given: Any) -> tuple[str | None, LabelForm | None, bool]:
    """Its name, the form of its labels, and whether its examples are pairs, whose only labels are scores."""
    name, form = _resolved(given, _LABEL_FORMS, TASKS, "task")
    pairs = form == "none" or getattr(TASKS.get(name or ""), "compares", False)
    return name, "numbers" if pairs else form, pairs


def _columns(given: Any) -> tuple[Any, ...]:
    columns = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    if given is not None and not 0 < len(columns) == len(set(map(repr, columns))):
        raise ValueError(f"Name at least one column, and none twice, but not {show(given, 80)}.")
    return columns


def _is_mark(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value not in "\r\n"


def _checked(
    *,
    separator: Any = None,
    quoting: Any = None,
    header: Any = None,
    label_separator: Any = None,
    label_names: Any = None,
    **others: Any,
) -> dict[str, Any]:
    separator = _SEPARATOR_NAMES.get(separator, separator) if isinstance(separator, str) else separator
    if separator is not None and not (_is_mark(separator) and separator != (quoting or '"')):
        raise ValueError(f"The separator must be one character, such as ';' or 'tab', but got {show(separator)}.")
    if quoting not in (None, NO_QUOTING) and not (_is_mark(quoting) and not quoting.isspace() and quoting not in ",;|"):
        raise ValueError(f"quoting must be a quotation mark, or {NO_QUOTING!r}, but got {show(quoting)}.")
    if not (header is None or isinstance(header, bool) or (isinstance(header, int) and header >= 1)):
        raise ValueError(f"header must be True, False or the number of its line, from 1, but got {show(header)}.")
    if label_separator is not None and not (isinstance(label_separator, str) and label_separator):
        raise ValueError(f"The label separator must be a string such as '|', not {show(label_separator)}.")
    names = () if label_names is None or isinstance(label_names, str | Mapping | set) else tuple(map(str, label_names))
    if label_names is not None and not (0 < len(set(names)) == len(names) and all(map(str.strip, names))):
        raise ValueError(f"label_names must list a different name for each number from 0, but got {show(label_names)}.")
    table = {"separator": separator, "quoting": quoting, "header": header}
    return others | table | {"label_separator": label_separator, "label_names": names}


def make_request(
    trained: Columns, *, text: Any = None, inputs: Any = None, label: Any = None, task: Any = None, **options: Any
) -> Request:
    """What is not asked for is read as it was for training. Several inputs or targets must then have the same names."""
    if inputs is not None and text is not None:
        raise ValueError("text joins columns, and inputs keeps them apart. Give only one of them.")
    task, form, pairs = _task(trained.task if task is None else task)
    options = _checked(**options) | {"task": task, "form": form, "expected_form": form or _task(trained.model_task)[1]}
    if options["label_names"] and not Request(**options).has_named_labels:
        raise ValueError(f"label_names cannot apply to the task {task!r}, whose labels are no classes. Leave it out.")
    columns, kinds = _columns(text), tuple(map(_kind, trained.kinds))
    if inputs is not None:
        asked = inputs if isinstance(inputs, Mapping) else dict.fromkeys(_columns(inputs))
        columns, kinds = _columns(list(asked)), tuple(map(_kind, asked.values()))
    if options.get("sentence") is not None and (pairs or len(columns) > 1 or len(_columns(label)) > 1):
        raise ValueError("With a word on each row, name one column of words and one of tags, beside the sentence's.")
    if pairs and options.get("labelled", True):
        label, *more = _columns(label) or [None]
        if more:
            raise ValueError("A pair has one score. Name one label column.")
        return Request(columns, kinds, pairs=True, label=label, trained=trained, **options)
    if pairs:  # The model was trained on pairs, but takes single texts.
        trained = trained._replace(text=(), label=None)
    names: tuple[str, ...] = ()
    if inputs is None and len(kinds) > 1:
        if text is not None and len(columns) != len(kinds):
            raise ValueError(
                f"The model takes the inputs {show_all(trained.text)} by name. Leave the text column out, or name one "
                "for each input, in that order."
            )
        columns, names = columns or trained.text, trained.text
    if isinstance(trained.label, tuple):
        label = trained.label if label is None and options.get("labelled", True) else label
        trained = trained._replace(label=None)
    labels = _columns(label) or (None,)
    return Request(columns, kinds, names=names, label=labels[0], more_labels=labels[1:], trained=trained, **options)
