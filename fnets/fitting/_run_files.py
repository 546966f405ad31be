"""What `fit` keeps in a checkpoint besides the trainer's state, and how it knows a run again."""

import json
from typing import Any

import numpy as np

from fnets._core import digest_of, fields_of, name_of_net, plain_json
from fnets._examples import fingerprint
from fnets.fitting._settings import Settings
from fnets.recipes import EncodedExamples
from fnets.runtime import DEFAULTS_FILE, TOKENIZER_FILE, Tokenizer, pack_arrays, unpack_arrays
from fnets.training import Checkpoints

_HEAD_FILE = "head.arrays"


class RunFiles:
    """What a run takes from its checkpoint rather than choosing it again, and what it leaves there.

    Attributes:
        tokenizer: the tokenizer of the run that is being resumed.
        settings: settings that override the recipe's defaults.
        fields: values for the fields that the net leaves None.
        learning: options for the `learn` of the task and of each input.
        takes_guessed_kinds: whether a column that the reader took for categories or dates is read so, and not as text.
        has_best_epoch: whether the run has a best epoch. If so, validation must go on choosing, or that epoch would
            stay the best.
        is_from_older_release: whether an older release began the run. It may have built other first parameters.
    """

    def __init__(self, checkpoints: Checkpoints | None) -> None:
        self._checkpoints = checkpoints
        self._files = {} if checkpoints is None else checkpoints.files
        self.tokenizer = None
        if TOKENIZER_FILE in self._files:
            self.tokenizer = Tokenizer.from_json(self._files[TOKENIZER_FILE].decode())
        defaults = json.loads(self._files.get(DEFAULTS_FILE, b"{}"))
        self.settings: dict[str, Any] = defaults.get("settings", {})
        self.fields: dict[str, Any] = defaults.get("fields", {})
        self.learning: dict[str, Any] = defaults.get("learning", {})
        self.takes_guessed_kinds: bool = defaults.get("takes_guessed_kinds", True)
        self.has_best_epoch = checkpoints is not None and bool(checkpoints.best_epoch)
        self.is_from_older_release = DEFAULTS_FILE in self._files

    def read_params(self) -> Any:
        if self._checkpoints is None:
            return None
        return self._checkpoints.read_params()

    def keep_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        if self._checkpoints is not None and tokenizer is not None:
            self._files[TOKENIZER_FILE] = tokenizer.to_json().encode()

    def solved_head(self) -> dict[str, np.ndarray] | None:
        """What the recipe's `solve_head` gave when the run began. None if it is still to be solved."""
        if self.is_from_older_release:
            return {}
        if _HEAD_FILE not in self._files:
            return None
        return unpack_arrays(self._files[_HEAD_FILE])

    def keep_solved_head(self, head: dict[str, np.ndarray]) -> None:
        self._files[_HEAD_FILE] = pack_arrays(head)


def identity_of(net: Any, examples: EncodedExamples, settings: Settings, start_digest: str) -> dict[str, Any]:
    """docs/format.md lists the keys. A path counts by its last part, so folders may move and machines may differ."""
    validation_digest = None
    if examples.validation is not None:
        validation_digest = fingerprint(examples.validation[0])
    tokenizer_digest = None
    if examples.tokenizer is not None:
        tokenizer_digest = digest_of([word.encode() for word in examples.tokenizer.vocabulary])
    return {
        "data": fingerprint(examples.data),
        "module": name_of_net(net),
        "task": examples.task.name,
        "input": " ".join(one.name for one in examples.inputs.values()),
        **{f"settings.{name}": value for name, value in settings.to_dict().items()},
        **{f"module.{name}": value for name, value in plain_json(fields_of(net)).items()},
        "validation": validation_digest,
        "tokenizer": tokenizer_digest,
        "start": start_digest,
    }
