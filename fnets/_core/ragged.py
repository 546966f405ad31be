"""The data structure: a batch of sequences of different lengths."""

import dataclasses
import functools
import numbers
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core.alignment import check_lengths, entry_flags, partner_entries
from fnets._core.arrays import (
    Array,
    Size,
    iota,
    is_array,
    is_float,
    is_static,
    is_traced,
    keep_rows,
    owners,
    per_column,
    resize,
    spread,
    take_rows,
)
from fnets._core.checks import either, refuse, spoil
from fnets._core.compat import vary
from fnets._core.conversions import as_integers, as_numbers, expect_exact, expect_fits_jax
from fnets._core.sequences import flatten_sequences
from fnets._core.storage import ELEMENTWISE, Lookups, dictionary, is_among
from fnets._views import block, sequences_table
from fnets.runtime import (
    HostRagged,
    check_levels,
    describe,
    import_extra,
    is_ragged,
    offsets_of,
    pad_offsets,
    refuse_foreign,
    round_up,
    select_sequences,
)

_NOT_AN_ARRAY = "A Ragged is not a dense array. Use .map(f) on its tokens, ops.sequence_pool, or .to_padded()."
_NOT_FOR_JAX = (
    "A function of JAX or Flax got a Ragged, which is not a dense array. Apply it to the tokens, as in x.map(nn.relu), "
    "or pool them first with ops.sequence_pool."
)


_OFFSET_DTYPES = {np.dtype(np.int32), np.dtype(np.int64)}
_MOST_ENTRIES_IN_A_REPR = 24


def _elementwise(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., "Ragged"]:
    """An operator that broadcasts the shapes of two tokens as NumPy does those of two arrays."""

    def on_tokens(own: Any, other: Any) -> Any:
        if is_array(other):
            rank = max(own.ndim, other.ndim)
            own, other = (jnp.expand_dims(x, range(1, 1 + rank - x.ndim)) for x in (own, other))
        if reflected:
            return operation(other, own)
        return operation(own, other)

    def method(self: "Ragged", other: Any) -> "Ragged":
        if isinstance(other, Ragged):
            return self.map(on_tokens, other)
        refuse_foreign(other, "The other operand")
        if isinstance(other, list | tuple):
            raise TypeError("Cannot combine a Ragged with a list. Make it a Ragged or an array, or use .to_list().")
        if not is_array(other) and not isinstance(other, numbers.Number):
            return NotImplemented
        expect_fits_jax(other, "The other operand")
        if is_array(other) and other.ndim > len(self.row_shape):
            raise ValueError(
                f"Cannot combine tokens of shape {self.row_shape} with {describe(other)}. To give each sequence a "
                "value of its own, repeat it over the tokens with ops.sequence_expand_as."
            )
        if is_array(other):
            return self.map(lambda rows: on_tokens(rows, other[None]))
        return self.map(lambda rows: on_tokens(rows, other))

    return method


def _with_harmless_padding(rows: Array, real: jax.Array) -> jax.Array:
    """Padding is given a real token to compute on: zeros would send NaN back through a normalisation."""
    first_token = keep_rows(real[:1], jax.lax.stop_gradient(rows[:1]), 1)
    return keep_rows(real, rows, first_token)


def _from_both_sides(operation: Callable[[Any, Any], Any]) -> tuple[Callable[..., "Ragged"], Callable[..., "Ragged"]]:
    return _elementwise(operation), _elementwise(operation, reflected=True)


@jax.tree_util.register_pytree_node_class
class Ragged(HostRagged):
    """A batch of sequences, stored end to end. To JAX it is the pytree `(values, offsets)`.

    Build one with `from_sequences`, `from_offsets` or `from_padded`. They add padding after the last token, so that
    batches of about the same size share one compilation. Padding reaches no result and no gradient. Arithmetic,
    comparisons and the logical operators work on each token.

    >>> words = Ragged.from_sequences([[4, 7], [], [9, 1, 1]])
    >>> words.lengths.tolist()
    [2, 0, 3]
    >>> (words * 2).to_list()
    [[8, 14], [], [18, 2, 2]]
    """

    __slots__ = ()
    __array_ufunc__ = None  # Makes NumPy leave `array * ragged` to this class.

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (self.values, self._offsets), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any, ...]) -> "Ragged":
        x = cls.__new__(cls)
        x._store, x._offsets = children
        return x

    @classmethod
    def from_sequences(cls, sequences: Any, *, levels: int | None = None, dtype: Any = None) -> "Ragged":
        """Build from a list of sequences, each a list of tokens or an array `[length, ...]`, or from Arrow lists.

        Nested lists of integers give a level for each depth. Lists of floats that all have one length are taken as
        the tokens' vectors. `levels` states the number of levels instead.
        """
        values, lengths = flatten_sequences(sequences, levels, dtype)
        return cls.from_offsets(values, *map(offsets_of, lengths))

    @classmethod
    def from_offsets(cls, values: Any, *offsets: Any) -> "Ragged":
        """Build from flat `values[tokens, ...]` and the offsets of each level, outermost first (Fluid's LoD)."""
        values = as_numbers(values, "Ragged.from_offsets: 'values'")
        if not offsets or values.ndim == 0:
            raise TypeError(
                "Ragged.from_offsets takes an array of tokens and at least one array of offsets. "
                "Try Ragged.from_offsets([4, 7, 9], [0, 2, 3])."
            )
        names = [f"Ragged.from_offsets: the offsets of level {level}" for level in range(len(offsets))]
        levels = [as_integers(level, name) for level, name in zip(offsets, names, strict=True)]
        if is_traced(levels):
            return _with_traced_offsets(values, levels, names)
        levels = [np.asarray(level) for level in levels]
        check_levels(levels, values.shape[0])
        return cls(resize(values, round_up(values.shape[0])), (levels[0], *map(pad_offsets, levels[1:])))

    @classmethod
    def from_padded(cls, padded: Any, lengths: Any) -> "Ragged":
        """Build from `padded[sequences, time, ...]`, keeping the first `lengths[i]` tokens of sequence i."""
        what = "Ragged.from_padded: 'padded'"
        given = padded
        padded = as_numbers(given, what)
        lengths = as_integers(lengths, "Ragged.from_padded: 'lengths'")
        if padded.ndim < 2 or padded.shape[0] != lengths.shape[0]:
            raise ValueError(
                f"Ragged.from_padded: 'padded' must be [sequences, time, ...] with one sequence for each of the "
                f"{lengths.shape[0]} lengths, but got {describe(padded)}. Put the sequences on its first axis."
            )
        count, time = padded.shape[:2]
        bad = refuse(
            (lengths < 0) | (lengths > time),
            "Ragged.from_padded: sequence {sequence} has length {length}, but 'padded' holds 0 to {time} tokens for "
            "each. Correct the length.",
            lambda at: {"sequence": at, "length": jnp.asarray(lengths)[at], "time": time},
        )
        if not is_traced(lengths):
            lengths = np.asarray(lengths)
            is_token = np.arange(time)[None] < lengths[:, None]
            if not is_array(given):  # Its padding may have hidden how close together the tokens are.
                expect_exact(np.asarray(given)[is_token], padded.dtype, what)
            return cls.from_offsets(padded[is_token], offsets_of(lengths))
        expect_fits_jax(padded, what)
        if bad is not None:
            padded = spoil(padded, bad)
            lengths = jnp.where(bad, time, lengths)
        offsets = offsets_of(jnp.clip(lengths, 0, time))
        flat = padded.reshape(count * time, *padded.shape[2:])
        if flat.shape[0] == 0:
            return cls(resize(flat, 1), (offsets,))
        owner = owners(offsets, count * time)
        token = iota(count * time)
        with_padding = cls(flat, (iota(count + 1) * time,))
        source = owner * time + token - offsets[owner]
        return take_tokens(with_padding, source, (offsets,))

    @property
    def values(self) -> Array:
        """All tokens end to end, `[capacity, ...]`. Rows from `offsets[-1][-1]` on are padding."""
        if not isinstance(self._store, Lookups):
            return self._store
        return keep_rows(is_real(self), self._store.with_spread_padding(is_real(self)).decode())

    @property
    def offsets(self) -> tuple[Any, ...]:
        """One int32 array for each level of nesting, outermost first.

        Sequence i of a level holds entries `offsets[i]:offsets[i + 1]` of the next level, or those rows of `values`.
        """
        if is_derivative(self):
            raise TypeError(
                "This Ragged is a gradient or a tangent from JAX, which drops its offsets. Give it those of the Ragged "
                "x that it belongs to, with ops.lod_reset(derivative, x)."
            )
        for level in self._offsets:
            if hasattr(level, "dtype") and level.dtype not in _OFFSET_DTYPES:
                raise TypeError(
                    f"This Ragged's offsets are {level.dtype}, and may have lost their values. jax.tree.map reaches "
                    "them too: change the tokens alone with x.map(f), or leave integers as they are."
                )
        return self._offsets

    @property
    def _is_traced(self) -> bool:
        return is_traced(self._store, self._offsets)

    def map(self, function: Callable[..., Any], *others: "Ragged") -> "Ragged":
        """Apply `function` to the tokens, as one array `[capacity, ...]`. It must treat each row on its own.

        `others` are further arguments, with the same lengths.
        """
        store = expect_ragged(self, "Ragged.map", "the batch")._store
        if isinstance(store, Lookups) and not others and is_float(store) and is_among(function, ELEMENTWISE):
            if store.is_dictionary:
                return map_rows(self, function)
            return Ragged(dataclasses.replace(store, pending=(*store.pending, function)), self.offsets)
        real = is_real(self)
        arguments = [self.values]
        bad = None
        for other in others:
            partner, differs = align(other, self, "Ragged.map", "each argument")
            arguments.append(partner.values)
            bad = either(bad, differs)
        result = function(*(_with_harmless_padding(rows, real) for rows in arguments))
        if isinstance(result, list | tuple | dict):
            raise ValueError(
                f"Ragged.map: the function must return one array, but returned {describe(result)}. Call map once for "
                "each part."
            )
        if not is_array(result) or result.shape[:1] != real.shape:
            raise ValueError(
                f"Ragged.map: the function must return one row for each of the {real.shape[0]} rows it is given, but "
                f"returned {describe(result)}. To reduce over a sequence, use ops.sequence_pool."
            )
        if bad is not None:
            result = spoil(result, entry_flags(bad, self.offsets[-1], capacity(self)))
        return Ragged(keep_rows(real, result), self.offsets)

    def to_list(self) -> list[Any]:
        """The real entries as nested Python lists."""
        _require_concrete(self, "to_list")
        return super().to_list()

    def to_arrow(self) -> Any:
        """The real entries as a PyArrow list array, whose tokens' axes are lists of a fixed size."""
        _require_concrete(self, "to_arrow")
        arrow = import_extra("pyarrow", "parquet", "Ragged.to_arrow")
        values, levels = select_sequences(self, np.arange(len(self)))
        # Arrow has no bfloat16.
        if values.dtype == jnp.bfloat16:
            values = values.astype(np.float32)
        column = arrow.array(values.reshape(-1))
        for size in reversed(self.row_shape):
            column = arrow.FixedSizeListArray.from_arrays(column, size)
        for offsets in reversed(levels):
            column = arrow.ListArray.from_arrays(offsets, column)
        return column

    def to_padded(self, length: int | None = None, *, pad_value: Any = 0) -> jax.Array:
        """A dense `[sequences, length, ...]`, filled on the right with `pad_value`.

        `length` defaults to that of the longest sequence, and must be given under `jit`.
        """
        expect_ragged(self, "Ragged.to_padded", "the batch", levels=1)
        offsets = jnp.asarray(self.offsets[0])
        lengths = jnp.asarray(self.lengths)
        if length is None:
            _require_concrete(self.offsets, "to_padded without a length")
            length = int(np.diff(self.offsets[0]).max(initial=0))
        bad = refuse(
            lengths > length,
            "Ragged.to_padded: sequence {sequence} has {tokens} tokens, more than the length {length}. "
            "Pass a greater length, or cut it with ops.sequence_slice.",
            lambda at: {"sequence": at, "tokens": lengths[at], "length": length},
        )
        inside = iota(length)[None] < lengths[:, None]
        rows = take_rows(self.values, jnp.where(inside, offsets[:-1, None] + iota(length)[None], 0))
        return spoil(keep_rows(inside, rows, per_column(jnp.asarray(pad_value), rows)), bad)

    def __len__(self) -> int:
        count = self.offsets[0].shape[0] - 1
        if not is_static(count):
            raise TypeError("len(x) must be a number, but the batch's size is left open. Use x.lengths.shape[0].")
        return count

    def __getitem__(self, which: Any) -> Any:
        """On the host: `x[i]` is one sequence, and a slice or an array of positions gives a smaller batch."""
        if isinstance(which, tuple | bool | Ragged) or which is None:
            raise TypeError(
                "A Ragged takes one index, which chooses sequences. For each one's first token use "
                "ops.sequence_pool(x, 'first'), for a run of tokens ops.sequence_slice, for flagged tokens "
                "ops.sequence_select, and for columns x.map."
            )
        _require_concrete(self, "Indexing")
        return super().__getitem__(which)

    def __iter__(self) -> Iterator[Any]:
        if is_traced(self.offsets[0]):
            raise TypeError(
                "Ragged: unpacking it or looping over it needs the lengths, which are unknown under jit. If you wrote "
                "`a, b = layer(x)`, the layer returned one Ragged. For a loop over tokens, use ops.sequence_scan."
            )
        return super().__iter__()

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError(_NOT_AN_ARRAY)

    __array_function__ = __array__  # Without it, np.array_equal would answer False.

    def __bool__(self) -> bool:
        """As for a list, whether there are any sequences. Flags, which a comparison gives, have no single truth."""
        if self.dtype == bool:
            raise TypeError("A Ragged of flags has no single truth. Pool the flags, or compare the two .to_list().")
        return len(self) > 0

    def __contains__(self, _: object) -> bool:
        raise TypeError("'in' could look for a token or for a sequence. Compare with ==, or look in .to_list().")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            # jax.numpy asks this just before it refuses an argument. Having the method would break `array * ragged`.
            if name == "__jax_array__" and sys._getframe(1).f_code.co_name == "_arraylike":
                if is_float(self):
                    raise TypeError(_NOT_FOR_JAX)
                raise TypeError(f"{_NOT_FOR_JAX} Embed ids with fnets.layers.Embedding.")
            if not name.startswith("_") and hasattr(np.ndarray, name):
                remedy = f" {_NOT_AN_ARRAY}"
            else:
                remedy = ""
            raise AttributeError(f"A Ragged has no attribute '{name}'.{remedy}")

    def __matmul__(self, _: Any) -> "Ragged":
        raise TypeError("A Ragged is not a dense array. Multiply its tokens by a matrix with ops.fc(x, w).")

    __rmatmul__ = __matmul__
    __add__, __radd__ = _from_both_sides(operator.add)
    __sub__, __rsub__ = _from_both_sides(operator.sub)
    __mul__, __rmul__ = _from_both_sides(operator.mul)
    __truediv__, __rtruediv__ = _from_both_sides(operator.truediv)
    __floordiv__, __rfloordiv__ = _from_both_sides(operator.floordiv)
    __mod__, __rmod__ = _from_both_sides(operator.mod)
    __pow__, __rpow__ = _from_both_sides(operator.pow)
    __and__, __rand__ = _from_both_sides(operator.and_)
    __or__, __ror__ = _from_both_sides(operator.or_)
    __xor__, __rxor__ = _from_both_sides(operator.xor)
    __lshift__, __rlshift__ = _from_both_sides(operator.lshift)
    __rshift__, __rrshift__ = _from_both_sides(operator.rshift)
    __lt__, __gt__ = _from_both_sides(operator.lt)
    __le__, __ge__ = _from_both_sides(operator.le)
    __eq__ = _elementwise(operator.eq)  # type: ignore[assignment]
    __ne__ = _elementwise(operator.ne)  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> "Ragged":
        return self.map(operator.neg)

    def __pos__(self) -> "Ragged":
        return self

    def __abs__(self) -> "Ragged":
        return self.map(operator.abs)

    def __invert__(self) -> "Ragged":
        return self.map(operator.invert)

    def _summary(self) -> str:
        return f"{len(self):,} sequences, {int(self.offsets[-1][-1]):,} tokens of {self._token_type()}"

    def _token_type(self) -> str:
        if self.row_shape:
            return f"{self.dtype}{list(self.row_shape)}"
        return str(self.dtype)

    def __repr__(self) -> str:
        has_offsets = all(is_array(level) and level.dtype.kind == "i" and level.ndim == 1 for level in self._offsets)
        has_tokens = is_array(self._store) or isinstance(self._store, Lookups)
        if not (has_offsets and has_tokens):
            return f"Ragged({self._store!r}, {self._offsets!r})"  # JAX puts other things in a pytree too.
        if is_traced(self):
            return f"Ragged(traced, {self.offsets[0].shape[0] - 1} sequences of {self._token_type()})"
        if not self.row_shape and max(int(self.offsets[-1][-1]), len(self)) <= _MOST_ENTRIES_IN_A_REPR:
            return f"Ragged({self.to_list()}, {self.dtype})"
        lengths = np.array2string(np.asarray(self.lengths), separator=", ", threshold=12, formatter={"int": str})
        return f"Ragged({self._summary()}, lengths {lengths})"

    def _repr_html_(self) -> str:
        table = sequences_table(np.asarray(self.values), [np.asarray(level) for level in self.offsets])
        return block(f"Ragged: {self._summary()}", table)


HostRagged.built_as = Ragged

# What follows is for the operators and the engine, which need the stored form.


def _require_concrete(tree: Any, what: str) -> None:
    if is_traced(tree):
        raise TypeError(f"Ragged: {what} needs the lengths, which are unknown under jit. Do it outside the function.")


def _with_traced_offsets(values: Any, levels: list[Any], names: list[str]) -> Ragged:
    """Traced offsets may end before the last entry, since the number of entries is fixed. The rest is padding."""
    expect_fits_jax(values, "Ragged.from_offsets: 'values'")
    sizes = [*(level.shape[0] - 1 for level in levels[1:]), values.shape[0]]
    bad = None
    for level, size, name in zip(map(jnp.asarray, levels), sizes, names, strict=True):
        found = {"first": level[0], "last": level[-1], "size": size}
        is_wrong = (level[0] != 0) | (level[-1] > size) | (jnp.diff(level) < 0).any()
        message = name + " must rise from 0 to at most {size}, but run from {first} to {last}. Correct them."
        bad = either(bad, refuse(is_wrong[None], message, lambda _, found=found: found))  # type: ignore[misc]
    if values.shape[0] == 0:
        values = resize(values, 1)
    return Ragged(spoil(values, bad), tuple(levels))


def expect_ragged(x: Any, who: str, argument: str, *, levels: int | None = None) -> Ragged:
    if not isinstance(x, Ragged):
        refuse_foreign(x, f"{who}: {argument}")
        if is_array(x):
            remedy = "Ragged.from_padded(array, lengths)"
        else:
            remedy = "Ragged.from_sequences(sequences)"
        raise TypeError(f"{who}: {argument} must be a Ragged, but got {describe(x)}. Make one with {remedy}.")
    if levels is not None and x.levels != levels:
        raise ValueError(
            f"{who}: {argument} must have {levels} level of nesting, but has {x.levels}. "
            "Pool the inner level with ops.sequence_pool, or join it with ops.sequence_flatten."
        )
    if isinstance(x._store, np.ndarray) and x._store.dtype.itemsize > 4:
        end = x.offsets[-1][-1]
        tokens = x._store if is_traced(end) else x._store[: int(end)]
        expect_fits_jax(tokens, f"{who}: {argument}")
    return x


def is_derivative(x: Ragged) -> bool:
    """Whether it is JAX's gradient or tangent of a Ragged, whose offsets hold no numbers."""
    return getattr(x._offsets[0], "dtype", None) == jax.dtypes.float0


def store_of(x: Ragged) -> Any:
    return x._store


def capacity(x: Ragged) -> Size:
    return x._store.shape[0]


def is_real(x: Ragged) -> jax.Array:
    """Which rows are tokens rather than padding, `[capacity]`."""
    return iota(capacity(x)) < x.offsets[-1][-1]


def align(x: Any, like: Ragged, who: str, argument: str) -> tuple[Ragged, jax.Array | None]:
    """`x` with the offsets and the capacity of `like`, after checking that their sequences have the same lengths.

    If the error may never be raised, the innermost sequences that differ are spoiled, and their flags are returned.
    """
    expect_ragged(x, who, argument)
    if x.levels != like.levels or x.offsets[0].shape != like.offsets[0].shape:
        raise ValueError(
            f"{who}: {argument} must have the same sequences as its partner, but has {x.offsets[0].shape[0] - 1} in "
            f"{x.levels} level(s) against {like.offsets[0].shape[0] - 1} in {like.levels}. Take both from one batch."
        )
    mismatch = check_lengths(x.offsets, like.offsets, f"{who}: {argument}")
    size = capacity(like)
    if mismatch is None:
        store = x._store if capacity(x) == size else resize(x.values, size)
        return Ragged(store, like.offsets), None
    values = vary(jnp.asarray(x.values), x.offsets, like.offsets)

    def moved() -> jax.Array:
        """The tokens of `x` at their partners' rows, since a wrong length shifts all later sequences."""
        is_bad = entry_flags(mismatch.sequences, like.offsets[-1], size)
        rows = take_rows(values, jnp.clip(partner_entries(x.offsets, like.offsets, size), 0, capacity(x) - 1))
        return spoil(keep_rows(is_real(like) & ~is_bad, rows), is_bad)

    tokens = jax.lax.cond(mismatch.exists, moved, lambda: resize(values, size))
    return Ragged(tokens, like.offsets), mismatch.sequences


def aligned(x: Any, like: Ragged, who: str, argument: str) -> Ragged:
    """`align`, for a caller that passes NaN on from `x` to its results."""
    return align(x, like, who, argument)[0]


class _Stored(NamedTuple):
    """A Ragged as a pytree of its stored form."""

    store: Any
    offsets: tuple[Any, ...]


def jit_stored(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit`, through which a Ragged passes in its stored form rather than with its tokens written out."""

    def wrapped(tree: Any) -> Any:
        return jax.tree.map(lambda x: _Stored(x._store, x.offsets) if is_ragged(x) else x, tree, is_leaf=is_ragged)

    def unwrapped(tree: Any) -> Any:
        def is_stored(x: object) -> bool:
            return isinstance(x, _Stored)

        return jax.tree.map(lambda x: Ragged(*x) if is_stored(x) else x, tree, is_leaf=is_stored)

    @functools.wraps(function)
    def inner(*arguments: Any, **static: Any) -> Any:
        return wrapped(function(*unwrapped(arguments), **static))

    jitted = jax.jit(inner, **options)
    return lambda *arguments, **static: unwrapped(jitted(*wrapped(arguments), **static))


def distinct_rows(x: Ragged) -> tuple[jax.Array, jax.Array]:
    """Rows without padding, and an index such that token t is `rows[index[t]]`."""
    if is_dictionary(x):
        store = x._store
    else:
        store = dictionary(keep_rows(is_real(x), x.values), iota(capacity(x)))
    return jnp.asarray(store.tables[0]), jnp.asarray(store.indices[0])


def is_dictionary(x: Ragged) -> bool:
    return isinstance(x._store, Lookups) and x._store.is_dictionary


def map_rows(x: Any, function: Callable[[jax.Array], jax.Array]) -> Any:
    """Apply a deterministic function of single rows, smooth at zero, to as few rows as possible, or to an array."""
    if not isinstance(x, Ragged):
        return function(jnp.asarray(x))
    rows, index = distinct_rows(x)
    if is_dictionary(x):
        return Ragged(dictionary(function(rows), index), x.offsets)
    return Ragged(keep_rows(is_real(x), function(rows)), x.offsets)


def zero_unused_rows(x: Ragged) -> Ragged:
    """`x`, with zeros in the rows of its dictionary that no token uses. NaN there would reach a weight's gradient."""
    if not is_dictionary(x):
        return x
    rows, index = distinct_rows(x)
    used = jnp.zeros(rows.shape[0], bool).at[jnp.where(is_real(x), index, rows.shape[0])].set(True, mode="drop")
    return Ragged(dictionary(keep_rows(used, rows), index), x.offsets)


def take_tokens(x: Ragged, source: Any, offsets: tuple[Any, ...], *, takes_all: bool = False) -> Ragged:
    """A batch with these offsets whose token t is token `source[t]` of `x`. The sources of padding are ignored.

    `takes_all` promises that no token of `x` is left out.
    """
    real = iota(source.shape[0]) < offsets[-1][-1]
    source = jnp.where(real, jnp.clip(source, 0, capacity(x) - 1), spread(source.shape[0], capacity(x)))
    if isinstance(x._store, Lookups) and is_float(x):  # A dictionary of ids must hold only ids that are in use.
        taken = Ragged(x._store.reindexed(source), offsets)
        if takes_all:
            return taken
        return zero_unused_rows(taken)
    return Ragged(keep_rows(real, take_rows(x.values, source)), offsets)
