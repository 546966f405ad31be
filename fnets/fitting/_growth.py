"""Growing a trained model by new words and labels. They come last, so the old words and labels keep their ids."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from fnets._core import ObjectNet, named_leaves, structure
from fnets.inference import Model, fields_for
from fnets.runtime import Category, Input, Text, Tokenizer, share_table


def follows_vocabulary(net: Any, start_from: Model) -> bool:
    """Whether the net's tables take their sizes from the model's inputs, so that both can grow."""
    if isinstance(net, ObjectNet) and not net.follows_vocab_size:
        return False
    known = fields_for(start_from.inputs, start_from.task_spec)["vocab_size"]
    return getattr(net, "vocab_size", 0) in (None, known)


def grown_input(
    before: Input, values: Sequence[Any], most: int | None, min_count: int, stored: Tokenizer | None
) -> Input:
    """The input with up to `most` new ids. A resumed run goes on with the tokenizer `stored` in its checkpoint."""
    options = {}
    if "min_count" in inspect.signature(before.grown).parameters:
        options["min_count"] = min_count
    grown = before.grown(values, most, **options)
    if stored is not None and isinstance(before, Text) and _extends(stored, before.tokenizer):
        return cast(Text, grown).with_tokenizer(stored)
    return grown


def with_rows_for_all(inputs: dict[str, Input]) -> dict[str, Input]:
    """The inputs, with a row for each new category in the table that several of them share."""
    sharing = {name: one for name, one in inputs.items() if isinstance(one, Category) and one.joined_in}
    return inputs | share_table(sharing)


def _extends(grown: Tokenizer, tokenizer: Tokenizer) -> bool:
    return grown.vocabulary[: tokenizer.vocab_size] == tokenizer.vocabulary


def resized(net: Any, before: dict[str, Any], after: dict[str, Any]) -> Any:
    """The net with the size of `after` in each field that has the size of `before`."""
    sizes = {}
    for name, size in after.items():
        follows_the_data = getattr(net, name, None) == before[name]
        if follows_the_data and size != before[name]:
            sizes[name] = size
    if not sizes:
        return net
    return net.clone(**sizes)


def unknown_rows(before: Mapping[str, Input], after: Mapping[str, Input]) -> dict[tuple[Any, Any], int | None]:
    """For each input's old and new size, the row of its unknown id."""
    return {(one.size, after[name].size): one.unknown_id for name, one in before.items()}


def padded_array(old: np.ndarray, shape: tuple[int, ...], unknown: Mapping[tuple[Any, Any], int | None]) -> np.ndarray:
    """The array, padded with zeros to this shape. In a table, each new id gets a copy of the unknown id's row."""
    if old.shape == shape:
        return old
    new = np.zeros(shape, old.dtype)
    new[tuple(map(slice, old.shape))] = old
    unknown_row = unknown.get((len(old), len(new)))
    if len(shape) == 2 and unknown_row is not None:
        new[len(old) :] = new[unknown_row]
    return new


def padded(params: Any, shapes: Any, unknown: Mapping[tuple[Any, Any], int | None]) -> Any:
    leaves = named_leaves(params)
    wanted = named_leaves(shapes)
    unshared = sorted(set(wanted) ^ set(leaves))
    if unshared:
        raise ValueError(
            f"With new labels or words, the module has other parameters, such as '{unshared[0]}', so it cannot go on "
            "from start_from. Train a new model."
        )
    return structure(shapes).unflatten([padded_array(leaves[name], x.shape, unknown) for name, x in wanted.items()])
