"""Replacing some leaves of a pytree by their dotted names."""

from collections.abc import Mapping
from typing import Any

from fnets._core import named_leaves, structure


def with_leaves(tree: Any, replacements: Mapping[str, Any]) -> Any:
    """The tree with other values for the leaves that `replacements` names, as in `{"fc1.w": array}`."""
    leaves = named_leaves(tree)
    leaves.update(replacements)
    return structure(tree).unflatten(leaves.values())
