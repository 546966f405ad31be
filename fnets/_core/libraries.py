"""What fnets must know of the trees that Linen, NNX and Equinox make. It imports none of them."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from fnets._core.arrays import is_array
from fnets._core.trees import named_leaves
from fnets.runtime import is_ragged, refuse_foreign


def _nnx() -> Any:
    """NNX, if the user has imported it."""
    return sys.modules.get("flax.nnx")


def _is_linen_variables(node: object) -> bool:
    return isinstance(node, Mapping) and isinstance(node.get("params"), Mapping)


def _flag_buffers(tree: Any, is_in_nnx_module: bool) -> Any:
    """The tree with True in place of each leaf that is state, and not a parameter."""
    nnx = _nnx()

    def is_special(node: object) -> bool:
        is_of_nnx = nnx is not None and isinstance(node, nnx.Variable | nnx.Module)
        return node is not tree and (is_of_nnx or is_ragged(node) or _is_linen_variables(node))

    def flag(path: tuple[Any, ...], node: Any) -> Any:
        if _is_linen_variables(tree) and path[0].key != "params" and isinstance(tree[path[0].key], Mapping):
            return jax.tree.map(lambda _: True, node, is_leaf=is_ragged)
        if is_special(node) and not is_ragged(node):
            return _flag_buffers(node, is_in_nnx_module)
        return is_in_nnx_module

    if nnx is not None and isinstance(tree, nnx.Variable):
        return jax.tree.map(lambda _: not isinstance(tree, nnx.Param), tree)
    if nnx is not None and isinstance(tree, nnx.Module):
        is_in_nnx_module = True
    return jax.tree_util.tree_map_with_path(flag, tree, is_leaf=is_special)


def buffer_names(params: Any) -> set[str]:
    """The leaves that are state, such as a batch norm's statistics, and so are never trained.

    In Linen they are the leaves of any collection other than "params". In NNX they are the leaves outside `nnx.Param`.
    """
    flags = jax.tree.leaves(_flag_buffers(params, is_in_nnx_module=False))
    return {name for name, is_buffer in zip(named_leaves(params), flags, strict=True) if is_buffer}


def _map_nnx(function: Callable[[Any], Any], tree: Any, kind: type) -> Any:
    """The tree in new containers, with `function` of each node of this kind."""

    def mapped(node: Any) -> Any:
        if isinstance(node, kind):
            return function(node)
        return node

    return jax.tree.map(mapped, tree, is_leaf=lambda node: isinstance(node, kind) or is_ragged(node))


def _nnx_nodes(tree: Any, kind: type) -> list[Any]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind) or is_ragged(node))
    return [node for node in nodes if isinstance(node, kind)]


def _in_new_containers(tree: Any) -> Any:
    """The same leaves. NNX lets a module count its random draws only within the trace that made the module."""
    return jax.tree.map(lambda leaf: leaf, tree, is_leaf=is_ragged)


def with_new_draws(tree: Any, key: jax.Array) -> Any:
    """The tree in new containers, in which each random stream of NNX depends on this key."""
    nnx = _nnx()
    if nnx is None or not _nnx_nodes(tree, nnx.RngKey):
        return tree
    bits = jax.random.bits(key, dtype=np.uint32)

    def fold(stream: jax.Array) -> jax.Array:
        folded = jax.vmap(jax.random.fold_in, (0, None))(stream.reshape(-1), bits)
        return folded.reshape(stream.shape)

    return _map_nnx(lambda variable: jax.tree.map(fold, variable), tree, nnx.RngKey)


def draw_counters(tree: Any) -> list[Any]:
    """The arrays in which NNX counts the draws from each stream. A draw puts a new array in its counter's place."""
    nnx = _nnx()
    if nnx is None:
        return []
    return jax.tree.leaves(_nnx_nodes(tree, nnx.RngCount))


def has_drawn(tree: Any, counters: list[Any]) -> bool:
    """Whether an NNX module in the tree has drawn random numbers since `draw_counters` gave these `counters`."""
    return any(map(operator.is_not, counters, draw_counters(tree)))


def with_nnx_attributes(tree: Any, **attributes: bool) -> Any:
    """The tree in new containers, in which each NNX layer that has one of these attributes has this value for it."""
    nnx = _nnx()
    if nnx is None:
        return tree
    tree = _in_new_containers(tree)
    for module in _nnx_nodes(tree, nnx.Module):
        module.set_attributes(**attributes, raise_if_not_found=False)
    return tree


def without_dropout(tree: Any) -> Any:
    """The tree in new containers, in which no layer of NNX drops out."""
    return with_nnx_attributes(tree, deterministic=True)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    value: Any


def hide_static(params: Any) -> Any:
    """The tree without its leaves that are no parameters, such as the functions and rates in an Equinox module."""

    def hidden(path: tuple[Any, ...], leaf: Any) -> Any:
        refuse_foreign(leaf, f"The parameter '{jax.tree_util.keystr(path, simple=True, separator='.')}'")
        is_attribute = bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)
        if is_array(leaf) or (isinstance(leaf, float) and not is_attribute):
            return leaf
        return _Static(leaf)

    return jax.tree_util.tree_map_with_path(hidden, params)


def show_static(params: Any) -> Any:
    """The reverse of `hide_static`."""

    def shown(leaf: Any) -> Any:
        if isinstance(leaf, _Static):
            return leaf.value
        return leaf

    return jax.tree.map(shown, params, is_leaf=lambda node: isinstance(node, _Static))
