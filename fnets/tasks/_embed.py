"""The task of giving each text a vector."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fnets.data import Dataset
from fnets.tasks._base import Task


class Embed(Task):
    """No labels, but a vector `[width]` for each text. It is not trained, but comes with a pretrained encoder."""

    name = "embed"
    methods = ("embed",)

    def __init__(self, width: int) -> None:
        self.width = width

    @classmethod
    def learn(cls, data: Dataset) -> Self:
        raise ValueError("The task 'embed' has no loss. Take an encoder's embeddings from fnets.pretrained.")

    @property
    def options(self) -> dict[str, Any]:
        return {"width": self.width}

    @property
    def classes(self) -> None:
        return None

    def conform(self, data: Dataset, remedy: str | None = None) -> Dataset:
        raise ValueError(
            "The model's task is 'embed', so it has no labels to compare or to train. To give it a head, call "
            "fit(fnets.models.Encoder.from_pretrained(name), data)."
        )

    def finish(self, outputs: jax.Array, temperature: jax.Array) -> jax.Array:
        return outputs.astype(jnp.float32)

    def records(self, values: Sequence[Any], scores: np.ndarray) -> list[dict[str, Any]]:
        return [{"embedding": vector} for vector in scores.tolist()]

    def fields(self, record: dict[str, Any]) -> list[str]:
        return [f"{x:.8f}" for x in record["embedding"]]

    def headings(self) -> list[str]:
        return list(map(str, range(self.width)))
