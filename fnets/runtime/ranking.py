"""Ranking passages for a query, by a model of pairs or by one that embeds."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fnets.runtime.calling import expect_count
from fnets.runtime.encoding import has_prompts
from fnets.runtime.messages import describe, show, show_all
from fnets.runtime.outputs import EmbeddingOutput, NotFinite, cosines, positive_label
from fnets.runtime.tokenizing import check_texts


class Ranked(NamedTuple):
    """A passage, with its place among those that were given, from 0, and its score."""

    index: int  # type: ignore[assignment]
    score: float
    text: str


def _pair_scores(model: Any, query: str, passages: list[str], label: str | None) -> np.ndarray:
    if label is None:
        label = positive_label(model.labels)
    if model.labels and label not in model.labels:
        raise ValueError(
            f"This model gives labels, so rank needs the one that a good passage has, but got {show(label)}. Give "
            f"label= one of {show_all(model.labels, 10)}."
        )
    scores = model.scores([(query, passage) for passage in passages])
    if model.labels:
        return scores[:, model.labels.index(label)]
    if not isinstance(scores, np.ndarray) or scores.ndim > 1:
        raise TypeError("rank needs one score for each pair, but this model gives several. Call predict, and sort.")
    return scores


def _vectors(model: Any, query: str, passages: list[str]) -> np.ndarray:
    """The vectors of the passages, and then the query's vector."""
    if not has_prompts(model.inputs):
        return model.scores([*passages, query])
    documents = model.embed(passages, prompt="document")
    try:
        return np.concatenate([documents, model.embed([query], prompt="query")])
    except NotFinite:
        raise NotFinite(len(passages)) from None


def _similarities(model: Any, query: str, passages: list[str]) -> np.ndarray:
    try:
        documents, queries = np.split(_vectors(model, query, passages), [-1])
    except NotFinite as error:
        if error.example == len(passages):
            raise NotFinite(error.example, "the query") from None
        raise NotFinite(error.example, f"passage {error.example} (from 0)") from None
    if isinstance(model.output, EmbeddingOutput):
        return model.output.similarities(documents, queries)
    return cosines(documents, queries)


def rank(model: Any, query: str, passages: Iterable[str], top: int | None, label: str | None) -> list[Ranked]:
    if not isinstance(query, str):
        raise TypeError(f"rank takes one query and then the passages, but got {describe(query)} first. Pass a string.")
    check_texts(passages)
    passages = list(passages)
    top = None if top is None else expect_count(top, "rank", "'top'")
    if label is not None and not model.labels:
        raise ValueError("This model has no labels. Leave label out.")
    if model.output.compares:
        scores = _similarities(model, query, passages)
    elif len(model.inputs) == 2 and not model.output.per_token:
        scores = _pair_scores(model, query, passages, label)
    else:
        raise TypeError(
            f"This model's task is {model.task!r}, and it reads no pairs, so it cannot rank. Use a model that embeds, "
            "or a reranker such as 'cross-encoder/ms-marco-MiniLM-L6-v2'."
        )
    return [Ranked(n, float(scores[n]), passages[n]) for n in np.argsort(-scores, kind="stable")[:top].tolist()]
