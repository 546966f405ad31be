"""A trained model: what `fit` and `load` return."""

import dataclasses
import operator
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from fnets._inference._explain import Explanation, explain
from fnets._inference._html import model_html
from fnets._inference._predictor import Predictor, as_weights
from fnets._inference._tagging import Span, Tagging
from fnets._inference._tasks import Task
from fnets._inputs import describe
from fnets._ragged import Ragged, is_ragged, select_sequences
from fnets.data import Tokenizer
from fnets.data._blocks import check_texts


def encode(texts: Any, tokenizer: Tokenizer | None, task: Task, module: Any, first: int = 0) -> Ragged:
    """Texts as ids on the host. Without a tokenizer they are ids already. Warnings count the texts from `first`."""
    ids = _ids_of(texts, tokenizer, task)
    return module._prepare_on_host(ids, first) if hasattr(type(module), "_prepare_on_host") else ids


def _ids_of(texts: Any, tokenizer: Tokenizer | None, task: Task) -> Ragged:
    if is_ragged(texts):
        return Ragged(np.asarray(texts.values), tuple(map(np.asarray, texts.offsets)))
    check_texts(texts)
    if tokenizer is not None:
        return tokenizer.encode(task.inputs(texts))
    texts = list(texts)
    if any(isinstance(text, str) for text in texts):
        raise TypeError("This model was trained on ids and has no tokenizer, but got texts. Pass lists of ids.")
    return Ragged.from_sequences(texts)


def _warn_of_unknown_words(ids: Ragged, unknown: int, first: int) -> None:
    offsets, values = ids.offsets[0], ids.values
    if len(ids) == 1 and np.count_nonzero(values[: offsets[1]] != unknown):  # For the latency.
        return
    suspects = np.flatnonzero(offsets[1:] > offsets[:-1])
    if len(suspects := suspects[values[offsets[suspects]] == unknown]):
        words, (starts,) = select_sequences(ids, suspects)
        if len(strange := suspects[np.logical_and.reduceat(words == unknown, starts[:-1])]):
            warnings.warn(
                f"{len(strange):,} of {len(ids):,} texts have no word that the model knows, first text "
                f"{first + strange[0]} (from 0). Their labels are guesses; check their language and encoding.",
                stacklevel=4,
            )


class _Held:
    """A model's weights with their copies on the devices. The arrays become read-only, so those cannot go stale."""

    def __init__(self, params: Any, temperature: float) -> None:
        self._leaves, self._temperature = jax.tree.leaves(params), temperature
        for leaf in self._leaves:
            if isinstance(leaf, np.ndarray):
                leaf.flags.writeable = False
        self.weights = as_weights(jax.tree.map(lambda leaf: leaf, params), temperature)
        self.copies: dict[Any, Any] = {}

    def is_of(self, params: Any, temperature: float) -> bool:
        now, then = jax.tree.leaves(params), self._leaves
        return temperature == self._temperature and len(now) == len(then) and all(map(operator.is_, now, then))


@dataclasses.dataclass(eq=False, repr=False)
class Model:
    """A trained model, from raw text to labels. `fnets.fit`, `fnets.load` and `fnets.pretrained` make one.

    Attributes:
        params: the module's parameters, in dicts of read-only NumPy arrays. To change one, put another in its place.
        tokenizer: None for a model trained on the user's own ids.
        module: the Linen module with its fields filled in. A loaded model has one only if it is built in.
        history: a dict for each epoch, with `loss`, `accuracy`, `seconds` and any `valid_` scores.
        best_epoch: the epoch, from 1, that validation chose. None if the weights are simply those of the last.
        settings: the options of `fit` as they were resolved.
        temperature: what the logits are divided by, so that the probabilities are calibrated.
        resumed_from: the step of the checkpoint that this run began at, if any.
    """

    params: Any
    tokenizer: Tokenizer | None
    module: Any
    _predictor: Predictor
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    best_epoch: int | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    temperature: float = 1.0
    resumed_from: int | None = None

    def __post_init__(self) -> None:
        self._held = _Held(self.params, self.temperature)

    def _current(self) -> _Held:
        if not (held := self._held).is_of(self.params, self.temperature):
            held = self._held = _Held(self.params, self.temperature)
        return held

    @property
    def labels(self) -> list[str]:
        """The label names, in the order of the columns of `probabilities`."""
        return list(self._predictor.task.labels)

    @property
    def task(self) -> str:
        """One of "classify", "multilabel", "tag" and "embed"."""
        return self._predictor.task.name

    def probabilities(self, texts: Iterable[Any]) -> np.ndarray:
        """float32 `[texts, labels]`, with the columns in the order of `labels`."""
        self._expect("probabilities", "classify", "multilabel")
        return scores_of(self, texts)

    def predict(self, texts: Iterable[Any]) -> list[Any]:
        """For each text its label, or a list of them if the model was trained on several labels for a text.

        A tagger takes lists of words, or raw texts split at `fnets.data.word_offsets`, and gives a tag for each word.
        """
        self._expect("predict", "classify", "multilabel", "tag")
        return self._predictor.task.decode(scores_of(self, texts))

    def spans(self, texts: Iterable[Any]) -> list[list[Span]]:
        """For each text, a tagger's spans as `(type, start, end, text)`, with the offsets in characters.

        A list of words counts as those words with a space between each two.
        """
        self._expect("spans", "tag")
        task = self._predictor.task
        assert isinstance(task, Tagging)
        check_texts(texts)
        if self.tokenizer is None or is_ragged(texts):
            raise TypeError("Spans lie in texts, and ids have no characters to count. Call predict, for the tags.")
        texts = list(texts)
        return list(map(task.spans, texts, self.predict(texts)))

    def embed(self, texts: Iterable[Any]) -> np.ndarray:
        """float32 `[texts, width]`, from an encoder with no head that `fnets.pretrained` loaded."""
        self._expect("embed", "embed")
        return scores_of(self, texts)

    def explain(self, text: str, *, label: str | None = None) -> Explanation:
        """How much each word of one text speaks for the likeliest label, or for `label`."""
        self._expect("explain", "classify", "multilabel")
        if not isinstance(text, str):
            raise TypeError(f"explain takes one text, but got {describe(text)}. Pass a string.")

        def score(texts: list[str]) -> np.ndarray:
            return scores_of(self, texts, warn=False)  # Leaving words out may leave none that the model knows.

        return explain(score, self.labels, text, label, exclusive=self.task == "classify")

    def _expect(self, method: str, *tasks: str) -> None:
        if self.task not in tasks:
            instead = {"tag": "predict or spans", "embed": "embed"}.get(self.task, "predict or probabilities")
            raise TypeError(f"This model's task is {self.task!r}, so it has no answer to {method}. Call {instead}.")

    def warm_up(self) -> None:
        """Compile now all that a request can need: up to 4,096 texts and 65,536 tokens, no text longer than 4,096."""
        held = self._current()
        self._predictor.scorer.warm_up(held.weights, self._predictor.levels, held.copies)

    _repr_html_ = model_html

    def __repr__(self) -> str:
        name = "" if self.module is None else f"{type(self.module).__name__}, "
        return f"Model({name}task={self.task!r}, {len(self.labels)} labels)"


def predictor_of(model: Model) -> Predictor:
    """With `weights_of` and `scores_of`, all that the rest of fnets knows of a model beyond its public names."""
    return model._predictor


def weights_of(model: Model) -> dict[str, Any]:
    return model._current().weights


def scores_of(model: Model, texts: Any, *, first: int = 0, warn: bool = True) -> Any:
    """What the exported function gives for these texts, which warnings count from `first`."""
    task, tokenizer, held = model._predictor.task, model.tokenizer, model._current()
    ids = encode(texts, tokenizer, task, model.module, first)
    if warn and tokenizer is not None and tokenizer.unknown_id is not None and ids.levels == 1:
        _warn_of_unknown_words(ids, tokenizer.unknown_id, first)
    return model._predictor.scorer(held.weights, ids, held.copies) if len(ids) else task.no_scores()
