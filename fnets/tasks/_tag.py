"""The task of giving each word a tag."""

import collections
import copy
import itertools
import operator
from collections.abc import Sequence
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from fnets import ops
from fnets._core import Ragged, is_array, widen
from fnets._examples import Dataset, first_with_label, forms_of, label_counts
from fnets.runtime import (
    IGNORED_TAG,
    TagOutput,
    Words,
    allowed_moves,
    count_of,
    is_ragged,
    offsets_of,
    parse_in_scheme,
    possible_schemes,
    scheme_breaches,
    show_all,
    spans_of_tags,
    warn_the_caller,
)
from fnets.tasks._base import LabelTask, describe_logits
from fnets.tasks._finite import refuse_logits_not_finite
from fnets.tasks._report import Report, scores_of_counts

_FORBIDDEN = -1e9  # Finite, so that Viterbi's differences are never NaN.


def _has_ignored(data: Dataset) -> bool:
    return any(IGNORED_TAG in tags for tags in data.labels)


def _count_in_each(flags: Ragged) -> Any:
    """float32 `[sentences]`: how many of each sentence's flags are set."""
    return ops.sequence_pool(flags.map(lambda flag: flag.astype(jnp.float32)), "sum")


class Tag(LabelTask, TagOutput):
    """A tag for each word or frame. A module returns a Ragged of logits `[labels]`, or what `layers.CRF` makes of that.

    Args:
        scheme: how the tags mark spans, such as "IOB2". By default the loosest that their names allow.
        confidence: the scores are a dict of the `tags` and of each word's `probabilities` `[labels]`.
        partial: some training words have the tag -100, and count for nothing. With a CRF, that doubles the loss's cost.
    """

    name = "tag"
    input = Words
    default_model = "tagger"
    forms = ("per word",)

    def __init__(
        self, labels: Sequence[str], scheme: str | None = None, confidence: bool = False, partial: bool = False
    ) -> None:
        super().__init__(labels, scheme, confidence)
        self.partial = partial

    def with_span_confidence(self) -> Self:
        """The task whose scores hold each word's probabilities beside its tag."""
        task = copy.copy(self)
        task.confidence = True
        return task

    @classmethod
    def learn(cls, data: Dataset) -> Self:
        labels = cls._labels_of(data)
        found = {name: scheme_breaches(data.labels, name) for name in possible_schemes(label_counts(data))}
        scheme = min(found, key=lambda name: len(found[name]))
        broken = found[scheme]
        if broken:
            warn_the_caller(
                f"The tags follow the scheme {scheme}, except in {count_of(len(set(broken)), 'sentence')}, first at "
                f"{data.origin(broken[0])}. Those are trained on as they are, but every prediction keeps to {scheme}."
            )
        return cls(labels, scheme, partial=_has_ignored(data))

    def grown(self, data: Dataset) -> Self:
        task = super().grown(data)
        task.partial = _has_ignored(data)
        return task

    def _forgotten(self, names: set[str]) -> list[str]:
        """The tags of the types that no span has. "B-LOC" alone is enough to keep "I-LOC"."""
        kinds = {parse_in_scheme(name, self.scheme).kind for name in names}
        return [label for label in self.labels if parse_in_scheme(label, self.scheme).kind not in kinds]

    def _on_unknown_labels(self, data: Dataset, unknown: set[str], training: bool) -> None:
        if training:
            super()._on_unknown_labels(data, unknown, training)
            return
        counts = label_counts(data)
        warn_the_caller(
            f"The training data never had {show_all(sorted(unknown), 5)}, the tag of "
            f"{count_of(sum(counts[tag] for tag in unknown), 'word')} here, first in the sentence at "
            f"{first_with_label(data, unknown)[1]}. Each counts as a miss."
        )

    def targets(self, data: Dataset) -> Ragged:
        """The number of each word's tag, or -1 if it is ignored."""
        if not self.partial and IGNORED_TAG not in self.label_numbers and _has_ignored(data):
            raise ValueError(
                f"The sentence at {first_with_label(data, [IGNORED_TAG])[1]} has the tag {IGNORED_TAG}. To ignore such "
                "words, give the task as Tag(labels, partial=True)."
            )
        numbers = self.label_numbers
        if self.partial:
            numbers = numbers | {IGNORED_TAG: -1}
        values = np.fromiter((numbers[tag] for tags in data.labels for tag in tags), np.int32)
        return Ragged.from_offsets(values, offsets_of(np.fromiter(map(len, data.labels), np.int32)))

    def strata(self, targets: Ragged) -> np.ndarray:
        """Each sentence's rarest tag, by rank."""
        offsets = targets.offsets[0]
        tags = np.asarray(targets.values)[: offsets[-1]] % (len(self.labels) + 1)
        ranks = np.argsort(np.argsort(np.bincount(tags), kind="stable"))[tags]
        strata = np.full(len(targets), len(self.labels))
        np.minimum.at(strata, np.repeat(np.arange(len(targets)), np.diff(offsets)), ranks)
        return strata

    def check_outputs(self, outputs: Any, examples: int) -> None:
        tags = len(self.labels)
        logits = outputs
        w = None
        if isinstance(outputs, tuple) and len(outputs) == 2:
            logits, w = outputs
        logits_fit = is_ragged(logits) and (logits.levels, logits.row_shape) == (1, (tags,))
        moves_fit = w is None or (is_array(w) and w.shape == (tags + 2, tags))
        if not logits_fit or not moves_fit:
            found = describe_logits(logits)
            raise ValueError(
                f"These examples have a tag for each word, so the model must return a Ragged of one level with "
                f"{tags} logits for each word, or what layers.CRF makes of that, but returned {found}. Use the model "
                "Tagger, or pool each word's ids with ops.sequence_pool and end with Dense(self.classes)."
            )

    def loss(self, outputs: Any, targets: Ragged) -> jax.Array | Ragged:
        if not self.partial:
            return self._whole_loss(outputs, targets)
        tags = targets.map(lambda tag: jnp.maximum(tag, 0))
        loss: Any = self._whole_loss(outputs, tags)
        if is_ragged(outputs):
            return cast(Ragged, loss.map(lambda x, tag: jnp.where(tag < 0, 0, x), targets))

        def agreeing(logits: jax.Array, tag: jax.Array) -> jax.Array:
            is_open = (tag[:, None] < 0) | (tag[:, None] == np.arange(len(self.labels), dtype=np.int32)[None])
            return jnp.where(is_open, logits, _FORBIDDEN)

        # What remains is the log of the share of all paths that agree with the tags that are given.
        logits, w = outputs
        agreeing_logits = logits.map(widen).map(agreeing, targets)
        return cast(jax.Array, loss - self._whole_loss((agreeing_logits, w), tags))

    def _whole_loss(self, outputs: Any, targets: Ragged) -> jax.Array | Ragged:
        weights = self._weights
        if is_ragged(outputs):
            loss = ops.cross_entropy(outputs, targets)
            if weights is None:
                return loss
            return loss.map(lambda x, tag: x * jnp.asarray(weights, x.dtype)[tag], targets)
        if weights is not None:
            raise ValueError("class_weights cannot apply to a CRF, whose loss is for whole sentences. Leave it out.")
        return ops.linear_chain_crf(outputs[0], targets, outputs[1])

    def training_metrics(self, outputs: Any, targets: Ragged) -> dict[str, Any]:
        is_right = self._best(outputs) == targets
        if not self.partial:
            return {"accuracy": is_right}
        is_given = targets >= 0
        hits = _count_in_each(is_right)
        words = _count_in_each(is_given)
        return {"accuracy": jnp.asarray(hits) / jnp.maximum(jnp.asarray(words), 1)}

    def _as_crf(self, outputs: Any) -> tuple[Ragged, jax.Array | None]:
        """The logits, and scores of the moves that keep to the scheme. The scores are None if all moves are equal."""
        allowed = allowed_moves(self.labels, self.scheme)
        if is_ragged(outputs) and allowed.all():
            return outputs, None
        if is_ragged(outputs):
            outputs = (outputs, np.zeros(allowed.shape, np.float32))
        logits, w = outputs
        return logits, jnp.where(allowed, widen(w), _FORBIDDEN)

    def _best(self, outputs: Any) -> Ragged:
        logits, w = self._as_crf(outputs)
        if w is None:
            return logits.map(lambda x: x.argmax(1).astype(jnp.int32))
        return ops.crf_decoding(logits, w)

    def finish(self, outputs: Any, temperature: jax.Array) -> Ragged | dict[str, Ragged]:
        logits, w = self._as_crf(outputs)
        refuse_logits_not_finite(logits, w)
        tags = self._best(outputs)
        if not self.confidence:
            return tags
        logits = logits.map(widen)
        if w is None:
            return {"tags": tags, "probabilities": logits.map(jax.nn.softmax)}
        return {"tags": tags, "probabilities": ops.crf_marginals(logits, w)}

    def report(self, scores: Any, data: Dataset) -> Report:
        correct = collections.Counter[str]()
        predicted = collections.Counter[str]()
        expected = collections.Counter[str]()
        right_words = 0
        words = 0
        for answer, label in zip(self.decode(scores), data.labels, strict=True):
            kept = [tag != IGNORED_TAG for tag in label]
            predicted_tags = list(itertools.compress(answer, kept))
            expected_tags = list(itertools.compress(label, kept))
            predicted_spans = set(spans_of_tags(predicted_tags, self.scheme))
            expected_spans = set(spans_of_tags(expected_tags, self.scheme))
            correct.update(kind for kind, _, _ in predicted_spans & expected_spans)
            predicted.update(kind for kind, _, _ in predicted_spans)
            expected.update(kind for kind, _, _ in expected_spans)
            right_words += sum(map(operator.eq, predicted_tags, expected_tags))
            words += len(expected_tags)
        accuracy = right_words / max(words, 1)
        if self._are_numbers and "vectors" not in forms_of(data):
            return Report(len(data), accuracy)
        overall = scores_of_counts(correct.total(), predicted.total(), expected.total())
        kinds = sorted(predicted | expected)
        by_label = {kind: scores_of_counts(correct[kind], predicted[kind], expected[kind]) for kind in kinds}
        return Report(len(data), accuracy, overall.precision, overall.recall, overall.f1, by_label=by_label)

    def merit(self, report: Report) -> list[float]:
        if report.f1 is None:
            return [report.accuracy or 0.0, 0.0]
        return super().merit(report)
