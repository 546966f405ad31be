"""Ranking passages for a query, by a model of pairs or by one that embeds."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fnets.runtime.batches import join_examples
from fnets.runtime.calling import expect_count
from fnets.runtime.encoding import encode_examples, with_prompt
from fnets.runtime.inputs import Mark, collecting_marks
from fnets.runtime.messages import describe, show, show_all
from fnets.runtime.outputs import EmbeddingOutput, NotFinite, cosines, positive_label
from fnets.runtime.queries import Query
from fnets.runtime.tokenizing import check_texts


class Ranked(NamedTuple):
    """A passage, with its index among the passages that were given, and its score."""

    index: int  # type: ignore[assignment]
    score: float
    text: str


def can_rank(model: Any) -> bool:
    """Whether the model embeds, or reads pairs."""
    return bool(model.output.compares or (len(model.inputs) == 2 and not model.output.per_token))


def _ranked(scores: np.ndarray, passages: list[str], top: int | None) -> list[Ranked]:
    best = np.argsort(-scores, kind="stable")[:top]
    return [Ranked(number, float(scores[number]), passages[number]) for number in best.tolist()]


def _query_of_pairs(model: Any, query: str, passages: list[str], top: int | None, label: str | None) -> Query:
    if label is None:
        label = positive_label(model.labels)
    if model.labels and label not in model.labels:
        raise ValueError(
            f"This model gives labels, so rank needs the one that a good passage has, but got {show(label)}. Give "
            f"label= one of {show_all(model.labels, 10)}."
        )
    with collecting_marks() as marks:
        encoded = model.encode([(query, passage) for passage in passages])

    def finish(scores: Any) -> list[Ranked]:
        with collecting_marks(marks):
            model.review(encoded, scores)
        if model.labels:
            return _ranked(scores[:, model.labels.index(label)], passages, top)
        if not isinstance(scores, np.ndarray) or scores.ndim > 1:
            raise TypeError("rank needs one score for each pair, but this model gives several. Call predict, and sort.")
        return _ranked(scores, passages, top)

    return Query(encoded, marks, finish)


def _encoded_with_query(model: Any, query: str, passages: list[str]) -> tuple[Any, list[Mark]]:
    """The passages and then the query, each with its prompt."""
    with collecting_marks() as marks:
        (documents,) = encode_examples(with_prompt(model.inputs, "document"), passages, 0)
    with collecting_marks() as query_marks:
        (queries,) = encode_examples(with_prompt(model.inputs, "query"), [query], len(passages))
    marks += [mark._replace(examples=[len(passages)]) for mark in query_marks]
    return join_examples([documents, queries], [len(passages), 1]), marks


def _query_of_vectors(model: Any, query: str, passages: list[str], top: int | None) -> Query:
    texts, marks = _encoded_with_query(model, query, passages)

    def finish(vectors: np.ndarray) -> list[Ranked]:
        try:
            with collecting_marks(marks):
                model.review((texts,), vectors)
        except NotFinite as error:
            if error.example == len(passages):
                raise NotFinite(error.example, "the query") from None
            raise NotFinite(error.example, f"passage {error.example} (from 0)") from None
        documents, queries = np.split(vectors, [-1])
        if isinstance(model.output, EmbeddingOutput):
            return _ranked(model.output.similarities(documents, queries), passages, top)
        return _ranked(cosines(documents, queries), passages, top)

    return Query((texts,), marks, finish)


def ranking_query(model: Any, query: str, passages: Iterable[str], top: int | None, label: str | None) -> Query:
    """`HostModel.rank` in two halves. Its examples are the passages and then, if the model embeds, the query."""
    if not isinstance(query, str):
        raise TypeError(f"rank takes one query and then the passages, but got {describe(query)} first. Pass a string.")
    check_texts(passages)
    passages = list(passages)
    if top is not None:
        top = expect_count(top, "rank", "'top'")
    if label is not None and not model.labels:
        raise ValueError("This model has no labels. Leave label out.")
    if not can_rank(model):
        raise TypeError(
            f"This model's task is {model.task!r}, and it reads no pairs, so it cannot rank. Use a model that embeds, "
            "or a reranker such as 'cross-encoder/ms-marco-MiniLM-L6-v2'."
        )
    if model.output.compares:
        return _query_of_vectors(model, query, passages, top)
    return _query_of_pairs(model, query, passages, top, label)
