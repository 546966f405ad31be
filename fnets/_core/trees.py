"""Dotted names for the leaves of a pytree, such as `fc1.w`, and the patterns that select them."""

import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any

import jax

from fnets.runtime import as_names, is_ragged, suggest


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


def with_leaves(tree: Any, replacements: Mapping[str, Any]) -> Any:
    """The tree with other values for the leaves that `replacements` names, as in `{"fc1.w": array}`."""
    leaves = named_leaves(tree)
    leaves.update(replacements)
    return structure(tree).unflatten(leaves.values())
