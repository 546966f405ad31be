"""The starting point that the options of `fit` ask for."""

from typing import Any

from fnets.fitting._starts.base import Start
from fnets.fitting._starts.scratch import FromScratch
from fnets.fitting._starts.trained import FromModel, WithNewHead
from fnets.inference import Model
from fnets.runtime import PathLike, describe, find_kind
from fnets.tasks import TASKS, Task


def _continues_task(start_from: Model, task: Any) -> bool:
    """Whether the model keeps its own task, given the option `task`."""
    if task is None:
        return True
    return not isinstance(task, Task) and find_kind(task, Task, TASKS, "task").name == start_from.task


def choose_start(
    start_from: Any,
    task: Any = None,
    inputs: Any = None,
    tokenizer: Any = None,
    vectors: PathLike | None = None,
    vocab_size: int | None = None,
) -> Start:
    if start_from is None:
        return FromScratch(task, inputs, tokenizer, vectors)
    if not isinstance(start_from, Model):
        raise TypeError(f"start_from must be what fit or load returns, but got {describe(start_from)}.")
    if any(option is not None for option in (inputs, tokenizer, vectors)):
        raise ValueError("start_from brings its own tokenizer, word vectors and inputs. Leave those options out.")
    if _continues_task(start_from, task):
        return FromModel(start_from, vocab_size)
    if isinstance(task, Task) and task.name == start_from.task:
        raise ValueError(f"start_from brings its own task {task.name!r}, with its labels. Leave task out.")
    return WithNewHead(start_from, task, vocab_size)
