"""What a stored file records of a run: settings and scores as plain JSON, and digests of arrays."""

import hashlib
import math
import os
import pathlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np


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


def digest_of(tree: Any) -> str:
    """A SHA-256 digest, in hex, of the bytes and the arrays in a tree."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if not isinstance(leaf, bytes):
            leaf = np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data
        digest.update(hashlib.sha256(leaf).digest())
    return digest.hexdigest()
