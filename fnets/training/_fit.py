"""`fit` and `evaluate`: a module, an input and a task put together over `Trainer`."""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import jax

from fnets._core import PathLike, copy_to_host, describe, digest_of, fields_of, named_leaves, plain_json
from fnets._engine import choose_places, explaining_failures, local_places
from fnets._views import choose_progress
from fnets.data import TOKENIZER_FILE, Columns, Tokenizer, fingerprint, read_like, warn_of_overlap
from fnets.inference import Model, reading_of
from fnets.inputs import Input
from fnets.tasks import Classify, Report, Task, ThresholdSpec, has_goal
from fnets.training._batches import Batches
from fnets.training._checkpoints import Checkpoints
from fnets.training._examples import (
    Examples,
    Passes,
    as_asked,
    choose_task,
    default_module,
    describe_reading,
    open_source,
    prepare_examples,
    stream_batches,
    task_for_scoring,
    trained_columns,
)
from fnets.training._growth import grown_inputs
from fnets.training._head import start_head
from fnets.training._loop import Validation
from fnets.training._module import adapt_module, check_module, continue_module, module_loss, start_module
from fnets.training._settings import Settings, choose_settings
from fnets.training._sides import as_seen, grouped, sides_of
from fnets.training._step import State
from fnets.training._trainer import Trainer

_LEAST_VALIDATION = 10  # Fewer examples say next to nothing about an epoch or a temperature.
_TO_FIT_THRESHOLDS = 500  # Validation examples, if that is between a tenth and a fifth of all.


def fit(
    module: Any,
    data: Any,
    *,
    task: Task | type[Task] | str | None = None,
    inputs: Input | type[Input] | str | Sequence[str] | Mapping[str, Any] | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    batch_tokens: int | None = None,
    even_batches: bool | None = None,
    accumulate: int | None = None,
    optimizer: Any = None,
    learning_rate: float | Callable[[Any], Any] | None = None,
    schedule: str | None = None,
    warmup: float | None = None,
    clip: float | None = None,
    valid: Any = None,
    valid_fraction: float | None = None,
    patience: int | None = None,
    keep_best: bool | None = None,
    class_weights: str | Mapping[str, float] | None = None,
    calibrate: bool | None = None,
    threshold: ThresholdSpec | None = None,
    per_label: bool = False,
    vocab_size: int | None = None,
    tokenizer: Any = None,
    vectors: PathLike | None = None,
    start_from: Model | None = None,
    frozen: str | Iterable[str] | None = None,
    sparse: bool | None = None,
    mixed_precision: bool | None = None,
    shuffle_buffer: int | None = None,
    steps_per_epoch: int | None = None,
    seed: int = 0,
    devices: Any = None,
    platform: str | None = None,
    checkpoints: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
    on_epoch: Callable[[Model], Any] | None = None,
    progress: bool = True,
) -> Model:
    """Learn the vocabulary and the labels, train `module`, and return the epoch that did best on validation.

    An option left None takes the module's default, or else a general one. The same seed gives the same result.

    >>> import fnets
    >>> model = fit(fnets.models.BOW(), fnets.data.sample("train"), epochs=3, progress=False)
    >>> len(model.history), model.probabilities(["A fine film.", ""]).shape
    (3, (2, 2))

    Args:
        module: a Linen module from the encoded input, or a dict of several, to logits. Its fields `vocab_size` and
            `classes` are filled in where they are None, and it is passed `train=` if it takes that. None chooses the
            built-in net that suits the inputs and the task.
        data: a `Dataset`, or anything that `fnets.read` takes.
        task: one of `fnets.tasks` or your own, as an instance, a class or a name. By default `data.task`.
        inputs: likewise one of `fnets.inputs`, for the one input; or columns and their kinds, as `fnets.read` takes.
        batch_size: examples in a batch, over all devices.
        batch_tokens: fill each batch up to this many tokens instead.
        even_batches: give every batch its share of long and short examples, which needs less padding.
        accumulate: batches that make one update. They run in turn, so they need the memory of one.
        optimizer: an optax optimizer, or a function from a learning rate to one, such as `optax.adam`.
        learning_rate: a number, or an optax schedule.
        schedule: how a number falls to zero over the run: "linear", "cosine" or not at all, "constant".
        warmup: the share of the steps over which the rate first rises.
        clip: the greatest norm of all gradients together.
        valid: examples to validate on. By default `valid_fraction` of each label's are held out, if that makes 20
            or more; 0 holds none out. Fewer than 10 neither choose the epoch nor calibrate.
        patience: stop after this many epochs without a better validation score.
        keep_best: return the epoch that did best, and not the last. On by default, except for the n-gram model on the
            few examples that it holds out unasked.
        class_weights: "balanced", or a weight by label, for the loss.
        calibrate: fit the probabilities' temperature on the validation examples. On by default.
        threshold, per_label: as for `Model.with_threshold`. A goal is fitted on the validation examples.
        vocab_size: the most ids in the learned vocabulary. With ids of your own, the rows of the table.
        tokenizer: a `fnets.data.Tokenizer`, one of Hugging Face's, or the path of a tokenizer.json or a word list.
            It also splits the targets of "generate" and "transcribe".
        vectors: a GloVe or word2vec text file, from which the embedding starts.
        start_from: a trained or loaded model, to go on from. It gains any new labels and words.
        frozen: parameters to leave as they are, by name, layer or pattern, besides any that the module freezes.
        sparse: update only the used rows of embeddings, which makes momentum, Adam and weight decay lazy. By default
            this is done wherever it is sound; True makes it an error where it is not.
        mixed_precision: compute in bfloat16, and keep the parameters in float32.
        shuffle_buffer: take `data` as a stream, shuffled through a buffer of this many examples. The vocabulary, the
            labels and the validation examples come from the first bufferful.
        steps_per_epoch: how many updates of a stream make an epoch; by default one pass over it. A stream gets one
            epoch unless `epochs` asks for more.
        devices: how many, or a list from `get_places`, to train and to predict on. By default, whatever is fastest.
        checkpoints: a folder to save the run in, and to resume it from.
        checkpoint_seconds: the time between checkpoints within an epoch.
        on_epoch: called after each epoch with the model as it then is.
        progress: show what was read, a bar, and a line for each epoch, on standard error.
    """
    asked = {name: value for name, value in locals().items() if name in Settings.__dataclass_fields__}
    _check_arguments(module, valid, valid_fraction, start_from, (task, inputs, tokenizer, vectors), on_epoch)
    places = choose_places(devices, platform)
    saved = None if checkpoints is None else Checkpoints(checkpoints, seconds=checkpoint_seconds)
    with jax.default_device(local_places(places)[0]), explaining_failures(), saved or contextlib.nullcontext():
        # A resumed run keeps the vocabulary and the rule for validation that it began with.
        least = saved.identity.get("least_validation", _LEAST_VALIDATION) if saved else _LEAST_VALIDATION
        first, passes = open_source(data, shuffle_buffer, as_asked(trained_columns(start_from), task, inputs))
        task, first = choose_task(task, first, start_from, tokenizer)
        _check_threshold(task, threshold, per_label)
        if has_goal(threshold) and valid is None and valid_fraction is None:
            asked["valid_fraction"] = min(max(_TO_FIT_THRESHOLDS / len(first), 0.1), 0.2)
        if (
            saved
            and TOKENIZER_FILE in saved.files
            and tokenizer is None
            and start_from is None
            and not isinstance(inputs, Input)
        ):
            tokenizer = Tokenizer.from_json(saved.files[TOKENIZER_FILE].decode())
        module = default_module(first, task, inputs) if module is None else module
        # One that release 0.1 began also keeps its module and its settings, whatever the defaults are now.
        earlier = saved.identity if saved and saved.identity and not saved.identity.get("adapted") else {}
        module = module if earlier else adapt_module(module, first, task, start_from)
        if keep_best is None and (valid is not None or valid_fraction is not None or patience is not None):
            asked["keep_best"] = True
        settings = choose_settings(module, first, task, asked, least, earlier)
        if passes and isinstance(data, Iterator) and settings.epochs > 1 and not settings.steps_per_epoch:
            raise ValueError(
                "An iterator can be read only once. Give steps_per_epoch, or an iterable that starts again."
            )
        grow, total = None, 0 if earlier else vocab_size
        if start_from is not None:
            grow = functools.partial(grown_inputs, start_from, module, total=total, more=settings.vocab_size)
        given = {"task": task, "inputs": inputs, "valid": valid, "tokenizer": tokenizer, "start_from": start_from}
        examples = prepare_examples(module, first, settings, **given, grow=grow)
        if has_goal(threshold) and examples.validation is None:
            raise ValueError("A threshold is fitted on validation examples. Give valid, or a valid_fraction above 0.")
        if start_from is None:
            stored = saved._stored_params() if saved and earlier else None
            module, params = start_module(module, examples, settings.seed, vectors, stored)
        else:
            module, params = continue_module(module, examples, start_from, grows=not earlier)
        is_new = start_from is None and not (saved and saved.identity)
        params, examples = start_head(module, params, examples, places, solves=is_new, replaces=not (passes or earlier))
        batches, steps = _batches(examples, passes, settings)
        trainer = Trainer(
            module_loss(module, examples.task, examples.sides),
            settings.build_optimizer(steps),
            devices=None if devices is None else places,
            platform=platform,
            has_aux=True,
            frozen=settings.frozen,
            accumulate=settings.accumulate,
            sparse=settings.sparse,
            mixed_precision=settings.mixed_precision,
        )
        state = trainer.init(params, seed=settings.seed)
        state._is_private = True
        del params  # The state has its own copy.
        models = _Models(module, examples, settings, places, trained_columns(start_from, first), least)
        if saved and examples.tokenizer:
            saved.files[TOKENIZER_FILE] = examples.tokenizer.to_json().encode()
        if progress and not passes and jax.process_index() == 0:
            choose_progress(shown=True).say(describe_reading(examples.data))
        state = trainer.train(
            state,
            batches,
            epochs=settings.epochs,
            steps_per_epoch=settings.steps_per_epoch,
            valid=models.validate if examples.validation else None,
            patience=settings.patience,
            hooks=[functools.partial(models.show_to, on_epoch)] if on_epoch else [],
            checkpoints=saved,
            identity=_identity(module, examples, settings, start_from, vectors, least) | {"adapted": not earlier}
            if saved or jax.process_count() > 1
            else {},
            progress=progress,
        )
        return models.final(state, threshold, per_label)


def _check_threshold(task: Any, threshold: ThresholdSpec | None, per_label: bool) -> None:
    if threshold is not None and "with_threshold" not in task.methods:
        raise ValueError(f"A threshold cannot apply to the task {task.name!r}. Leave it out.")
    if threshold is not None:
        task.check_threshold(threshold, per_label)
    elif per_label:
        raise ValueError("per_label is for a fitted threshold. Give threshold too, such as 'f1'.")


def _check_arguments(
    module: Any, valid: Any, fraction: Any, start_from: Any, brought: tuple[Any, ...], on_epoch: Any
) -> None:
    if module is not None:
        check_module(module)
    if start_from is not None and not isinstance(start_from, Model):
        raise TypeError(f"start_from must be what fit or load returns, but got {describe(start_from)}.")
    if start_from is not None and any(option is not None for option in brought):
        raise ValueError("start_from brings its own tokenizer, word vectors, task and inputs. Leave those options out.")
    if valid is not None and fraction is not None:
        raise ValueError("Validation examples come from valid or from valid_fraction. Give only one of them.")
    if on_epoch is not None and not callable(on_epoch):
        raise TypeError(f"on_epoch must be a function of the model, but got {describe(on_epoch)}.")


def _batches(examples: Examples, passes: Passes | None, settings: Settings) -> tuple[Any, int | None]:
    """What the trainer takes as data, and the steps of the whole run if they are known."""
    if passes is not None:
        steps = settings.steps_per_epoch and settings.steps_per_epoch * settings.epochs
        return functools.partial(stream_batches, examples, passes, settings), steps
    limit = settings.batch_limit(settings.accumulate)
    batches = Batches(examples.batch, **limit, examples=examples.rows, seed=settings.seed, even=settings.even_batches)
    return batches, sum(len(batches.plan(epoch)) for epoch in range(settings.epochs))


class _Models:
    """Makes a model of the trainer's state, and validates it. All share one predictor, and so its compilations."""

    def __init__(
        self, module: Any, examples: Examples, settings: Settings, places: list[Any], columns: Columns, least: int
    ) -> None:
        make = functools.partial(Model.from_module, module, {}, inputs=examples.inputs, task=examples.task)
        # Processes validate together, but each uses its model alone.
        self._blank = make(devices=local_places(places))
        is_local = len(local_places(places)) == len(places)
        self._shared = self._blank if is_local and examples.features is None else make(devices=places)
        self._blank._predictor().before = examples.features
        self._blank.settings, self._blank.columns, self._blank._trained_on = (
            settings.to_dict(),
            columns,
            examples.hashes,
        )
        self._task, self._validation = examples.task, examples.validation
        is_enough = examples.validation is not None and len(examples.validation[0]) >= least
        self._chooses = (is_enough and settings.keep_best) or settings.patience is not None
        self._calibrates = is_enough and settings.calibrate
        self._temperatures: dict[int, float] = {}
        self._advice: dict[int, str | None] = {}

    def _report(self, state: State, epoch: int) -> Report:
        assert self._validation is not None
        data, encoded = self._validation
        scores = grouped(
            dataclasses.replace(self._shared, params=state.params).run(encoded), sides_of(self._task, data)
        )
        if self._calibrates:
            self._temperatures[epoch] = self._task.calibrate(scores, data)
        self._advice[epoch] = self._task.advice(scores, data, report := self._task.report(scores, data))
        return report

    def validate(self, state: State) -> Validation:
        report = self._report(state, len(state.history) + 1)
        scores = {"loss": report.loss} | ({} if report.accuracy is None else {"accuracy": report.accuracy})
        if report.confusion is None and report.f1 is not None:
            scores["f1"] = report.f1
        return Validation(scores | report.metrics, self._task.merit(report) if self._chooses else None)

    def of(self, state: State, epoch: int, params: Any) -> Model:
        if self._calibrates and epoch not in self._temperatures:  # It was validated before the run was resumed.
            self._report(state, epoch)
        return dataclasses.replace(
            self._blank,
            params=params,
            history=copy.deepcopy(state.history),
            settings=dict(self._blank.settings),
            best_epoch=state.best_epoch,
            temperature=self._temperatures.get(epoch, 1.0),
            resumed_from=state.resumed_from,
        )

    def final(self, state: State, threshold: ThresholdSpec | None, per_label: bool) -> Model:
        """That of the best epoch, with the thresholds that were asked for, or else with any advice on them."""
        model = self.of(state, epoch := state.best_epoch or len(state.history), state._last_params())
        if threshold is None:
            if advice := self._advice.get(epoch):
                warnings.warn(advice, stacklevel=3)
            return model
        data, encoded = self._validation if self._validation and has_goal(threshold) else (None, None)
        task = cast(Classify, self._task).with_threshold(threshold, per_label, encoded and model.run(encoded), data)
        return dataclasses.replace(model, task_spec=task)

    def show_to(self, on_epoch: Callable[[Model], Any], state: State) -> None:
        on_epoch(self.of(state, len(state.history), copy_to_host(state.params)))


def _identity(
    module: Any, examples: Examples, settings: Settings, start_from: Model | None, vectors: PathLike | None, least: int
) -> dict[str, Any]:
    """docs/format.md lists the keys. A path counts by its last part, so folders may move and machines may differ."""
    start: list[Any] = [] if start_from is None else list(named_leaves(start_from.params).values())
    if vectors is not None:
        with open(vectors, "rb") as file:
            start.append(hashlib.file_digest(file, "sha256").digest())
    tokenizer, rate = examples.tokenizer, settings.learning_rate
    return {
        "data": fingerprint(examples.data),
        "module": type(module).__name__,
        "task": examples.task.name,
        "input": " ".join(one.name for one in examples.inputs.values()),
        **{f"settings.{name}": value for name, value in settings.to_dict().items()},
        **{f"module.{name}": value for name, value in plain_json(fields_of(module)).items()},
        "validation": examples.validation and fingerprint(examples.validation[0]),
        "least_validation": least,
        "tokenizer": tokenizer and digest_of([word.encode() for word in tokenizer.vocabulary]),
        "start": digest_of(start),
        "rates": [float(rate(4**power)) for power in range(10) if callable(rate)],
    }


def evaluate(model: Model, data: Any, *, unknown_labels: str = "error") -> Report:
    """Score a trained or loaded model on labelled examples: a `Dataset`, or anything that `fnets.read` takes.

    Where a table has the columns that the model was trained on, those are read. A label that the model lacks is an
    error or, with `unknown_labels="wrong"`, counts as a wrong answer.
    """
    if not isinstance(model, Model):
        raise TypeError(f"evaluate takes what fit or load returns, then the data, but got {describe(model)} first.")
    data = read_like(reading_of(model), data)
    if not len(data):
        raise ValueError("There are no examples to score. Give at least one.")
    task = task_for_scoring(model.task_spec, data, unknown_labels)
    data = task.conform(data)
    warn_of_overlap(model._trained_on, data, "evaluated")
    seen = as_seen(model.task_spec, data)
    scores = model.scores(seen.texts if len(seen.kinds) == 1 else seen.inputs)
    return task.report(grouped(scores, sides_of(model.task_spec, data)), data)
