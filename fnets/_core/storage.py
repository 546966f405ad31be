"""The compressed form of a Ragged's values.

Words repeat, so a batch is often held as its distinct rows and an index, as in Arrow's dictionary encoding. Work that
treats every row alike and alone then runs on the distinct rows. A convolution of such a batch is a sum of several
lookups, one for each tap. It stays in that form, with any activation pending, because a max pool that follows needs
the gradient of one token for each sequence and filter, not of all.

Every row of a table is safe to compute on, and every index is within its table, those of padding too.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core.arrays import spread, take_rows, widen

Activation = Callable[[Any], Any]

# Only a function known to be elementwise and deterministic may skip the tokens: any other might be dropout.
RISING = (jnp.tanh, jax.nn.tanh, jax.lax.tanh, jax.nn.relu, jax.nn.sigmoid, jax.nn.softplus, jax.nn.elu,
          jax.nn.leaky_relu, jax.nn.selu, jax.nn.relu6, jax.nn.soft_sign, jax.nn.hard_tanh)  # fmt: skip
ELEMENTWISE = (*RISING, jax.nn.gelu, jax.nn.silu, jax.nn.mish)


def is_among(function: Activation, known: tuple[Activation, ...]) -> bool:
    return any(function is candidate for candidate in known)


class Factors(NamedTuple):
    """How a convolution made its tables: table k is `rows @ taps[k]`, and the first has `bias` added."""

    rows: Any
    taps: Any
    bias: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lookups:
    """Token t has the value `pending(tables[0][indices[0][t]] + tables[1][indices[1][t]] + ...)`.

    Attributes:
        sums: that sum for every token, where there is a faster way to all of them. XLA drops the form that is not used.
    """

    tables: tuple[Any, ...]
    indices: tuple[Any, ...]
    pending: tuple[Activation, ...] = dataclasses.field(default=(), metadata={"static": True})
    factors: Factors | None = None
    sums: Any = None

    @property
    def is_dictionary(self) -> bool:
        return len(self.tables) == 1

    @property
    def shape(self) -> tuple[Any, ...]:
        return (self.indices[0].shape[0], *self.tables[0].shape[1:])

    @property
    def dtype(self) -> Any:
        return self.tables[0].dtype

    def combine(self, terms: list[jax.Array]) -> jax.Array:
        """Add entries of the tables, one array from each, and apply what is pending."""
        total = functools.reduce(operator.add, map(widen, terms)).astype(terms[0].dtype)
        for activation in self.pending:
            total = activation(total)
        return total

    def at(self, tokens: Any) -> jax.Array:
        """The values of the tokens at these positions."""
        return self.reindexed(tokens).decode()

    def reindexed(self, tokens: Any) -> "Lookups":
        indices = tuple(take_rows(index, tokens) for index in self.indices)
        return dataclasses.replace(self, indices=indices, sums=None)

    def with_spread_padding(self, real: jax.Array) -> "Lookups":
        """With the tokens that are not `real` on many rows, and not all on one."""
        pairs = zip(self.tables, self.indices, strict=True)
        indices = (jnp.where(real, index, spread(real.shape[0], table.shape[0])) for table, index in pairs)
        return dataclasses.replace(self, indices=tuple(indices))

    def decode(self) -> jax.Array:
        if self.sums is not None:
            return self.combine([self.sums])
        return self.combine([take_rows(table, index) for table, index in zip(self.tables, self.indices, strict=True)])


def dictionary(rows: Any, index: Any) -> Lookups:
    return Lookups((rows,), (index,))


_MOST_IDS_FOR_A_SCRATCH_TABLE = 1 << 24


def encode_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids, and the place among them of each. A scratch table does it without a sort."""
    top = int(ids.max(initial=0))
    if not len(ids) or ids.min() < 0 or top > _MOST_IDS_FOR_A_SCRATCH_TABLE:
        distinct, index = np.unique(ids, return_inverse=True)
        return distinct, index.astype(np.int32)
    scratch = np.empty(top + 1, np.int32)
    wide = ids.astype(np.intp)
    token = np.arange(len(ids), dtype=np.int32)
    scratch[wide] = token
    distinct = np.sort(ids[scratch.take(wide) == token])  # In order, a table's rows are read and written faster.
    scratch[distinct] = token[: len(distinct)]
    return distinct, scratch.take(wide)
