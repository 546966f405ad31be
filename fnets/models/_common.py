"""What the built-in nets share."""

from collections.abc import Collection
from typing import cast

import jax

from fnets import ops
from fnets._core import Ragged
from fnets.data import Dataset, forms_of


def pool(x: Ragged, kind: str) -> jax.Array:
    """`ops.sequence_pool` of one level of nesting."""
    return cast(jax.Array, ops.sequence_pool(x, kind))


def expect_one_sequence(data: Dataset, net: str, forms: Collection[str] = ("text", "words", "ids", "vectors")) -> None:
    """Refuse examples that have several inputs, or one in another form."""
    (form, *others) = forms_of(data)
    if others or form not in forms:
        found = f"{len(others) + 1} inputs" if others else f"an input of the kind {form!r}"
        better = "TCN" if form == "vectors" and not others else "Tabular"
        raise ValueError(f"{net} cannot take these examples, which have {found}. Use the model {better}.")
