"""What a decoder attends to, one step at a time: the rows of an encoded source, and its own earlier keys and values."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from fnets._core import (
    Array,
    Ragged,
    Size,
    common_dtype,
    expect_array,
    expect_ragged,
    iota,
    is_real,
    keep_rows,
    refuse,
    sum_dtype,
    take_rows,
    width_of,
)
from fnets.ops._attention_weights import query_scale
from fnets.ops._kernels import Spans, current_tuning, one_span_attention, span_attention
from fnets.ops._tokens import rows_of_sequences
from fnets.runtime import describe, expect_count, is_ragged


def _attend(who: str, query: Any, keys: Any, values: Any, w: Any, heads: int, spans: Spans) -> jax.Array:
    """`query[..., width]`, whose rows are shared evenly and in order among the spans, over tables `[rows, width]`."""
    width = width_of(query, who, "'query'")
    size = width_of(values, who, "the values")
    if keys.shape[1:] != (width,) or values.ndim != 2:
        raise ValueError(
            f"{who}: the query is {width} wide, but each key has the shape {list(keys.shape[1:])} and each value "
            f"{list(values.shape[1:])}. Give vectors, and project the query and the keys to one width."
        )
    if width % expect_count(heads, who, "'heads'") or size % heads:
        raise ValueError(f"{who}: {heads} heads cannot share the widths {width} and {size} equally. Choose a divisor.")
    if w is not None:
        w = expect_array(w, who, "'w'", (heads, width // heads))
    dtype = common_dtype(query, keys, values, w)
    if 0 in query.shape:
        return jnp.zeros((*query.shape[:-1], size), dtype)
    if values is keys:
        values = None  # The kernel then takes the keys for both.
    q, k, v, w = jax.tree.map(lambda x: jnp.asarray(x, sum_dtype(dtype)), (query, keys, values, w))
    q = q.reshape(*spans.starts.shape, -1, heads, width // heads) * query_scale(width // heads, w)
    k, v = jax.tree.map(lambda table: table.reshape(table.shape[0], heads, -1), (k, v))
    kernel = span_attention if spans.starts.ndim else one_span_attention
    return kernel(q, k, v, w, spans, current_tuning().span_tile).reshape(*query.shape[:-1], size).astype(dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StaticSequence:
    """A step's view of its own sequence in a Ragged, whose rows are stored once. `static=` makes a view of each Ragged.

    A cell of `sequence_scan` sees one sequence. A step of a search sees a sequence for each of its rows, so the
    arguments and results below then have a first axis of rows.
    """

    _table: jax.Array
    _start: jax.Array
    _length: jax.Array
    _copies: int = dataclasses.field(default=1, metadata={"static": True})  # Consecutive rows that share a sequence.

    @classmethod
    def from_ragged(cls, x: Ragged) -> Self:
        """A view with a row for each innermost sequence of `x`, for a decoding loop of your own."""
        offsets = jnp.asarray(expect_ragged(x, "StaticSequence.from_ragged", "'x'").offsets[-1])
        return cls(keep_rows(is_real(x), x.values), offsets[:-1], jnp.diff(offsets))

    def _each_row(self, x: jax.Array) -> jax.Array:
        if self._copies == 1:
            return x
        return jnp.repeat(x, self._copies)

    @property
    def length(self) -> jax.Array:
        """The number of tokens in the sequence, int32."""
        return self._each_row(self._length)

    def _tokens(self, positions: jax.Array) -> jax.Array:
        start, length = (self._each_row(x)[..., None] for x in (self._start, self._length))
        inside = (positions >= 0) & (positions < length)
        return keep_rows(inside, take_rows(self._table, jnp.where(inside, start + positions, 0)))

    def token(self, position: int | Array) -> jax.Array:
        """The token at a position, which counts from 0. Outside the sequence it is zeros."""
        positions = jnp.broadcast_to(jnp.asarray(position, jnp.int32), self.length.shape)
        return self._tokens(positions[..., None]).squeeze(positions.ndim)

    def to_padded(self, length: int) -> jax.Array:
        """The first `length` tokens, `[length, ...]`, with zeros after the sequence's end: for a score of your own."""
        positions = iota(expect_count(length, "StaticSequence.to_padded", "'length'"))
        return self._tokens(jnp.broadcast_to(positions, (*self.length.shape, length)))

    def attend(self, query: Array, values: Self | None = None, *, heads: int = 1, w: Array | None = None) -> jax.Array:
        """The mean of the values, weighted by the softmax of the query's scores with these keys. No keys give zeros.

        Args:
            query: `[width]`, as wide as the keys.
            values: another member of `static`, with the same lengths. By default the keys themselves.
            heads: the heads are consecutive blocks of columns, and their results are joined again.
            w: `[heads, width // heads]`, to score by `w · tanh(q + k)` and not by the scaled dot product.
        """
        who = "StaticSequence.attend"
        if values is None:
            values = self
        if not isinstance(values, StaticSequence):
            raise TypeError(f"{who}: 'values' is {describe(values)}. Pass it in static, as in static=(keys, values).")
        query = expect_array(query, who, "'query'", (*self.length.shape, "width"))
        differs = ((values._start != self._start) | (values._length != self._length)).reshape(-1)
        refuse(
            differs, f"{who}: the keys and the values differ in their lengths. Give a value for each key.", lambda _: {}
        )
        out = _attend(who, query, self._table, values._table, w, heads, Spans(self._start, self._length))
        return keep_rows(self._each_row(~differs.reshape(self._start.shape)), out, jnp.nan)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KeyValueCache:
    """The keys and values of the tokens so far, for each of a decoder's rows. Keep it in the state of a search.

    When a search reorders its hypotheses, the keys and values stay where they are, and only pointers to them move.

    >>> cache = KeyValueCache.empty(1, 8, 2)
    >>> for value in ([[2.0, 0.0]], [[4.0, 2.0]]):
    ...     cache = cache.append(jnp.zeros((1, 2)), jnp.array(value))
    >>> cache.lengths.tolist(), cache.attend(jnp.ones((1, 2))).tolist()
    ([2], [[3.0, 1.0]])

    Attributes:
        lengths: how many tokens each row holds, int32 `[rows]`.
    """

    _keys: jax.Array  # [max_length * rows, width]: what row r appends at position t lies at t * rows + r.
    _values: jax.Array
    _pointers: jax.Array  # [rows, max_length]
    lengths: jax.Array

    @classmethod
    def empty(cls, rows: Size, max_length: int, width: int, dtype: Any = jnp.float32) -> Self:
        """An empty cache, with room for `max_length` keys and values `[width]` in each row.

        A search needs a row for each sequence, and room for its own `max_length` plus the longest prompt.
        """
        who = "KeyValueCache.empty"
        shape = (rows * expect_count(max_length, who, "'max_length'"), expect_count(width, who, "'width'"))
        pointers = jnp.zeros((rows, max_length), jnp.int32)
        return cls(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), pointers, jnp.zeros(rows, jnp.int32))

    def append(self, keys: Array, values: Array) -> Self:
        """The cache with one more token in each row, from `keys` and `values`, each `[rows, width]`."""
        who = "KeyValueCache.append"
        rows, room = self._pointers.shape
        refuse(
            self.lengths >= room,
            f"{who}: sequence {{sequence}} has filled its cache of {room} tokens. Make it with a greater max_length.",
            lambda at: {"sequence": at},
        )
        position = jnp.minimum(self.lengths, room - 1)
        at = position * rows + iota(rows)

        def stored(table: jax.Array, new: Any, name: str) -> jax.Array:
            new = expect_array(new, who, name, (rows, table.shape[1])).astype(table.dtype)
            return table.at[at].set(keep_rows(self.lengths < room, new, jnp.nan), unique_indices=True)

        pointers = jnp.where(iota(room)[None] == position[:, None], at[:, None], self._pointers)
        return type(self)(
            stored(self._keys, keys, "'keys'"), stored(self._values, values, "'values'"), pointers, position + 1
        )

    def attend(self, query: Array, *, heads: int = 1) -> jax.Array:
        """Scaled dot-product attention of `query[rows, width]` over each row's tokens: `[rows, width]`."""
        who = "KeyValueCache.attend"
        rows, room = self._pointers.shape
        spans = Spans(iota(rows) * room, self.lengths, self._pointers.reshape(-1))
        query = expect_array(query, who, "'query'", (rows, "width"))
        return _attend(who, query, self._keys, self._values, None, heads, spans)


def views_of(static: Any, who: str) -> Any:
    """The pytree `static`, with a `StaticSequence` of all sequences in place of each Ragged."""
    return jax.tree.map(
        lambda x: StaticSequence.from_ragged(expect_ragged(x, who, "each member of 'static'")),
        static,
        is_leaf=is_ragged,
    )


def views_for_rows(views: Any, sequences: jax.Array, copies: int = 1) -> Any:
    """The result of `views_of`, narrowed to these sequences. Each sequence is seen by `copies` consecutive rows."""

    def narrowed(view: StaticSequence) -> StaticSequence:
        start = rows_of_sequences(view._start, sequences)
        length = rows_of_sequences(view._length, sequences)
        return StaticSequence(view._table, start, length, copies)

    return jax.tree.map(narrowed, views, is_leaf=lambda x: isinstance(x, StaticSequence))


def empty_cache_like(cache: KeyValueCache, rows: Size) -> KeyValueCache:
    return cache.empty(rows, cache._pointers.shape[1], cache._keys.shape[1], cache._keys.dtype)


def continued_cache(cache: KeyValueCache, parents: jax.Array, is_new: jax.Array) -> KeyValueCache:
    """Each row goes on from its parent, or starts again. Rows that share a past must start again together."""
    lengths = jnp.where(is_new, 0, take_rows(cache.lengths, parents))
    return dataclasses.replace(cache, _pointers=take_rows(cache._pointers, parents), lengths=lengths)
