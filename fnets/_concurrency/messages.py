"""What may be sent on a channel, and the types in which a compiled program sends and receives it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import tree_leaves

from fnets._core import expect_exact, expect_fits_jax, is_traced, unstable
from fnets.runtime import is_ragged

PLAIN_TYPES = frozenset({np.ndarray, bool, int, float, str, bytes, type(None)})  # These hide no tracer.
# For each type of Python number, the dtypes that it may take.
_SCALAR_FITS: dict[type, Any] = {bool: jnp.bool_, int: jnp.number, float: jnp.inexact, complex: jnp.complexfloating}
SCALARS = tuple(_SCALAR_FITS)


@dataclasses.dataclass(frozen=True)
class MessageType:
    """The dtype and the shape of every array in a message. None stands for any dtype, any shape or any size."""

    dtype: np.dtype | None
    shape: tuple[int | None, ...] | None

    @classmethod
    def declare(cls, dtype: Any, shape: Sequence[int | None] | None) -> "MessageType":
        if dtype is int or dtype is float or dtype is complex:
            dtype = jax.dtypes.canonicalize_dtype(dtype)
        if shape is not None:
            if not isinstance(shape, Sequence) or not all(size is None or size >= 0 for size in shape):
                raise ValueError(f"shape is {shape!r}. Give a tuple of sizes, with None for any size, as in (None, 3).")
            shape = tuple(shape)
        if dtype is not None:
            dtype = np.dtype(dtype)
        return cls(dtype, shape)

    def check(self, message: Any, channel: str) -> None:
        if type(message) is np.ndarray and message.shape == self.shape and message.dtype == self.dtype:
            return
        for path, leaf in jax.tree.leaves_with_path(message, is_leaf=lambda x: x is None or is_ragged(x)):
            is_scalar = type(leaf) in _SCALAR_FITS
            if is_scalar:
                shape = ()
                fits = self.dtype is None or jnp.issubdtype(self.dtype, _SCALAR_FITS[type(leaf)])
            elif hasattr(leaf, "dtype"):
                shape = leaf.row_shape if is_ragged(leaf) else leaf.shape
                fits = self.dtype is None or leaf.dtype == self.dtype
            else:
                raise TypeError(
                    f"{_place(path, channel)} is a {type(leaf).__name__}, but the channel carries arrays. "
                    "Send an array, or make the channel without dtype= and shape=."
                )
            if not fits:
                found = f"is a Python {type(leaf).__name__}" if is_scalar else f"has dtype {leaf.dtype}"
                raise TypeError(
                    f"{_place(path, channel)} {found}, but the channel carries {self.dtype}. "
                    "Convert it, or make the channel with another dtype=."
                )
            if self.shape is not None and not _shape_fits(shape, self.shape):
                found = "tokens of shape" if is_ragged(leaf) else "shape"
                raise ValueError(
                    f"{_place(path, channel)} has {found} {shape}, "
                    f"but the channel carries {self.shape}. Reshape it, or put None in shape= for a size that varies."
                )


def _shape_fits(shape: tuple[Any, ...], wanted: tuple[int | None, ...]) -> bool:
    return len(shape) == len(wanted) and all(w is None or w == size for size, w in zip(shape, wanted, strict=True))


def _place(path: Any, channel: str) -> str:
    return f"The value{jax.tree_util.keystr(path)} sent on {channel}"


def refuse_tracers(message: Any, channel: str) -> None:
    try:
        leaves = tree_leaves(message)
    except (TypeError, ValueError):  # Such as a dict whose keys cannot be sorted: no pytree, yet a fine message.
        return
    for leaf in leaves:
        if type(leaf) not in PLAIN_TYPES and isinstance(leaf, unstable.Tracer):
            raise TypeError(
                f"Cannot send a tracer on {channel} from the host: it has no value outside the function being traced. "
                "Send it from that function, or from a routine that the function starts with go."
            )


def expect_whole(message: Any, channel: str) -> None:
    """Refuse a message whose numbers would not survive in a program, for JAX narrows 64 bits in silence."""
    for path, leaf in jax.tree.leaves_with_path(message, is_leaf=is_ragged):
        if is_ragged(leaf) and not is_traced(leaf):
            leaf = np.asarray(leaf.values)[: int(leaf.offsets[-1][-1])]
        expect_fits_jax(leaf, _place(path, channel))


def _as_array(number: complex, dtype: np.dtype, channel: str) -> np.ndarray:
    expect_exact(np.asarray(number), dtype, _place((), channel))
    return np.asarray(number, dtype)


def conform(value: Any, wanted: list[Any], structure: Any, channel: str) -> list[np.ndarray]:
    leaves, found = jax.tree.flatten(value)
    if found != structure:
        raise TypeError(f"The program expects {structure} from {channel}, and received {found}. Make like= match.")
    expect_whole(value, channel)
    arrays = []
    for leaf, want in zip(leaves, wanted, strict=True):
        array = np.asarray(leaf)
        if type(leaf) in SCALARS:
            MessageType(want.dtype, want.shape).check(leaf, channel)
            leaf = _as_array(leaf, want.dtype, channel)
        elif array.shape != want.shape or jax.dtypes.canonicalize_dtype(array.dtype) != want.dtype:
            raise TypeError(
                f"The program expects {want.dtype}{list(want.shape)} from {channel}, and received "
                f"{array.dtype}{list(array.shape)}. Send values of one type, and make like= match."
            )
        arrays.append(np.asarray(leaf, want.dtype))
    return arrays


def incoming_type(sources: Sequence[tuple[str, MessageType | None]], like: Any) -> Any:
    """The pytree of shapes and dtypes that the program receives from the named channels; None if there are none."""
    if not sources:
        return None
    if like is not None:
        return jax.tree.map(_type_of, like)
    types = set()
    for channel, declared in sources:
        if declared is None or declared.dtype is None or declared.shape is None or None in declared.shape:
            raise TypeError(
                f"Cannot receive from {channel} in a traced function: the type of its values is not known. Make the "
                "channel with dtype= and a full shape=, or pass like= with an example."
            )
        types.add(jax.ShapeDtypeStruct(declared.shape, jax.dtypes.canonicalize_dtype(declared.dtype)))
    if len(types) > 1:
        raise TypeError(
            f"Cannot select among {' and '.join(name for name, _ in sources)} in a traced function: the value "
            "received must have one type. Give the channels the same dtype= and shape=."
        )
    return types.pop()


def _type_of(example: Any) -> jax.ShapeDtypeStruct:
    if not hasattr(example, "dtype"):
        example = np.asarray(example)
    return jax.ShapeDtypeStruct(example.shape, jax.dtypes.canonicalize_dtype(example.dtype))


def with_dtype(message: Any, declared: MessageType | None, channel: str) -> Any:
    """Give the message's Python numbers the channel's dtype, since they arrive as arrays."""
    if declared is None or declared.dtype is None:
        return message
    dtype = declared.dtype
    return jax.tree.map(lambda leaf: _as_array(leaf, dtype, channel) if type(leaf) in SCALARS else leaf, message)
