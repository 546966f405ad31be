"""A trained model: what `fit` and `load` return."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fnets._inference._explain import Explanation, explain
from fnets._inference._html import model_html
from fnets._inference._scoring import Scorer
from fnets._inference._tagging import Span, Tagging
from fnets._inference._tasks import Task
from fnets._inputs import describe
from fnets._ragged import Ragged, is_ragged, select_sequences
from fnets.data import Tokenizer
from fnets.data._blocks import check_texts


def forward_of(apply: Callable[..., Any], task: Task) -> Callable[[Any, Ragged], Any]:
    """The function that an artifact holds, from a module's `apply(params, ids)`."""

    def forward(weights: Any, ids: Ragged) -> Any:
        return task.finish(apply(weights["params"], ids), weights["temperature"])

    return forward


def encode(texts: Any, tokenizer: Tokenizer | None, task: Task, module: Any) -> Ragged:
    """Texts as ids on the host, after any `prepare` of the module. Without a tokenizer they are ids already."""
    ids = _ids_of(texts, tokenizer, task)
    return module.prepare(ids) if hasattr(type(module), "prepare") else ids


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


@dataclasses.dataclass(eq=False, repr=False)
class Model:
    """A trained model, from raw text to labels. `fnets.fit` and `fnets.load` make one.

    Attributes:
        params: the module's parameters, a dict of NumPy arrays.
        tokenizer: None for a model trained on the user's own ids.
        module: the Linen module with its fields filled in. A loaded model has one only if it is built in.
        history: a dict for each epoch, with `loss`, `accuracy`, `seconds` and any `valid_` scores.
        settings: the options of `fit` as they were resolved.
        temperature: what the logits are divided by, so that the probabilities are calibrated.
        resumed_from: the step of the checkpoint that this run began at, if any.
    """

    params: Any
    tokenizer: Tokenizer | None
    module: Any
    _task: Task
    _scorer: Scorer
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    temperature: float = 1.0
    resumed_from: int | None = None
    _trained_on: np.ndarray | None = None  # Hashes of the training texts. They hold within this process only.
    _levels: int = 1  # How deeply the ids that it takes are nested.

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("params", "temperature"):
            super().__setattr__("_copies", {})

    @property
    def labels(self) -> list[str]:
        """The label names, in the order of the columns of `probabilities`."""
        return list(self._task.labels)

    @property
    def task(self) -> str:
        """ "classify", "multilabel", "tag" or "embed"."""
        return self._task.name

    @property
    def _weights(self) -> dict[str, Any]:
        return {"params": self.params, "temperature": np.float32(self.temperature)}

    def _encode(self, texts: Any, warn: bool) -> Ragged:
        ids = encode(texts, self.tokenizer, self._task, self.module)
        unknown = None if self.tokenizer is None else self.tokenizer.unknown_id
        if warn and unknown is not None and ids.levels == 1:
            if len(ids) == 1 and np.count_nonzero(ids.values[: ids.offsets[0][1]] != unknown):  # For the latency.
                return ids
            offsets, values = ids.offsets[0], ids.values
            suspects = np.flatnonzero(offsets[1:] > offsets[:-1])
            suspects = suspects[values[offsets[suspects]] == unknown]
            if len(suspects):
                words, (starts,) = select_sequences(ids, suspects)
                if len(strange := suspects[np.logical_and.reduceat(words == unknown, starts[:-1])]):
                    warnings.warn(
                        f"{len(strange):,} of {len(ids):,} texts have no word that the model knows, first text "
                        f"{strange[0]} (from 0). Their labels are guesses; check their language and encoding.",
                        stacklevel=4,
                    )
        return ids

    def _scores(self, texts: Any, warn: bool = True) -> Any:
        ids, copies = self._encode(texts, warn), vars(self)["_copies"]
        return self._scorer(self._weights, ids, copies) if len(ids) else self._task.no_scores()

    def probabilities(self, texts: Iterable[Any]) -> np.ndarray:
        """float32 `[texts, labels]`, with the columns in the order of `labels`."""
        self._expect("probabilities", "classify", "multilabel")
        return self._scores(texts)

    def predict(self, texts: Iterable[Any]) -> list[Any]:
        """For each text its label, or a list of them if the model was trained on several labels for a text.

        A tagger takes lists of words, or raw texts split at `fnets.data.word_offsets`, and gives a tag for each word.
        """
        self._expect("predict", "classify", "multilabel", "tag")
        return self._task.decode(self._scores(texts))

    def spans(self, texts: Iterable[Any]) -> list[list[Span]]:
        """For each text, a tagger's spans as `(type, start, end, text)`, with the offsets in characters.

        A list of words counts as those words with a space between each two.
        """
        self._expect("spans", "tag")
        assert isinstance(self._task, Tagging)
        check_texts(texts)
        if self.tokenizer is None or is_ragged(texts):
            raise TypeError("Spans lie in texts, and ids have no characters to count. Call predict, for the tags.")
        texts = list(texts)
        return list(map(self._task.spans, texts, self.predict(texts)))

    def embed(self, texts: Iterable[Any]) -> np.ndarray:
        """float32 `[texts, width]`, from an encoder with no head that `fnets.pretrained` loaded."""
        self._expect("embed", "embed")
        return self._scores(texts)

    def explain(self, text: str, *, label: str | None = None) -> Explanation:
        """How much each word of one text speaks for the likeliest label, or for `label`."""
        self._expect("explain", "classify", "multilabel")
        if not isinstance(text, str):
            raise TypeError(f"explain takes one text, but got {describe(text)}. Pass a string.")

        def score(texts: list[str]) -> np.ndarray:
            return self._scores(texts, warn=False)  # Leaving words out may leave none that the model knows.

        return explain(score, self.labels, text, label, exclusive=self.task == "classify")

    def _expect(self, method: str, *tasks: str) -> None:
        if self.task not in tasks:
            instead = {"tag": "predict or spans", "embed": "embed"}.get(self.task, "predict or probabilities")
            raise TypeError(f"This model's task is {self.task!r}, so it has no answer to {method}. Call {instead}.")

    def warm_up(self) -> None:
        """Compile now all that a request can need: up to 4,096 texts and 65,536 tokens, no text longer than 4,096."""
        self._scorer.warm_up(self._weights, self._levels, vars(self)["_copies"])

    _repr_html_ = model_html

    def __repr__(self) -> str:
        name = "" if self.module is None else f"{type(self.module).__name__}, "
        return f"Model({name}task={self.task!r}, {len(self.labels)} labels)"
