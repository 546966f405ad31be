"""The tasks whose answers are sequences of tokens: by a decoder that generates them, or by CTC over frames."""

import collections
import copy
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from fnets import ops
from fnets._core import Ragged
from fnets._examples import Dataset, forms_of, label_counts, parse_tokens, with_tokens
from fnets.runtime import (
    MOST_SUBWORDS,
    GenerationOutput,
    Input,
    SequenceOutput,
    Tokenizer,
    TranscriptOutput,
    check_texts,
    count_of,
    describe,
    is_ragged,
    learn_subwords,
    offsets_of,
    show,
    source_lengths,
)
from fnets.tasks._base import Task, UnknownTarget, describe_logits
from fnets.tasks._finite import refuse_logits_not_finite
from fnets.tasks._references import sequence_report
from fnets.tasks._report import Report

UNKNOWN = "<unk>"
_FEW_TOKENS = 1000  # So few are an alphabet, in which the rarest counts too.
_MOST_TOKENS = 30_000
_RARE_SHARE = 0.05
_ATTACHED_PUNCTUATION = re.compile(r"\w\w[.,!?;]+$")


def _are_tokens(targets: set[str]) -> bool:
    """Whether new targets can be expected to consist of these targets' words."""
    counts = collections.Counter(word for target in targets for word in target.split())
    if len(counts) > _FEW_TOKENS or any(map(_ATTACHED_PUNCTUATION.search, counts)):
        return False
    if any(target.strip() != " ".join(target.split()) for target in targets):
        return False
    return list(counts.values()).count(1) <= _RARE_SHARE * counts.total()


def _frames_needed(ids: Sequence[int]) -> int:
    """CTC needs a frame for each token, and a blank between equal neighbours."""
    repeats = sum(a == b for a, b in itertools.pairwise(ids))
    return len(ids) + repeats


def _with_targets(data: Dataset) -> Dataset:
    if data.label_form == "none" or "messages" in forms_of(data):
        raise ValueError(
            "Only a pretrained language model learns from conversations, or from texts that have no targets. Name one "
            "with --model or LanguageModel.from_pretrained, or name the column of targets with label= (--label)."
        )
    return with_tokens(data)


class _SequenceTask(Task, SequenceOutput):
    """A task whose targets are texts, or tokens with spaces between them."""

    merges_characters: ClassVar[bool]  # Whether a piece of a word may be longer than one character.
    parse_label = staticmethod(parse_tokens)
    searches = True
    takes_logits = True

    @classmethod
    def learn(
        cls,
        data: Dataset,
        *,
        tokenizer: Tokenizer | None = None,
        subwords: bool | None = None,
        min_count: int = 2,
        **options: Any,
    ) -> Self:
        """With the tokenizer that is given, or else with a vocabulary of the targets.

        Args:
            subwords: whether targets are split into pieces that can spell any text, and join back exactly. By default
                they are, unless they are tokens already: up to 1,000 different words with single spaces between them
                and no punctuation attached, in which 19 of 20 words occur more than once. With False, each word is
                a token. Of over 1,000 words, those that occur once then become `<unk>`.
            min_count: in how many targets a piece must occur.
        """
        data = _with_targets(data)
        counts = label_counts(data)
        if not counts:
            raise ValueError("No target has a token, so there is nothing to learn. Check the label column.")
        if subwords is None:
            subwords = not _are_tokens(set(data.labels))
        if tokenizer is None and subwords:
            tokenizer = Tokenizer(learn_subwords(data.labels, MOST_SUBWORDS, min_count, merges=cls.merges_characters))
        tokens = [token for token, count in counts.most_common(_MOST_TOKENS) if count > 1 or len(counts) <= _FEW_TOKENS]
        if len(tokens) < len(counts) and UNKNOWN not in tokens:
            tokens.append(UNKNOWN)
        return cls(tokens, tokenizer, **options)

    @classmethod
    def model_for(cls, inputs: Sequence[Input | type[Input]]) -> str:
        return cls.default_model

    @property
    def classes(self) -> int:
        return len(self.tokens) + 1

    def conform(self, data: Dataset, *, training: bool = False) -> Dataset:
        """In scoring, a token that the model lacks is simply an error of the model's."""
        data = _with_targets(data)
        if training and self.tokenizer is None:
            self._ids_of(data.labels, data.origin, "Correct it, or add it to the task's tokens")
        return data

    def _ids_of(self, texts: Iterable[str], origin: Callable[[int], str], remedy: str) -> Ragged:
        if self.tokenizer is not None:
            ids = self.tokenizer.encode(texts)
            return Ragged(ids.values + 1, ids.offsets)
        targets = [text.split() for text in texts]
        unknown = self._ids.get(UNKNOWN, 0)
        values = np.fromiter((self._ids.get(token, unknown) for target in targets for token in target), np.int32)
        offsets = offsets_of(np.fromiter(map(len, targets), np.int32))
        if not values.all():
            number = int(offsets.searchsorted(values.argmin(), "right")) - 1
            token = targets[number][values.argmin() - offsets[number]]
            raise UnknownTarget(f"The token {show(token)} at {origin(number)} is not among the model's", remedy)
        return Ragged.from_offsets(values, offsets)

    def encode(self, texts: Iterable[str]) -> Ragged:
        """The int32 ids of these targets, from 1 up."""
        check_texts(texts)
        return self._ids_of(texts, "text {} (from 0)".format, "Correct it")

    def report(self, scores: Any, data: Dataset) -> Report:
        return sequence_report(self.decode(scores), data)

    def merit(self, report: Report) -> list[float]:
        return [-(report.error_rate or 0.0), report.accuracy or 0.0]

    def _check_logits(self, outputs: Any, expected: str) -> None:
        if not is_ragged(outputs) or (outputs.levels, outputs.row_shape) != (1, (self.classes,)):
            raise ValueError(
                f"For the task {self.name!r}, the model must return a Ragged with {self.classes} logits for each "
                f"{expected}, but returned {describe_logits(outputs)}. Use the model {self.default_model}, or end with "
                "Dense(self.classes)."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.tokens):,} tokens)"


class Generate(_SequenceTask, GenerationOutput):
    """A sequence of tokens for each example, one token after the other. The id 0 starts and ends each.

    In training, `module(x, previous)` gets the start and the target's tokens, and returns a Ragged of logits
    `[classes]` for the token after each. To predict, `module(x)` returns the `ops.Hypotheses` of a search. The scores
    are a dict of their fields, with a level for each example's hypotheses.

    Args:
        tokens: the vocabulary of the targets, which are split at white space.
        tokenizer: in place of `tokens`, a tokenizer that splits the targets and joins the answers.
        label_smoothing: see `ops.cross_entropy`.
        longest_source: the tokens or frames of the longest source in training. `fit` fills it in. A source of over
            twice that length gets a warning, and `beyond_training` in its record.
        generation: what `Model.with_generation` has set.
    """

    name = "generate"
    default_model = "seq2seq"
    merges_characters = True

    def __init__(
        self,
        tokens: Sequence[str] = (),
        tokenizer: Tokenizer | str | None = None,
        label_smoothing: float = 0.1,
        longest_source: int | None = None,
        generation: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(tokens, tokenizer, longest_source, generation)
        self.label_smoothing = label_smoothing

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"label_smoothing": self.label_smoothing}

    def trained_on(self, inputs: Any) -> Self:
        task = copy.copy(self)
        lengths = source_lengths(jax.tree.leaves(inputs, is_leaf=is_ragged))
        task.longest_source = max(int(lengths.max()), self.longest_source or 0)
        return task

    def targets(self, data: Dataset) -> Ragged:
        """Each target's ids, and then the end."""
        ids = self._ids_of(data.labels, data.origin, "Correct it")
        (offsets,) = ids.offsets
        values = np.insert(ids.values[: offsets[-1]], offsets[1:], 0)
        return Ragged.from_offsets(values, offsets + np.arange(len(offsets), dtype=np.int32))

    def training_arguments(self, targets: Ragged) -> tuple[Ragged]:
        previous = jnp.where(ops.sequence_positions(targets).values > 0, jnp.roll(targets.values, 1), 0)
        return (Ragged(previous, targets.offsets),)

    def check_outputs(self, outputs: Any, examples: int) -> None:
        if not isinstance(outputs, ops.Hypotheses):
            self._check_logits(outputs, "token of its second argument")

    def loss(self, outputs: Ragged, targets: Ragged) -> Ragged:
        return ops.cross_entropy(outputs, targets, label_smoothing=self.label_smoothing)

    def finish(self, outputs: Any, temperature: jax.Array) -> dict[str, Ragged]:
        if not isinstance(outputs, ops.Hypotheses):
            raise ValueError(
                "Given its input alone, a model that generates must return what ops.beam_search or ops.greedy_search "
                f"gives, but returned {describe(outputs)}."
            )
        tokens, scores, is_cut = outputs
        if tokens.levels == 1:
            each = jnp.arange(scores.shape[0] + 1, dtype=jnp.int32)
            tokens = Ragged(tokens.values, (each, *tokens.offsets))
            scores = Ragged(scores, (each,))
            is_cut = Ragged(is_cut, (each,))
        return {"tokens": tokens, "scores": scores, "is_cut": is_cut}


class Transcribe(_SequenceTask, TranscriptOutput):
    """A sequence of tokens for each example, in the order of its frames, by CTC. The id 0 is the blank.

    A module returns a Ragged of logits `[classes]`, for each frame or for fewer. The scores are a Ragged of ids.

    Args:
        tokens, tokenizer: as for `Generate`.
        skip_impossible: learn nothing from an example that has too few frames for its target, and do not refuse it.
    """

    name = "transcribe"
    default_model = "tcn"
    merges_characters = False  # A frame is too short to tell a longer piece.

    def __init__(
        self, tokens: Sequence[str] = (), tokenizer: Tokenizer | str | None = None, skip_impossible: bool = False
    ) -> None:
        super().__init__(tokens, tokenizer)
        self.skip_impossible = skip_impossible

    @property
    def options(self) -> dict[str, Any]:
        return super().options | {"skip_impossible": self.skip_impossible}

    def check_examples(self, inputs: Any, targets: Ragged, origin: Callable[[int], str]) -> None:
        """A module that subsamples its frames may still leave too few. The loss then says so."""
        if self.skip_impossible or not is_ragged(inputs):
            return
        needed = np.array([_frames_needed(ids) for ids in targets.to_list()])
        short = np.flatnonzero(inputs.lengths < needed)
        if len(short):
            raise ValueError(
                f"The target at {origin(int(short[0]))} needs {needed[short[0]]:,} frames, one for each token and one "
                f"between equal neighbours, but its input has {inputs.lengths[short[0]]:,}. Remove the "
                f"{count_of(len(short), 'example')} like that, or use the task 'generate'."
            )

    def targets(self, data: Dataset) -> Ragged:
        return self._ids_of(data.labels, data.origin, "Correct it")

    def check_outputs(self, outputs: Any, examples: int) -> None:
        self._check_logits(outputs, "frame")

    def loss(self, outputs: Ragged, targets: Ragged) -> jax.Array:
        return ops.ctc_loss(outputs, targets, skip_impossible=self.skip_impossible)

    def finish(self, outputs: Ragged, temperature: jax.Array) -> Ragged:
        refuse_logits_not_finite(outputs)
        return ops.ctc_decoding(outputs)
