"""The tasks of giving each text a vector, and of learning vectors that are close for texts that match."""

import collections
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import is_array, plain_json, unit_length
from fnets._engine import whole_batch
from fnets._examples import Dataset, checksums, forms_of, parse_targets, with_numbers
from fnets.runtime import SIMILARITIES, EmbeddingOutput, MatchOutput, count_of, describe, show, show_all, unit_rows
from fnets.tasks._base import Task
from fnets.tasks._regress import correlations, sample_points
from fnets.tasks._report import Report

_QUERIES_AT_ONCE = 1024


def _similarity_matrix(queries: np.ndarray, candidates: np.ndarray, similarity: str) -> np.ndarray:
    """`[queries, candidates]`. For the cosine, the vectors must have a length of 1."""
    if similarity in ("cosine", "dot"):
        return queries @ candidates.T
    return np.stack([SIMILARITIES[similarity](candidates, query[None]) for query in queries])


def _ranks_of_partners(vectors: np.ndarray, ids: np.ndarray, similarity: str) -> np.ndarray:
    """For each first text, its best partner's place from 1 among all different later texts. Ties count against it."""
    if similarity == "cosine":
        vectors = unit_rows(vectors)
    known, first, numbers = np.unique(ids[:, 1:], return_index=True, return_inverse=True)
    candidates = vectors[:, 1:].reshape(-1, vectors.shape[2])[first]
    partners = numbers.reshape(len(ids), -1)[:, 0]
    ranks = []
    for rows in np.split(np.arange(len(ids)), range(_QUERIES_AT_ONCE, len(ids), _QUERIES_AT_ONCE)):
        scores = _similarity_matrix(vectors[rows, 0], candidates, similarity)
        query, example = np.nonzero(ids[rows, :1] == ids[None, :, 0])
        is_right = np.zeros(scores.shape, bool)
        is_right[query, partners[example]] = True
        best = np.where(is_right, scores, -np.inf).max(1, keepdims=True)
        is_query_itself = known[None] == ids[rows, :1]
        is_ahead = (scores >= best) & ~is_right & ~is_query_itself
        ranks.append(1 + is_ahead.sum(1))
    return np.concatenate(ranks)


def _with_rivals(data: Dataset) -> Dataset:
    """The examples, after checking that pairs without scores leave some text a wrong partner to choose."""
    if data.label_form != "none" or not len(data):
        return data
    ids = checksums(data)
    candidates = set(ids[:, 1:].ravel().tolist())
    partners = collections.defaultdict(set)
    for query, partner in ids[:, :2].tolist():
        partners[query].add(partner)
    if all(candidates <= own | {query} for query, own in partners.items()):
        raise ValueError(
            f"From {data.origin(0)} on, every first text matches every later text, so no choice can be wrong. Give "
            "pairs with different partners, or a third text that does not match."
        )
    return data


class Embed(Task, EmbeddingOutput):
    """A vector `[width]` for each text. It is not trained, but comes with a pretrained encoder.

    It is evaluated on pairs. With scores, a report has the `pearson` and `spearman` of the similarities. Without,
    each first text looks for its partner among all later texts: `accuracy` is how often that is the nearest, and `mrr`
    the mean of one over its rank.

    Args:
        similarity: how vectors are compared: "cosine", "dot", or minus the "euclidean" or "manhattan" distance.
    """

    name = "embed"
    parse_label = staticmethod(parse_targets)

    @classmethod
    def learn(cls, data: Dataset) -> Self:
        raise ValueError(
            "The task 'embed' has no loss. Take an encoder's embeddings from fnets.pretrained, or train them on pairs "
            "with the task 'match'."
        )

    @property
    def classes(self) -> int | None:
        return None

    @classmethod
    def _pairs(cls, data: Dataset) -> Dataset:
        are_alike = len(set(forms_of(data))) == 1 and len(set(data.kinds.values())) == 1
        if len(data.kinds) < 2 or not are_alike:
            raise ValueError(
                f"The task {cls.name!r} takes pairs of texts, or of another one kind, and no labels but scores. These "
                f"examples have {show_all(list(data.kinds))}. Read them with task='match' and inputs=[first, second]."
            )
        if data.label_form == "none":
            return data
        data = with_numbers(data)
        if len(data.kinds) > 2 or isinstance(data.labels[0], list):
            raise ValueError(
                f"A score is for two texts, but the examples have {count_of(len(data.kinds), 'input')} and the label "
                f"{show(data.labels[0])}, from {data.origin(0)} on. Name two inputs and one label."
            )
        return data

    def conform(self, data: Dataset, *, training: bool = False) -> Dataset:
        if training:
            raise ValueError(
                "The model's task is 'embed', so it has no labels to compare or to train. To go on from its weights, "
                "give fit another task too, such as task='classify' or task='match'."
            )
        return _with_rivals(self._pairs(data))

    def finish(self, outputs: jax.Array, temperature: jax.Array) -> jax.Array:
        return outputs.astype(jnp.float32)

    def report(self, scores: np.ndarray, data: Dataset) -> Report:
        if data.label_form == "none":
            ranks = _ranks_of_partners(scores, checksums(data), self.similarity)
            return Report(
                len(data), accuracy=float((ranks == 1).mean()), other_metrics={"mrr": float((1 / ranks).mean())}
            )
        found = self.similarities(scores[:, 0], scores[:, 1])
        expected = np.array(list(data.labels), np.float64)
        points = sample_points(expected[:, None], self._as_scores(found)[:, None])
        metrics = plain_json(correlations(found, expected))
        return Report(len(data), other_metrics=metrics, by_target={"score": metrics}, points=points)

    def _as_scores(self, found: np.ndarray) -> np.ndarray:
        """Cosines in the units of the scores, where those are known."""
        return found


class Match(Embed, MatchOutput):
    """Vectors of length 1 that are close for texts that match. A module returns `[texts, width]`.

    Pairs with no label all match. Each first text must then pick its partner from the later texts of the whole batch,
    on all devices, and any third or later input holds texts that do not match. A text that also matches it in the
    batch, or equals it, is not counted as wrong. For pairs with scores, the loss is the squared error of the cosine.

    Args:
        width: of the vectors of a module that takes it as its `classes`.
        score_range: the scores that stand for the cosines 0 and 1. None for pairs with no label.
        scale: what the cosines are multiplied by, to make the logits of that choice.
    """

    name = "match"
    default_model = "bow"

    def __init__(self, width: int = 128, score_range: Sequence[float] | None = None, scale: float = 20.0) -> None:
        super().__init__(width)
        is_range = score_range is None or (len(score_range) == 2 and score_range[0] < score_range[1])
        if not 0 < scale < math.inf or not is_range:
            raise ValueError(
                f"Match needs a scale above 0 and a score_range (low, high), but got {scale!r} and {score_range!r}."
            )
        self.score_range = None if score_range is None else list(map(float, score_range))
        self.scale = float(scale)

    @classmethod
    def learn(cls, data: Dataset) -> Self:
        data = cls._pairs(data)
        if data.label_form == "none":
            return cls()
        if min(data.labels) == max(data.labels):
            raise ValueError(f"Every score is {show(data.labels[0])}. If all pairs match, leave that column out.")
        return cls(score_range=(min(data.labels), max(data.labels)))

    @property
    def options(self) -> dict[str, Any]:
        return {"width": self.width, "score_range": self.score_range, "scale": self.scale}

    @property
    def classes(self) -> int:
        return self.width

    def conform(self, data: Dataset, *, training: bool = False) -> Dataset:
        data = self._pairs(data)
        if training and (data.label_form == "none") != (self.score_range is None):
            wanted = "with no label" if self.score_range is None else "with scores"
            raise ValueError(
                f"This task trains on pairs {wanted}, which these are not. Give such pairs, or a new task."
            )
        return _with_rivals(data)

    def check_batch_size(self, examples: int, targets: np.ndarray) -> None:
        if examples == 1 and self.score_range is None and targets.shape[1] == 2:
            raise ValueError(
                "Each text learns to tell its partner from the other partners in its batch, so a batch of one pair "
                "teaches nothing. Give a larger batch_size, or a third text that does not match."
            )

    def targets(self, data: Dataset) -> np.ndarray:
        if self.score_range is None:
            return checksums(data)
        low, high = self.score_range
        scores = np.array(list(data.labels))
        return ((scores - low) / (high - low)).astype(np.float32)

    def check_outputs(self, outputs: Any, examples: int) -> None:
        if not is_array(outputs) or outputs.ndim != 2 or outputs.shape[0] != examples:
            raise ValueError(
                f"The model must return a vector for each text, [{examples}, width] for {examples} texts, but "
                f"returned {describe(outputs)}. Pool over the tokens."
            )

    def loss(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        vectors = unit_length(outputs.astype(jnp.float32))
        if self.score_range is not None:
            return jnp.square((vectors[:, 0] * vectors[:, 1]).sum(1) - targets)
        (candidates, ids), real, own = whole_batch((vectors[:, 1:], targets))
        logits = self.scale * jnp.einsum("qd,nsd->qns", vectors[:, 0], candidates)
        query = targets[:, :1, None]
        partner = targets[:, 1:2, None]
        is_partner = jnp.arange(logits.shape[2]) == 0
        also_matches = (ids[None, :, 1:] == partner) | (is_partner[None, None] & (ids[None, :, :1] == query))
        is_wrong = real[None, :, None] & ~also_matches & (ids[None, :, 1:] != query)
        right = jnp.take_along_axis(logits[:, :, 0], own[:, None], 1)
        wrong = jnp.where(is_wrong, logits, -jnp.inf).reshape(len(own), -1)
        return jax.nn.logsumexp(jnp.concatenate([right, wrong], 1), 1) - right[:, 0]

    def finish(self, outputs: jax.Array, temperature: jax.Array) -> jax.Array:
        return unit_length(outputs.astype(jnp.float32))

    def _as_scores(self, found: np.ndarray) -> np.ndarray:
        if self.score_range is None:
            return found
        low, high = self.score_range
        return low + found * (high - low)

    def merit(self, report: Report) -> list[float]:
        return [report.other_metrics.get("mrr") or report.other_metrics.get("spearman") or 0.0]
