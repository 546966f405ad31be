"""Going on from a trained model with new words and new labels. They come last, so what it had keeps its place."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from fnets._core import named_leaves, structure
from fnets.data import Tokenizer
from fnets.inference import Model, fields_for
from fnets.inputs import Input, Text


def grown_inputs(
    start_from: Model,
    module: Any,
    columns: Mapping[str, Sequence[Any]],
    *,
    total: int | None,
    more: int | None,
    min_count: int,
    stored: Tokenizer | None,
) -> dict[str, Input]:
    """With ids for what is new, if the module's tables follow its field `vocab_size`.

    An input gets no more than `total` ids in all or, without that limit, no more than `more` new ones. A run that is
    resumed goes on with the tokenizer that its checkpoint has `stored`.
    """
    known = fields_for(start_from.inputs, start_from.task_spec)["vocab_size"]
    if getattr(module, "vocab_size", 0) not in (None, known):
        return start_from.inputs
    grown = {}
    for name, one in start_from.inputs.items():
        most = more if total is None else max(total - (one.size or 0), 0)
        options = {"min_count": min_count} if "min_count" in inspect.signature(one.grown).parameters else {}
        grown[name] = one.grown(columns[name], most, **options)
        if stored is not None and isinstance(one, Text) and _extends(stored, one.tokenizer):
            grown[name] = cast(Text, grown[name])._with_tokenizer(stored)
    return grown


def _extends(grown: Tokenizer, tokenizer: Tokenizer) -> bool:
    return grown.vocabulary[: tokenizer.vocab_size] == tokenizer.vocabulary


def resized(module: Any, before: dict[str, Any], after: dict[str, Any]) -> Any:
    """The module with those of its sizes changed that have grown."""
    sizes = {name: size for name, size in after.items() if size != before[name] == getattr(module, name, None)}
    return module.clone(**sizes) if sizes else module


def padded(params: Any, shapes: Any, before: Mapping[str, Input], after: Mapping[str, Input]) -> Any:
    """Each array at the start of one of the new shape, with zeros. A new id's row is that of the unknown id."""
    unknown = {(one.size, after[name].size): one.unknown_id for name, one in before.items()}
    leaves, wanted = named_leaves(params), named_leaves(shapes)
    for name, old in leaves.items():
        if name in wanted and (shape := wanted[name].shape) != old.shape:
            new = leaves[name] = np.zeros(shape, old.dtype)
            new[tuple(map(slice, old.shape))] = old
            if len(shape) == 2 and (row := unknown.get((len(old), len(new)))) is not None:
                new[len(old) :] = new[row]
    if absent := sorted(set(wanted) ^ set(leaves)):
        raise ValueError(
            f"With new labels or words, the module has other parameters, such as '{absent[0]}', so it cannot go on "
            "from start_from. Train a new model."
        )
    return structure(params).unflatten(leaves.values())
