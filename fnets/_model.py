"""A trained model: what `fit` and `load` return."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fnets._inputs import describe
from fnets._ragged import Ragged, is_ragged, select_sequences
from fnets._scoring import Scorer
from fnets._tasks import Task
from fnets.data import Tokenizer


def forward_of(apply: Callable[..., Any], task: Task) -> Callable[[Any, Ragged], Any]:
    """The function that an artifact holds, from a module's `apply(params, ids)`."""

    def forward(weights: Any, ids: Ragged) -> Any:
        return task.finish(apply(weights["params"], ids), weights["temperature"])

    return forward


def encode(tokenizer: Tokenizer | None, texts: Any) -> Ragged:
    """Texts as ids on the host, or the user's own ids where there is no tokenizer."""
    if is_ragged(texts):
        return Ragged(np.asarray(texts.values), tuple(map(np.asarray, texts.offsets)))
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise TypeError(f"Expected a list of texts, but got {describe(texts)}. For one text, pass [text].")
    if hasattr(texts, "columns") or isinstance(texts, dict):
        raise TypeError(f"Expected a list of texts, but got {describe(texts)}. Pass its column of texts.")
    if tokenizer is not None:
        return tokenizer.encode(texts)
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
        """ "classify", "multilabel" or "tag"."""
        return self._task.name

    @property
    def _weights(self) -> dict[str, Any]:
        return {"params": self.params, "temperature": np.float32(self.temperature)}

    def _encode(self, texts: Any) -> Ragged:
        ids = encode(self.tokenizer, texts)
        unknown = None if self.tokenizer is None else self.tokenizer.unknown_id
        if unknown is not None and ids.levels == 1:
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

    def _scores(self, texts: Any) -> Any:
        ids = self._encode(texts)
        return self._scorer(self._weights, ids, vars(self)["_copies"]) if len(ids) else self._task.no_scores()

    def probabilities(self, texts: Iterable[Any]) -> np.ndarray:
        """float32 `[texts, labels]`, with the columns in the order of `labels`."""
        return self._scores(texts)

    def predict(self, texts: Iterable[Any]) -> list[Any]:
        """For each text its label, or a list of them if the model was trained on several labels for a text."""
        return self._task.decode(self._scores(texts))

    def __repr__(self) -> str:
        name = "" if self.module is None else f"{type(self.module).__name__}, "
        return f"Model({name}task={self.task!r}, {len(self.labels)} labels)"
