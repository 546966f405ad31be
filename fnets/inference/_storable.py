"""Whether a model's task and inputs would come back from an artifact, which keeps only their names and options."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fnets._core import first_difference, plain_json, real_arrays
from fnets.runtime import INPUTS, Input, describe, first_line
from fnets.tasks import TASKS, LanguageTask, Task, make_task

Part = TypeVar("Part", Input, Task)


def stored_options(part: Input | Task) -> dict[str, Any]:
    """The options of a task or an input, as `load` will find them. NumPy's numbers become Python's."""

    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(
                f"The options of {type(part).__name__} hold {describe(value)}, which JSON cannot. Give numbers, "
                "strings, lists and dicts."
            )
        return value.tolist()

    return json.loads(json.dumps(part.options, default=plain))


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_users(part: Input | Task) -> bool:
    return not type(part).__module__.startswith("fnets.")


def users_classes(task: Task, inputs: Mapping[str, Input]) -> list[type]:
    """The classes of the task and of the inputs that are not built in."""
    parts: list[Task | Input] = [task, *inputs.values()]
    return [type(part) for part in parts if _is_users(part)]


def _check_name(kind: type, known: Mapping[str, type]) -> None:
    """Classes count by their paths, since a notebook may define one again."""
    remedy = "Give the class an attribute `name` of its own, by which load will find it"
    name = getattr(kind, "name", None)
    if not isinstance(name, str):
        raise TypeError(f"Cannot store {kind.__name__}, which has no name. {remedy}.")
    bases = [base for base in kind.__mro__ if issubclass(base, Task | Input) and vars(base).get("name") == name]
    for holder in [*bases, known.get(name, kind)]:
        if _path(holder) != _path(kind):
            raise TypeError(f"Cannot store {kind.__name__}: its name {name!r} stands for {_path(holder)}. {remedy}.")


def _check_rebuilt(part: Part, rebuild: Callable[[dict[str, Any]], Part], differs: Callable[[Part], bool]) -> None:
    options = stored_options(part)
    trouble = None
    try:
        if differs(rebuild(options)):
            trouble = "gives other results"
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        trouble = f"fails ({first_line(error)})"
    if trouble:
        raise ValueError(
            f"Cannot store {type(part).__name__}: made again from what an artifact keeps, it {trouble}. Return all of "
            "its constructor's arguments from the property `options`."
        )


def _check_input(one: Input) -> None:
    def encoded(by: Input) -> Any:
        batches = list(by.probes())
        if hasattr(one, "samples"):
            batches.append(by.encode(one.samples))
        return real_arrays(batches)

    def differs(again: Input) -> bool:
        return again.size != one.size or bool(first_difference(expected, encoded(again), 0))

    expected = encoded(one)
    _check_rebuilt(one, lambda options: type(one).from_stored(options, one.files), differs)


def check_kinds(task: Task, inputs: Mapping[str, Input]) -> None:
    """Refuse what `load` would take for something else. Built-in kinds are trusted, as a tokenizer is slow to build."""
    if type(task) is not LanguageTask:  # It shares the name of `Generate`. `load` knows it by its programs.
        _check_name(type(task), TASKS)
    for one in inputs.values():
        _check_name(type(one), INPUTS)
        if _is_users(one):
            _check_input(one)


def check_decoding(task: Task, scores: Any) -> None:
    """Refuse a user's task that would give other answers for these scores after loading."""

    def answers(by: Task) -> Any:
        if type(by).decode is Task.decode:
            return None
        return plain_json(by.decode(scores))

    if _is_users(task):
        expected = answers(task)
        _check_rebuilt(
            task, lambda options: make_task(type(task), task.labels, options), lambda again: answers(again) != expected
        )
