"""What the built-in nets share."""

import dataclasses
from typing import Any, cast

import jax

from fnets import ops
from fnets._core import Ragged


def may_change(default: Any) -> Any:
    """A field that shapes no parameter, so `start_from` lets it differ."""
    return dataclasses.field(default=default, metadata={"may_change": True})


def pool(x: Ragged, kind: str) -> jax.Array:
    """`ops.sequence_pool` of one level of nesting."""
    return cast(jax.Array, ops.sequence_pool(x, kind))


def pool_words(x: Ragged, kind: str) -> Ragged:
    """`ops.sequence_pool` of two levels of nesting: a row for each word, from the rows of its pieces."""
    return cast(Ragged, ops.sequence_pool(x, kind))
