"""Vectors as answers, and how alike two of them are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fnets.runtime.messages import show, show_all
from fnets.runtime.outputs.base import Output


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """Each row scaled to length 1, as `unit_length` does on a device."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The cosine of each row of `a` with the same row of `b`, or with the only row of `b`."""
    return (unit_rows(a) * unit_rows(b)).sum(-1)


# Like `cosines`, by the names that Sentence Transformers gives them. The greater, the more alike.
SIMILARITIES = {
    "cosine": cosines,
    "dot": lambda a, b: (a * b).sum(-1),
    "euclidean": lambda a, b: -np.linalg.norm(a - b, axis=-1),
    "manhattan": lambda a, b: -np.abs(a - b).sum(-1),
}


class EmbeddingOutput(Output):
    """A vector `[width]` for each text. `fnets.tasks.Embed` has the arguments."""

    name = "embed"
    label_form = "numbers"
    methods = ("embed", "rank")
    compares = True

    def __init__(self, width: int, similarity: str = "cosine") -> None:
        if similarity not in SIMILARITIES:
            raise ValueError(f"similarity must be one of {show_all(list(SIMILARITIES))}, but got {show(similarity)}.")
        self.width = width
        self.similarity = similarity

    def similarities(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """`[texts]`: the similarity of each row of `a[texts, width]` to the same row of `b`, or to its only row."""
        return SIMILARITIES[self.similarity](a, b)

    @property
    def options(self) -> dict[str, Any]:
        if self.similarity == "cosine":
            return {"width": self.width}
        return {"width": self.width, "similarity": self.similarity}

    def records(self, values: Sequence[Any], scores: np.ndarray) -> list[dict[str, Any]]:
        return [{"embedding": vector} for vector in scores.tolist()]

    def fields(self, record: dict[str, Any]) -> list[str]:
        return [f"{x:.8f}" for x in record["embedding"]]

    def headings(self) -> list[str]:
        return list(map(str, range(self.width)))


class MatchOutput(EmbeddingOutput):
    """A vector of length 1 for each text, of whatever width the net gives."""

    name = "match"

    def headings(self) -> list[str]:
        return ["embedding"]

    def cells(self, record: dict[str, Any]) -> list[str]:
        return [f"[{', '.join(self.fields(record))}]"]
