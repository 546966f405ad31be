"""Choosing the kind of each input, learning it from the training examples, and encoding with it."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fnets._examples import Dataset, forms_of
from fnets._tables import ALL_COLUMNS
from fnets.fitting._settings import Settings
from fnets.fitting._sharing import encode_in_shares
from fnets.recipes import Recipe
from fnets.runtime import (
    INPUTS,
    PLAIN,
    Category,
    Ids,
    Input,
    Notation,
    Text,
    Tokenizer,
    call_by_name,
    declared,
    encode_all,
    find_kind,
    share_table,
    show,
    show_all,
)
from fnets.tasks import Task, as_seen


def as_tokenizer(given: Any) -> Tokenizer:
    """From any form of the option `tokenizer`."""
    if isinstance(given, Tokenizer):
        return given
    if hasattr(given, "backend_tokenizer"):  # Of Transformers.
        return Tokenizer.from_json(given.backend_tokenizer.to_str())
    if hasattr(given, "to_str"):  # Of `tokenizers`.
        return Tokenizer.from_json(given.to_str())
    return Tokenizer.from_file(given)


def takes_tokenizer(kind: Any) -> bool:
    """Whether a task or an input is learned with a tokenizer."""
    return "tokenizer" in inspect.signature(kind.learn).parameters


def _asked_by_name(asked: Any, names: list[str]) -> Mapping[str, Any]:
    """The option `inputs` as a dict by the names of the data's inputs. A list names no kinds."""
    if asked is None or asked == ALL_COLUMNS or isinstance(asked, list | tuple):
        return {}
    if len(names) == 1:
        if isinstance(asked, Mapping):
            only = next(iter(asked.values()), None)
        else:
            only = asked
        return {names[0]: only}
    if not isinstance(asked, Mapping):
        raise ValueError(f"The data has the inputs {show_all(names)}. Give a dict with a kind for each.")
    for name in asked:
        if name not in names and name != ALL_COLUMNS:
            raise ValueError(f"inputs names {show(name)}, but the data has {show_all(names)}.")
    return asked


def input_kinds(asked: Any, data: Dataset, task: type[Task] | Task) -> dict[str, Any]:
    """For each input that the net gets, an `Input` or its class."""
    data = as_seen(task, data[:1])
    as_read = data.kinds
    named = _asked_by_name(asked, list(as_read))
    kinds = {}
    for (name, read_as), form in zip(as_read.items(), forms_of(data), strict=True):
        usual = task.input if form == "words" or len(as_read) == 1 else Text
        kind = named.get(name) or read_as or usual
        kinds[name] = kind if isinstance(kind, Input) else find_kind(kind, Input, INPUTS, "input")
    return kinds


def columns_for(inputs: Collection[str], data: Dataset) -> list[Sequence[Any]]:
    """The values of each of these inputs."""
    columns = data.inputs
    if len(inputs) == len(columns) == 1:
        return [data.texts]
    if set(inputs) - set(columns) or len(inputs) == 1:
        raise ValueError(
            f"The model's inputs are {show_all(list(inputs))}, but the examples have {show_all(list(columns))}. "
            "Read them as the training data was read."
        )
    return [columns[name] for name in inputs]


def _learn_input(
    kind: type[Input],
    recipe: Recipe,
    data: Dataset,
    held_out: Sequence[Any],
    tokenizer: Any,
    vocab_size: int | None,
    min_count: int,
    options: Mapping[str, Any],
) -> Input:
    if takes_tokenizer(kind):
        limits = [size for size in (vocab_size, getattr(recipe.net, "vocab_size", None)) if size]
        vocab_size = min(limits, default=None)
        if tokenizer is None:
            tokenizer = recipe.tokenizer(data, vocab_size, min_count)
        else:
            tokenizer = as_tokenizer(tokenizer)
    return call_by_name(
        kind,
        "learn",
        values=data.texts,
        held_out=held_out,
        vocab_size=vocab_size,
        min_count=min_count,
        tokenizer=tokenizer,
        module=recipe.net,
        limits=recipe.reading_limits(),
        **declared(kind.learn, options),
    )


def learn_inputs(
    kinds: dict[str, Any],
    recipe: Recipe,
    columns: Mapping[str, Dataset],
    notations: Mapping[str, Notation],
    held_out: Dataset,
    tokenizer: Any,
    settings: Settings,
    options: Mapping[str, Any],
) -> dict[str, Input]:
    """Several inputs have their columns' names, and a single input has its kind's default name.

    A `tokenizer` and the setting `vocab_size` apply to every text. Each `learn` gets those `options` that it declares.
    """
    if len(kinds) > 1 and getattr(recipe.net, "vocab_size", None) is not None:
        recipe = recipe.with_net(recipe.net.clone(vocab_size=None))  # One number cannot limit them all.
    inputs: dict[str, Input] = {}
    for (name, kind), others in zip(kinds.items(), columns_for(kinds, held_out), strict=True):
        if isinstance(kind, Input):
            inputs[name] = kind
            continue
        vocab_size = settings.vocab_size
        if len(kinds) > 1 and kind is Ids:
            vocab_size = None
        own = {**options, "notation": notations.get(name, PLAIN)}
        inputs[name] = _learn_input(kind, recipe, columns[name], others, tokenizer, vocab_size, settings.min_count, own)
    categories = {name: one for name, one in inputs.items() if type(one) is Category}
    if options["joined"] and len(categories) > 1:
        inputs |= share_table(categories)
    if len(inputs) > 1:
        return inputs
    return {only.default_name: only for only in inputs.values()}


def encode_checked(inputs: dict[str, Input], data: Dataset, *, in_shares: bool = False) -> tuple[Any, ...]:
    """Each input encoded. `in_shares` is for a run of several processes, which then tokenize a share each."""

    def encode(share: range) -> tuple[Any, ...]:
        return encode_all(inputs, columns_for(inputs, data[share.start : share.stop]), share.start)

    # Only tokenizing takes longer than sending its result.
    if in_shares and any(isinstance(one, Text) for one in inputs.values()):
        encoded = encode_in_shares(encode, len(data))
    else:
        encoded = encode(range(len(data)))
    for one, x in zip(inputs.values(), encoded, strict=True):
        one.check_examples(x, data.origin)
    return encoded
