"""What `fit` settles before it trains: the task, the module, the settings, the examples and the first parameters."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from fnets._core import (
    DEFAULTS_FILE,
    PathLike,
    copy_to_host,
    describe,
    digest_of,
    fields_of,
    fill_fields,
    named_leaves,
    offers,
    plain_json,
)
from fnets._engine import is_distributed
from fnets.data import TOKENIZER_FILE, Columns, Tokenizer, fingerprint
from fnets.fitting._examples import (
    Examples,
    Passes,
    as_asked,
    choose_task,
    default_module,
    open_source,
    prepare_examples,
    stream_batches,
    trained_columns,
)
from fnets.fitting._growth import grown_inputs
from fnets.fitting._head import start_head
from fnets.fitting._module import adapt_module, check_module, continue_module, start_module
from fnets.fitting._settings import Settings, choose_settings
from fnets.inference import Model
from fnets.inputs import Input
from fnets.tasks import ThresholdSpec, has_goal
from fnets.training import Batches, Checkpoints

_TO_FIT_THRESHOLDS = 500  # Validation examples, if that is between a tenth and a fifth of all.


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `fit` that say what to train. `settings` has those that are `Settings`, or None for each."""

    module: Any
    data: Any
    task: Any
    inputs: Any
    valid: Any
    tokenizer: Any
    vectors: PathLike | None
    start_from: Model | None
    threshold: ThresholdSpec | None
    per_label: bool
    settings: dict[str, Any]

    def __post_init__(self) -> None:
        if self.module is not None:
            check_module(self.module)
        if self.start_from is not None and not isinstance(self.start_from, Model):
            raise TypeError(f"start_from must be what fit or load returns, but got {describe(self.start_from)}.")
        brought = (self.task, self.inputs, self.tokenizer, self.vectors)
        if self.start_from is not None and any(option is not None for option in brought):
            raise ValueError(
                "start_from brings its own tokenizer, word vectors, task and inputs. Leave those options out."
            )
        if self.valid is not None and self.settings["valid_fraction"] is not None:
            raise ValueError("Validation examples come from valid or from valid_fraction. Give only one of them.")

    def check_threshold(self, task: Any) -> None:
        if self.threshold is not None and "with_threshold" not in task.methods:
            raise ValueError(f"A threshold cannot apply to the task {task.name!r}. Leave it out.")
        if self.threshold is not None:
            task._check_threshold(self.threshold, self.per_label)
        elif self.per_label:
            raise ValueError("per_label is for a fitted threshold. Give threshold too, such as 'f1'.")

    def implied_settings(self, examples: int) -> dict[str, Any]:
        """The settings that were given, and those that follow from the other arguments."""
        asked, implied = self.settings, {}
        chooses_validation = self.valid is not None or asked["valid_fraction"] is not None
        if has_goal(self.threshold) and not chooses_validation:
            implied["valid_fraction"] = min(max(_TO_FIT_THRESHOLDS / examples, 0.1), 0.2)
        if asked["keep_best"] is None and (chooses_validation or asked["patience"] is not None):
            implied["keep_best"] = True
        return asked | implied


@dataclasses.dataclass(frozen=True)
class Resumed:
    """What a run takes from its checkpoint, rather than choosing it again. A new run takes nothing."""

    is_new: bool = True
    tokenizer: Tokenizer | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # These go before the module's defaults.
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)  # For those that the module leaves None.
    has_best_epoch: bool = False  # It must then go on choosing, or that epoch would stay the best.
    read_params: Callable[[], Any] = lambda: None

    @classmethod
    def of(cls, saved: Checkpoints | None) -> "Resumed":
        if saved is None or not saved.identity:
            return cls()
        stored = saved.files.get(TOKENIZER_FILE)
        defaults = json.loads(saved.files.get(DEFAULTS_FILE, b"{}"))
        return cls(
            is_new=False,
            tokenizer=None if stored is None else Tokenizer.from_json(stored.decode()),
            settings=defaults.get("settings", {}),
            fields=defaults.get("fields", {}),
            has_best_epoch=bool(saved.best_epoch),
            read_params=saved.read_params,
        )


@dataclasses.dataclass(frozen=True)
class Plan:
    module: Any
    examples: Examples
    passes: Passes | None  # Over a stream.
    settings: Settings
    columns: Columns

    def batches(self) -> tuple[Any, int | None]:
        """What the trainer takes as data, and the steps of the whole run if they are known."""
        examples, settings = self.examples, self.settings
        if self.passes is not None:
            if settings.batch_tokens is None:
                examples.task.check_batch_size(settings.batch_size, examples.batch["targets"])
            steps = settings.steps_per_epoch and settings.steps_per_epoch * settings.epochs
            return functools.partial(stream_batches, examples, self.passes, settings), steps
        limit = settings.batch_limit(settings.accumulate)
        batches = Batches(
            examples.batch, **limit, examples=examples.rows, seed=settings.seed, even=settings.even_batches
        )
        examples.task.check_batch_size(max(map(len, batches.plan(0))), examples.batch["targets"])
        return batches, sum(len(batches.plan(epoch)) for epoch in range(settings.epochs))


def make_plan(request: Request, resumed: Resumed, places: list[Any]) -> Plan:
    """Read the data, choose whatever the request leaves open, and encode the examples."""
    start_from, tokenizer = request.start_from, request.tokenizer
    reading = as_asked(trained_columns(start_from), request.task, request.inputs)
    data, passes = open_source(request.data, request.settings["shuffle_buffer"], reading)
    task, data = choose_task(request.task, data, start_from, tokenizer)
    request.check_threshold(task)
    module = default_module(data, task, request.inputs) if request.module is None else request.module
    module = adapt_module(fill_fields(module, **resumed.fields), data, task, start_from)
    asked = request.implied_settings(len(data))
    settings = choose_settings(module, data, task, asked, resumed.settings)
    if passes and isinstance(request.data, Iterator) and settings.epochs > 1 and not settings.steps_per_epoch:
        raise ValueError("An iterator can be read only once. Give steps_per_epoch, or an iterable that starts again.")

    grow = None
    if start_from is not None:
        limits = {"total": asked["vocab_size"], "more": settings.vocab_size, "min_count": settings.min_count}
        grow = functools.partial(grown_inputs, start_from, module, stored=resumed.tokenizer, **limits)
    elif tokenizer is None and not isinstance(request.inputs, Input):
        tokenizer = resumed.tokenizer
    given = {"inputs": request.inputs, "valid": request.valid, "tokenizer": tokenizer, "start_from": start_from}
    examples = prepare_examples(module, data, settings, task=task, **given, grow=grow, in_shares=is_distributed(places))
    if has_goal(request.threshold) and examples.validation is None:
        raise ValueError("A threshold is fitted on validation examples. Give valid, or a valid_fraction above 0.")
    return Plan(module, examples, passes, settings, trained_columns(start_from, data))


def first_params(plan: Plan, request: Request, resumed: Resumed, places: list[Any]) -> tuple[Plan, Any]:
    """The plan with the module's fields filled in, and parameters to start from, which a step may overwrite."""
    stored = resumed.read_params() if offers(plan.module, "grow") else None  # The data chose their shapes.
    if request.start_from is None:
        module, params = start_module(plan.module, plan.examples, plan.settings.seed, request.vectors, stored)
    else:
        module, params = continue_module(plan.module, plan.examples, request.start_from, stored)
        params = copy_to_host(params)
    solves = request.start_from is None and resumed.is_new
    replaces = plan.passes is None
    params, examples = start_head(module, params, plan.examples, places, solves=solves, replaces=replaces)
    return dataclasses.replace(plan, module=module, examples=examples), params


def identity_of(plan: Plan, request: Request) -> dict[str, Any]:
    """docs/format.md lists the keys. A path counts by its last part, so folders may move and machines may differ."""
    module, examples, settings, start_from = plan.module, plan.examples, plan.settings, request.start_from
    start: list[Any] = [] if start_from is None else list(named_leaves(start_from.params).values())
    if request.vectors is not None:
        with open(request.vectors, "rb") as file:
            start.append(hashlib.file_digest(file, "sha256").digest())
    tokenizer = examples.tokenizer
    return {
        "data": fingerprint(examples.data),
        "module": type(module).__name__,
        "task": examples.task.name,
        "input": " ".join(one.name for one in examples.inputs.values()),
        **{f"settings.{name}": value for name, value in settings.to_dict().items()},
        **{f"module.{name}": value for name, value in plain_json(fields_of(module)).items()},
        "validation": examples.validation and fingerprint(examples.validation[0]),
        "tokenizer": tokenizer and digest_of([word.encode() for word in tokenizer.vocabulary]),
        "start": digest_of(start),
    }
