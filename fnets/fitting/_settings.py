"""The options of `fit` that shape the result: what was asked for, else the recipe's defaults, else the general ones."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import optax

from fnets._core import name_of_net
from fnets._examples import Dataset
from fnets.optimizers import ByRows, by_rows
from fnets.recipes import Adapters, Recipe, clamp
from fnets.runtime import as_names, describe, suggest
from fnets.tasks import Task, as_seen
from fnets.training import DEFAULT_BATCH_SIZE, SCHEDULES, Scheduled, check_counts, check_seed, is_optimizer

FEWEST_TO_VALIDATE = 10  # Fewer examples say next to nothing about an epoch or a temperature.
_TO_FIT_THRESHOLDS = 500  # Validation examples, if that is between a tenth and a fifth of all.
_ADAM = by_rows(optax.adam)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `fit` that shape the result, each with the value that the run uses. `help(fit)` explains them."""

    epochs: int = 5
    batch_size: int = DEFAULT_BATCH_SIZE
    batch_tokens: int | None = None
    even_batches: bool = False
    accumulate: int = 1
    optimizer: Any = _ADAM
    learning_rate: Any = 2e-3
    schedule: str = "constant"
    warmup: float = 0.0
    clip: float | None = None
    patience: int | None = None
    keep_best: bool = True
    valid_fraction: float = 0.1
    vocab_size: int | None = 30_000
    min_count: int = 2
    class_weights: Any = None
    calibrate: bool = True
    frozen: tuple[str, ...] = ()
    lora: int | None = None
    sparse: bool | None = None
    mixed_precision: bool = False
    shuffle_buffer: int | None = None
    steps_per_epoch: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        def require(name: str, kind: type, fits: Callable[[Any], bool], expected: str) -> None:
            value = getattr(self, name)
            if value is not None and (isinstance(value, bool) or not isinstance(value, kind) or not fits(value)):
                raise ValueError(f"{name} must be {expected}, but got {value!r}.")

        counts = ("epochs", "batch_size", "batch_tokens", "accumulate", "patience", "shuffle_buffer", "steps_per_epoch")
        check_counts(**{name: getattr(self, name) for name in (*counts, "vocab_size", "min_count", "lora")})
        check_seed(self.seed)
        for name in ("valid_fraction", "warmup"):
            require(name, numbers.Real, lambda x: 0 <= x < 1, "at least 0 and below 1")
        require("clip", numbers.Real, lambda x: 0 < x < math.inf, "a number above 0")
        if not callable(self.learning_rate):
            require("learning_rate", numbers.Real, lambda x: 0 < x < math.inf, "a number above 0, or an optax schedule")
        require("schedule", str, lambda x: x in SCHEDULES, "one of " + ", ".join(map(repr, SCHEDULES)))
        if self.patience is not None and not self.keep_best:
            raise ValueError("patience returns the best epoch. Leave out patience, or keep_best=False.")
        if not is_optimizer(self.optimizer) and not callable(self.optimizer):
            raise TypeError(
                f"optimizer must be like optax.adam or optax.adam(1e-3), but got {describe(self.optimizer)}."
            )

    def build_optimizer(self, steps: int | None) -> optax.GradientTransformation | Scheduled:
        """The optimizer for a run of this many steps. With None, the learning rate stays constant."""

        def make(rate: Any) -> optax.GradientTransformation:
            optimizer = self.optimizer
            if not is_optimizer(optimizer):
                optimizer = optimizer(rate)
            if self.clip is None:
                return optimizer
            clipped = optax.chain(optax.clip_by_global_norm(self.clip), optimizer)
            if isinstance(optimizer, ByRows):
                return ByRows(*clipped)
            return clipped

        if is_optimizer(self.optimizer) or callable(self.learning_rate) or steps is None:
            return make(self.learning_rate)
        numbers = np.array([self.learning_rate, int(self.warmup * steps), steps], np.float32)
        return Scheduled(make, self.schedule, numbers)

    def batch_limit(self, batches: int = 1) -> dict[str, Any]:
        """The option of `Batches` for so many batches at once."""
        if self.batch_tokens is None:
            return {"batch_size": self.batch_size * batches}
        return {"batch_tokens": self.batch_tokens * batches}

    def _unused(self) -> tuple[tuple[str, ...], str]:
        """The settings of the learning rate that have no effect, and what follows "cannot apply to" in a message."""
        if is_optimizer(self.optimizer):
            remedy = "Pass optimizer=optax.adam, without calling it"
            return ("learning_rate", "schedule", "warmup"), f"an optimizer that already has its learning rate. {remedy}"
        if callable(self.learning_rate):
            return ("schedule", "warmup"), "a learning_rate that is a schedule already. Give a number"
        if self.shuffle_buffer is not None and self.steps_per_epoch is None:
            return ("schedule", "warmup"), "a stream of unknown length. Give steps_per_epoch"
        return (), ""

    def to_dict(self) -> dict[str, Any]:
        """The settings as a dict that JSON can hold. Settings that are code, or have no effect, are left out."""
        unused, _ = self._unused()
        left_out = {"optimizer", *unused}
        if self.batch_tokens:
            left_out.add("batch_size")
        plain = {name: value for name, value in vars(self).items() if name not in left_out and not callable(value)}
        return {name: _for_json(value) for name, value in plain.items()}

    def check_all_apply(self, asked: Collection[str]) -> None:
        """Refuse any of these settings that would have no effect."""
        unused, reason = self._unused()
        for name in unused:
            if name in asked:
                raise ValueError(f"{name} cannot apply to {reason}, or leave {name} out.")


_NAMES = [field.name for field in dataclasses.fields(Settings)]


def _for_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _for_json(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return list(value)
    if hasattr(value, "item"):
        return value.item()
    return value


def asked_settings(options: dict[str, Any], *, has_valid: bool) -> dict[str, Any]:
    """The settings that are not None, after checking that they go together."""
    for name in options:
        if name not in _NAMES:
            raise TypeError(f"There is no setting {name!r}. {suggest(name, _NAMES)}")
    asked = {name: value for name, value in options.items() if value is not None}
    if has_valid and "valid_fraction" in asked:
        raise ValueError("Validation examples come from valid or from valid_fraction. Give only one of them.")
    if "batch_size" in asked and "batch_tokens" in asked:
        raise ValueError("A batch is limited by batch_size or by batch_tokens. Give only one of them.")
    if "steps_per_epoch" in asked and "shuffle_buffer" not in asked:
        raise ValueError("steps_per_epoch divides a stream into epochs, so it needs shuffle_buffer too.")
    check_counts(shuffle_buffer=asked.get("shuffle_buffer"))
    return asked


def implied_settings(asked: dict[str, Any], examples: int, *, has_valid: bool, fits_threshold: bool) -> dict[str, Any]:
    """The settings that follow from other options."""
    implied: dict[str, Any] = {}
    chooses_validation = has_valid or "valid_fraction" in asked
    if fits_threshold and not chooses_validation:
        implied["valid_fraction"] = clamp(_TO_FIT_THRESHOLDS / examples, 0.1, 0.2)
    if chooses_validation or "patience" in asked:
        implied["keep_best"] = True
    return implied


def adapters_of(recipe: Recipe) -> Adapters:
    adapters = recipe.adapters()
    if adapters is None:
        raise ValueError(
            f"lora adapts a pretrained Encoder or LanguageModel, not a {name_of_net(recipe.net)}. Leave it out."
        )
    return adapters


def choose_settings(recipe: Recipe, data: Dataset, task: Task, asked: dict[str, Any], kept: dict[str, Any]) -> Settings:
    """Each setting as it was `asked` for, or else as a resumed run has `kept` it, or else the recipe's default.

    By default, examples are held out for validation only if they would number at least twice `FEWEST_TO_VALIDATE`.
    """
    defaults = dict(recipe.defaults(as_seen(task, data), task))
    if "batch_size" in defaults and ("batch_size" in asked or "batch_tokens" in asked):
        defaults.pop("accumulate", None)  # It was chosen for the recipe's own batch size.
    defaults |= kept
    unknown = sorted(set(defaults).difference(_NAMES))
    if unknown:
        raise ValueError(f"The recipe's defaults hold {unknown}, which are no training settings. Remove them.")
    if "shuffle_buffer" in asked:
        defaults["epochs"] = 1
    if "batch_size" in asked:
        defaults["batch_tokens"] = None
    if data.has_ids:  # No vocabulary is learned, so there is none to limit.
        defaults["vocab_size"] = None
    if "patience" in asked and defaults.get("valid_fraction") == 0 and "valid_fraction" not in kept:
        del defaults["valid_fraction"]
    if "lora" in asked:
        adapters = adapters_of(recipe)
        defaults["learning_rate"] = adapters.learning_rate
        defaults["frozen"] = (*as_names(defaults.get("frozen", ())), *adapters.frozen)
    merged = defaults | asked
    frozen = [*as_names(defaults.get("frozen", ())), *as_names(asked.get("frozen", ()))]
    merged["frozen"] = tuple(dict.fromkeys(frozen))
    settings = Settings(**merged)
    settings.check_all_apply(asked)
    is_wanted = "valid_fraction" in asked or "valid_fraction" in kept or settings.patience is not None
    is_enough = round(settings.valid_fraction * len(data)) >= 2 * FEWEST_TO_VALIDATE
    if is_wanted or is_enough:
        return settings
    return dataclasses.replace(settings, valid_fraction=0.0)
