"""The task "generate" of a pretrained language model: on pairs, on conversations or on plain texts."""

import copy
import itertools
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from fnets._core import Ragged, plain_json
from fnets._examples import Dataset, forms_of, parse_tokens, with_tokens
from fnets.runtime import (
    Continuation,
    LanguageInput,
    LanguageOutput,
    ScoringRequest,
    as_requests,
    each_sequence,
    joined_ids,
    offsets_of,
)
from fnets.tasks._base import Task
from fnets.tasks._references import sequence_report
from fnets.tasks._report import Report

_MOST_LOSS = 700  # Its exponential is still a float.


def _each_example(targets: Ragged) -> list[list[np.ndarray]]:
    stretches = each_sequence(targets)
    return [stretches[start:stop] for start, stop in itertools.pairwise(targets.offsets[0].tolist())]


def _after_prompt(stretches: list[np.ndarray]) -> Continuation:
    """All stretches but the first, of which every second is scored."""
    lengths = list(map(len, stretches[1:]))
    is_scored = np.arange(len(lengths)) % 2 == 0
    return Continuation(np.concatenate(stretches[1:]), np.repeat(is_scored, lengths))


class LanguageTask(LanguageOutput, Task):
    """What a `LanguageModel`'s recipe puts in place of `Generate`. It takes the arguments of `LanguageOutput`.

    The loss is on each pair's target, on the assistant's turns of a conversation, or on all of a plain text, and on
    the end token after each.
    """

    input: LanguageInput
    parse_label = staticmethod(parse_tokens)
    searches = True

    @property
    def classes(self) -> None:
        return None

    def conform(self, data: Dataset, *, training: bool = False) -> Dataset:
        if forms_of(data) not in (["text"], ["messages"]) or set(data.kinds.values()) - {None, "text", self.input.name}:
            raise ValueError(
                "A language model reads one text or one list of messages for each example, but these examples have "
                "other inputs. Name the column of prompts with text= (--text), which also joins several."
            )
        if data.label_form != "none":
            return with_tokens(data)
        if self.input.has_encoder and forms_of(data) == ["text"]:
            raise ValueError("This model has an encoder, so it learns from pairs. Give each text a target.")
        return data

    def _stretches(self, data: Dataset) -> list[list[np.ndarray]]:
        def where(number: int) -> str:
            return f"The example at {data.origin(number)}"

        if forms_of(data) == ["messages"]:
            return [self.input.conversation_ids(*example, where(number)) for number, example in enumerate(data)]
        if data.label_form == "none":
            pairs = self.input.continued([""] * len(data), [[text] for text in data.texts], where, end=True)
        else:
            pairs = self.input.continued(data.texts, [[target] for target in data.labels], where, end=True)
        return [[prompt, *following] for prompt, following in pairs]

    def targets(self, data: Dataset) -> Ragged:
        """Each example's ids in stretches, of which the first is only read, the second is learned, and so on."""
        examples = self._stretches(data)
        flat = joined_ids([stretch for stretches in examples for stretch in stretches])
        return Ragged(flat.values, (offsets_of(np.fromiter(map(len, examples), np.int32)), *flat.offsets))

    def with_room_for(self, data: Dataset) -> Self:
        """The task whose usual limit leaves an answer room for twice the longest of these targets."""
        longest = max(len(stretch) for stretches in self._stretches(data) for stretch in stretches[1::2])
        task = copy.copy(self)
        task.usual_max_tokens = max(self.usual_max_tokens, 2 * longest)
        return task

    def for_training(self, inputs: Any, targets: Ragged) -> tuple[Any, Ragged]:
        """The net reads whole examples, but for their last tokens. A target is a position there, and the next id."""
        read = []
        pairs = []
        examples = _each_example(targets)
        for stretches in examples:
            start = np.array([self.input.start_id], np.int32) if self.input.has_encoder else stretches[0]
            ids, is_scored = _after_prompt(stretches)
            read.append(np.concatenate([start, ids[:-1]]))
            positions = len(start) - 1 + np.flatnonzero(is_scored)
            pairs.append(np.stack([positions, ids[is_scored]], 1, dtype=np.int32))
        scored = Ragged.from_offsets(np.concatenate(pairs), offsets_of(np.fromiter(map(len, pairs), np.int32)))
        if self.input.has_encoder:
            return (joined_ids([stretches[0] for stretches in examples]), joined_ids(read)), scored
        return joined_ids(read), scored

    def training_arguments(self, targets: Ragged) -> tuple[Ragged, Ragged]:
        pairs = jnp.asarray(targets.values)
        return Ragged(pairs[:, 0], targets.offsets), Ragged(pairs[:, 1], targets.offsets)

    def loss(self, outputs: Ragged, targets: Ragged) -> Ragged:
        return -outputs

    def to_score(self, data: Dataset, *, writes: bool = False) -> tuple[tuple[Ragged], np.ndarray]:
        """With `writes`, pairs are to be answered. Otherwise the examples get their loss, which is far quicker."""
        if writes and data.label_form != "none":
            prompts = self.input.encode_at(data.texts, lambda number: f"The prompt at {data.origin(number)}")
            return (prompts,), self.requests((prompts,), 0)
        examples = self._stretches(data)
        requests = [ScoringRequest([_after_prompt(stretches)]) for stretches in examples]
        return (joined_ids([stretches[0] for stretches in examples]),), as_requests(requests)

    def report(self, scores: Any, data: Dataset) -> Report:
        if "log_likelihoods" not in scores:
            return sequence_report(self.decode(scores), data)
        total = sum(map(sum, scores["log_likelihoods"].to_list()))
        tokens = sum(map(sum, scores["scored_tokens"].to_list()))
        loss = -total / max(tokens, 1)
        metrics = {"perplexity": math.exp(min(loss, _MOST_LOSS))}
        return Report(len(data), accuracy=None, loss=loss, other_metrics=plain_json(metrics))
