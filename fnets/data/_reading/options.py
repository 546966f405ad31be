"""Checking the options of `read`, and filling in those that a trained model implies."""

from collections.abc import Mapping
from typing import Any

from fnets._core import show, show_all
from fnets.data._dataset import Columns
from fnets.data._reading.pairs import PAIR_TASKS
from fnets.data._reading.source import NO_QUOTING, Request

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def _name_of(kind: Any) -> str | None:
    if kind is not None and not isinstance(name := getattr(kind, "name", kind), str):
        raise TypeError(f"A task or a kind of input is given by its name or its class, but got {show(kind)}.")
    return None if kind is None else name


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
    options = _checked(**options)
    columns, kinds, task = _columns(text), trained.kinds, _name_of(task) or trained.task
    if inputs is not None:
        asked = inputs if isinstance(inputs, Mapping) else dict.fromkeys(_columns(inputs))
        columns, kinds = _columns(list(asked)), tuple(map(_name_of, asked.values()))
    if options.get("sentence") is not None and (task in PAIR_TASKS or len(columns) > 1 or len(_columns(label)) > 1):
        raise ValueError("With a word on each row, name one column of words and one of tags, beside the sentence's.")
    if task in PAIR_TASKS and options.get("labelled", True):
        label, *more = _columns(label) or [None]
        if more:
            raise ValueError("A pair has one score. Name one label column.")
        return Request(columns, kinds, task, pairs=True, label=label, trained=trained, **options)
    if task in PAIR_TASKS:  # The model was trained on pairs, but takes single texts.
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
    return Request(
        columns, kinds, task, names=names, label=labels[0], more_labels=labels[1:], trained=trained, **options
    )
