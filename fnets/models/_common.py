"""What the built-in nets share."""

import dataclasses
from collections.abc import Collection
from typing import Any, cast

import jax

from fnets import ops
from fnets._core import Ragged
from fnets.data import Dataset, forms_of


def may_change(default: Any) -> Any:
    """A field that shapes no parameter, so `start_from` lets it differ."""
    return dataclasses.field(default=default, metadata={"may_change": True})


def pool(x: Ragged, kind: str) -> jax.Array:
    """`ops.sequence_pool` of one level of nesting."""
    return cast(jax.Array, ops.sequence_pool(x, kind))


def expect_one_sequence(data: Dataset, net: str, forms: Collection[str] = ("text", "words", "ids", "vectors")) -> None:
    """Refuse examples that have several inputs, or one in another form."""
    (form, *others) = forms_of(data)
    if others or form not in forms:
        found = f"{len(others) + 1} inputs" if others else f"an input of the kind {form!r}"
        if form == "vectors" and not others:
            remedy = "Use the model TCN"
        elif data.label_form in ("per word", "tokens"):  # Tabular gives no sequences.
            remedy = "Give one input that is a sequence, with --input or inputs=, or write a module of your own"
        else:
            remedy = "Use the model Tabular"
        raise ValueError(f"{net} cannot take these examples, which have {found}. {remedy}.")
