"""The examples of `POST /predict`, read as `fnets predict` reads the rows of JSON Lines."""

from typing import Any

from fnets._serving.limits import Refusal
from fnets.runtime import (
    Characters,
    HostModel,
    Input,
    LanguageInput,
    Text,
    Vectors,
    columns_in,
    plain,
    show_all,
    with_dicts_read,
)


def _cells(one: Input, column: list[Any]) -> list[Any]:
    """Where a text is expected, a number stands for its digits."""
    if not isinstance(one, Text | Characters | LanguageInput):
        return column
    return [plain(cell) if isinstance(cell, int | float) else cell for cell in column]


def _values_in_objects(model: HostModel, examples: list[Any]) -> list[Any]:
    """The values of a model's only input, from objects that have the columns that it was trained on."""
    if model.columns.series is not None:
        channels = f" in the order {show_all(model.columns.text)}" if model.columns.text else ""
        raise Refusal(400, f"An example is a list of frames, and a frame is a list of numbers{channels}.")
    return with_dicts_read(examples, list(model.columns.text or ["text"]))


def read_examples(model: HostModel, examples: list[Any]) -> list[Any]:
    """The examples as the model takes them."""
    if len(model.inputs) > 1:
        columns = map(_cells, model.inputs.values(), columns_in(examples, list(model.inputs)))
        return list(zip(*columns, strict=True))
    if any(isinstance(example, dict) for example in examples):
        examples = _values_in_objects(model, examples)
    (one,) = model.inputs.values()
    return _cells(one, examples)


def describe_inputs(model: HostModel) -> list[dict[str, Any]]:
    """For each input, its kind and the columns that it is read from."""
    described = []
    for name, one in model.inputs.items():
        columns = [name] if len(model.inputs) > 1 else list(model.columns.text)
        facts: dict[str, Any] = {"kind": one.name, "columns": columns}
        if isinstance(one, Vectors):
            facts["width"] = one.width
        described.append(facts)
    return described
