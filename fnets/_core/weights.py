"""A pytree of weights as JSON and named arrays, the form in which artifacts and checkpoints store it."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core.arrays import is_array
from fnets._core.compat import unstable
from fnets._core.tracing import when_traced
from fnets._core.trees import structure
from fnets.runtime import Contents, aligned_copy, describe, dtype_named, is_ragged, pack_arrays, rebuild, unpack_arrays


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
    if node is None:
        return None
    if isinstance(node, int):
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


def _is_key_type(x: Any) -> bool:
    return jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_key(x: Any) -> bool:
    return isinstance(x, jax.Array) and _is_key_type(x)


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
            if not (is_array(leaf) or isinstance(leaf, int | float | complex)):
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
        by_name = dict(zip(self.arrays, arrays, strict=True))
        return self._nesting.unflatten(_with_keys(by_name, self._keys).values())

    def pack(self) -> tuple[dict[str, Any], bytes]:
        return {"tree": self.outline, "random_keys": self._keys}, pack_arrays(self.arrays)


def _with_keys(arrays: dict[str, Any], keys: dict[str, str]) -> dict[str, Any]:
    return arrays | {name: jax.random.wrap_key_data(arrays[name], impl=kind) for name, kind in keys.items()}


def unpack_weights(description: dict[str, Any], data: bytes) -> Any:
    return rebuild(description["tree"], _with_keys(unpack_arrays(data), description["random_keys"]))


def stored_params(checkpoint: Contents) -> Any:
    """A checkpoint's parameters, in dicts, lists and tuples."""
    return rebuild(checkpoint.manifest["params_tree"], unpack_arrays(checkpoint.parts["params.safetensors"]))


def shape_difference(arrays: Mapping[str, Any], like: Any) -> tuple[str, Any, Any] | None:
    """The first name whose shape differs between the arrays of a `Weights` and a tree, with the two shapes."""
    found = {name: list(x.shape) for name, x in arrays.items()}
    wanted = {}
    for name, x in Nesting(like, "params").flatten(like).items():
        if _is_key_type(x):
            x = jax.eval_shape(jax.random.key_data, x)
        wanted[name] = list(x.shape)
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


def copy_to_host(tree: Any) -> Any:
    """NumPy arrays that share no memory with the tree's. Random keys and other leaves keep their type."""

    def copied(leaf: Any) -> Any:
        if is_key(leaf):
            return jnp.copy(leaf)
        if is_array(leaf):
            return aligned_copy(np.asarray(leaf))
        return leaf

    return jax.tree.map(copied, tree)
