"""Dotted names for the leaves of a pytree, such as `fc1.w`, and pytrees as JSON and named arrays."""

import dataclasses
import fnmatch
import hashlib
import math
import os
import pathlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core.arrays import is_array, is_float
from fnets._core.compat import unstable
from fnets._core.tracing import when_traced
from fnets.runtime import (
    Contents,
    aligned_copy,
    as_names,
    describe,
    dtype_named,
    is_ragged,
    pack_arrays,
    rebuild,
    refuse_foreign,
    suggest,
    unpack_arrays,
)

# How far results may differ, as shares of the greatest: in float32, and with shorter floats or a GPU's TF32 products.
TOLERANCE = 1e-4
COARSE_TOLERANCE = 3e-2


def named_leaves(tree: Any, root: str = "params") -> dict[str, Any]:
    """The leaves in the order of `jax.tree.leaves`, a Ragged counting as one. A tree that is one leaf is `root`."""
    pairs = jax.tree_util.tree_leaves_with_path(tree, is_leaf=is_ragged)
    leaves = {jax.tree_util.keystr(path, simple=True, separator=".") or root: leaf for path, leaf in pairs}
    if len(leaves) != len(pairs):
        raise ValueError(f"Two leaves of '{root}' have the same dotted name. Rename the keys that hold a dot.")
    return leaves


def structure(tree: Any) -> Any:
    return jax.tree.structure(tree, is_leaf=is_ragged)


def matches(name: str, pattern: str) -> bool:
    """Whether the pattern, which may hold `*`, is the name or a layer above it. A leading "params." is optional."""
    return any(
        candidate == pattern
        or fnmatch.fnmatchcase(candidate, pattern)
        or fnmatch.fnmatchcase(candidate, pattern + ".*")
        for candidate in (name, name.removeprefix("params."))
    )


def select(names: Iterable[str], patterns: str | Iterable[str], argument: str) -> set[str]:
    """The names that match any pattern. A pattern that matches nothing is a mistake."""
    names = list(names)
    chosen = set()
    for pattern in as_names(patterns):
        found = {name for name in names if matches(name, pattern)}
        if not found:
            raise ValueError(f"{argument} names '{pattern}', but there is no such parameter. {suggest(pattern, names)}")
        chosen |= found
    return chosen


def _simplify(node: Any) -> Any:
    """The tree in dicts, lists and tuples alone. Any other container becomes a dict of its fields."""
    if node is None or isinstance(node, int):
        return node
    if type(node) in (list, tuple):
        return type(node)(map(_simplify, node))
    if isinstance(node, Mapping):
        return {key: _simplify(child) for key, child in node.items()}
    children = jax.tree_util.tree_leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {jax.tree_util.keystr(path, simple=True): _simplify(child) for path, child in children}


def _outline(node: Any, names: list[str]) -> Any:
    if node is None or isinstance(node, int):
        if node is None:
            return node
        return names[node]
    if not isinstance(node, dict):
        return {type(node).__name__: [_outline(child, names) for child in node]}
    odd = [key for key in node if not isinstance(key, str | int)]
    if odd:
        raise TypeError(f"Only dicts with strings or integers for keys can be saved, but one has {odd[0]!r}.")
    return {"dict": [[key, _outline(child, names)] for key, child in node.items()]}


class Nesting:
    """How a tree's leaves nest, a Ragged counting as one.

    Attributes:
        names: a dotted name for each leaf, in the order in which JAX flattens the tree that `rebuild` makes.
        outline: the nesting, as JSON.
    """

    def __init__(self, tree: Any, root: str) -> None:
        self._structure = structure(tree)
        numbered = _simplify(self._structure.unflatten(range(self._structure.num_leaves)))
        by_number: dict[int, str] = {}
        taken = {"__metadata__"}
        for path, number in jax.tree_util.tree_leaves_with_path(numbered):
            name = jax.tree_util.keystr(path, simple=True, separator=".") or root
            while name in taken:  # Keys may hold dots.
                name += "_"
            taken.add(name)
            by_number[number] = name
        self._order = list(by_number)
        self.names = list(by_number.values())
        self.outline = _outline(numbered, [by_number[number] for number in sorted(by_number)])

    def flatten(self, tree: Any) -> dict[str, Any]:
        leaves = jax.tree.leaves(tree, is_leaf=is_ragged)
        return {name: leaves[number] for name, number in zip(self.names, self._order, strict=True)}

    def unflatten(self, leaves: Any) -> Any:
        """The tree in its own types again, from leaves in the order of `names`."""
        return self._structure.unflatten(leaf for _, leaf in sorted(zip(self._order, leaves, strict=True)))


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


class Weights:
    """A tree of weights as named NumPy arrays. A random key is held as its data."""

    def __init__(self, tree: Any) -> None:
        self._nesting = Nesting(tree, "params")
        self.arrays: dict[str, np.ndarray] = {}
        self._keys: dict[str, str] = {}
        for name, leaf in self._nesting.flatten(tree).items():
            if is_key(leaf):
                self._keys[name] = str(jax.random.key_impl(leaf))
                leaf = jax.random.key_data(leaf)
            if not (is_array(leaf) or isinstance(leaf, int | float | complex | np.generic)):
                raise TypeError(f"The weight '{name}' is {describe(leaf)}, but only arrays and numbers can be saved.")
            if isinstance(leaf, unstable.Tracer):
                raise TypeError(f"The weight '{name}' is being traced. Save it outside jit, grad and parallel_do.")
            self.arrays[name] = np.asarray(leaf)
            try:
                dtype_named(self.arrays[name].dtype.name)
            except ValueError as error:
                raise TypeError(f"The weight '{name}' cannot be saved: {error}.") from None

    @property
    def outline(self) -> Any:
        """How the arrays nest, as JSON."""
        return self._nesting.outline

    def tree_of(self, arrays: Any) -> Any:
        """The original tree, around other arrays."""
        return self._nesting.unflatten(_with_keys(dict(zip(self.arrays, arrays, strict=True)), self._keys).values())

    def pack(self) -> tuple[dict[str, Any], bytes]:
        return {"tree": self.outline, "random_keys": self._keys}, pack_arrays(self.arrays)


def _with_keys(arrays: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    return arrays | {name: jax.random.wrap_key_data(arrays[name], impl=kind) for name, kind in keys.items()}


def unpack_weights(description: dict[str, Any], data: bytes) -> Any:
    return rebuild(description["tree"], _with_keys(unpack_arrays(data), description["random_keys"]))


def stored_params(checkpoint: Contents) -> Any:
    """A checkpoint's parameters, in dicts, lists and tuples."""
    return rebuild(checkpoint.manifest["params_tree"], unpack_arrays(checkpoint.parts["params.safetensors"]))


def _is_key_type(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def shape_difference(arrays: Mapping[str, Any], like: Any) -> tuple[str, Any, Any] | None:
    """The first name whose shape differs between the arrays of a `Weights` and a tree, with the two shapes."""
    found = {name: list(x.shape) for name, x in arrays.items()}
    wanted = {}
    for name, x in Nesting(like, "params").flatten(like).items():
        wanted[name] = list(jax.eval_shape(jax.random.key_data, x).shape if _is_key_type(x) else x.shape)
    for name in sorted(found | wanted):
        if found.get(name) != wanted.get(name):
            return name, found.get(name, "absent"), wanted.get(name, "absent")
    return None


def filled_like(like: Any, arrays: Mapping[str, Any]) -> Any:
    """A tree of arrays or of their shapes, with the arrays of a `Weights` in place of its leaves."""
    nesting = Nesting(like, "params")
    leaves = []
    for name, x in nesting.flatten(like).items():
        if _is_key_type(x):
            kind = when_traced(jax.random.key_impl, x)
            leaves.append(jax.random.wrap_key_data(arrays[name], impl=kind))
        else:
            leaves.append(arrays[name])
    return nesting.unflatten(leaves)


def without_folders(text: str | os.PathLike[str]) -> str:
    """The last part of a path, and any other text as it is."""
    path = pathlib.PurePath(text)
    is_path = not isinstance(text, str) or path.is_absolute() or text.startswith(("~/", "./", "../"))
    is_path = is_path or (len(path.parts) > 1 and os.path.exists(text))
    if is_path and path.name:
        return path.name
    return os.fspath(text)


def plain_json(value: Any) -> Any:
    """Settings or scores for the record: no path of this machine, and null for what JSON cannot hold."""
    if isinstance(value, Mapping):
        return {str(key): plain_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_json(item) for item in value]
    if isinstance(value, str | os.PathLike):
        return without_folders(value)
    if hasattr(value, "tolist"):
        return plain_json(value.tolist())
    if isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return None


def real_arrays(result: Any) -> dict[str, np.ndarray]:
    """A result's arrays by name, without padding."""
    arrays = {}
    for name, x in Nesting(result, "result").flatten(result).items():
        if is_ragged(x):
            count = len(x)
            for level, offsets in enumerate(map(np.asarray, x.offsets)):
                arrays[f"{name}.offsets{level}"] = offsets[: count + 1]
                count = int(offsets[count])
            arrays[f"{name}.values"] = np.asarray(x.values)[:count]
        else:
            arrays[name] = np.asarray(x)
    return arrays


def has_nan(result: Any) -> bool:
    """Whether a result on the host holds NaN outside its padding."""
    return any(is_float(x) and np.isnan(x.astype(np.float64)).any() for x in real_arrays(result).values())


def first_difference(expected: dict[str, np.ndarray], found: dict[str, np.ndarray], tolerance: float) -> str | None:
    """How two results differ, if they do. Floats may differ by `tolerance`, as a share of the greatest."""
    for name, wanted in expected.items():
        got = found.get(name)
        if got is None or got.shape != wanted.shape:
            return f"'{name}' has the shape {None if got is None else list(got.shape)}, not {list(wanted.shape)}"
        if jnp.issubdtype(wanted.dtype, jnp.inexact):
            wanted = wanted.astype(np.complex128)
            got = got.astype(np.complex128)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            wrong = ~np.isclose(got, wanted, rtol=0, atol=tolerance * scale + 1e-6, equal_nan=True)
        else:
            wrong = got != wanted
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return f"'{name}' has {found[name][at]} at {list(at)}, not {expected[name][at]}"
    return None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Any


def hide_static(params: Any) -> Any:
    """The tree without its leaves that are no parameters, such as the functions and rates in an Equinox module."""

    def one(path: tuple[Any, ...], leaf: Any) -> Any:
        refuse_foreign(leaf, f"The parameter '{jax.tree_util.keystr(path, simple=True, separator='.')}'")
        is_attribute = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
        if is_array(leaf) or (isinstance(leaf, float) and not is_attribute):
            return leaf
        return _Static(leaf)

    return jax.tree_util.tree_map_with_path(one, params)


def show_static(params: Any) -> Any:
    """The reverse of `hide_static`."""
    return jax.tree.map(
        lambda x: x.value if isinstance(x, _Static) else x, params, is_leaf=lambda x: type(x) is _Static
    )


def copy_to_host(tree: Any) -> Any:
    """NumPy arrays that share no memory with the tree's. Random keys and other leaves keep their type."""

    def copied(leaf: Any) -> Any:
        if is_key(leaf):
            return jnp.copy(leaf)
        if is_array(leaf):
            return aligned_copy(np.asarray(leaf))
        return leaf

    return jax.tree.map(copied, tree)


def digest_of(tree: Any) -> str:
    """A SHA-256 digest, in hex, of the bytes and the arrays in a tree."""
    parts = (
        x if isinstance(x, bytes) else np.ascontiguousarray(x).reshape(-1).view(np.uint8).data
        for x in jax.tree.leaves(tree)
    )
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()
