"""`fit` and `evaluate`: a module, an input and a task put together over `Trainer`."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from fnets._core import PathLike, describe
from fnets._engine import choose_places, explaining_failures, local_places
from fnets._views import choose_progress
from fnets.data import TOKENIZER_FILE, read_like, warn_of_overlap
from fnets.fitting._examples import describe_reading, task_for_scoring
from fnets.fitting._models import Models
from fnets.fitting._module import module_loss
from fnets.fitting._plan import Plan, Request, Resumed, first_params, identity_of, make_plan
from fnets.fitting._settings import Settings
from fnets.fitting._sides import grouped, sides_of
from fnets.inference import Model, dataset_scores, reading_of
from fnets.inputs import Input
from fnets.tasks import Report, Task, ThresholdSpec
from fnets.training import Checkpoints, State, Trainer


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
    min_count: int | None = None,
    tokenizer: Any = None,
    vectors: PathLike | None = None,
    start_from: Model | None = None,
    frozen: str | Iterable[str] | None = None,
    sparse: bool | None = None,
    mixed_precision: bool | None = None,
    check_independence: bool = True,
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
        min_count: in how many training examples a word, a character, an n-gram or a category must occur to be learned.
            It is 2 by default, so that a stored model does not spell out what only one example says. 1 keeps all.
        tokenizer: a `fnets.data.Tokenizer`, one of Hugging Face's, or the path of a tokenizer.json or a word list.
            It also splits the targets of "generate" and "transcribe".
        vectors: a GloVe or word2vec text file, from which the embedding starts.
        start_from: a trained or loaded model, to go on from. It gains any new labels and words.
        frozen: parameters to leave as they are, by name, layer or pattern, besides any that the module freezes.
        sparse: update only the used rows of embeddings, as in `Trainer`. By default this is done with the optimizers
            that fnets chooses or offers; any other gives what it gives in Optax.
        mixed_precision: compute in bfloat16, and keep the parameters in float32.
        check_independence: refuse a module in which an example's result depends on its batch mates.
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
    request = Request(module, data, task, inputs, valid, tokenizer, vectors, start_from, threshold, per_label, asked)
    if on_epoch is not None and not callable(on_epoch):
        raise TypeError(f"on_epoch must be a function of the model, but got {describe(on_epoch)}.")
    places = choose_places(devices, platform)
    saved = None if checkpoints is None else Checkpoints(checkpoints, seconds=checkpoint_seconds)
    with jax.default_device(local_places(places)[0]), explaining_failures(), saved or contextlib.nullcontext():
        resumed = Resumed.of(saved)
        plan, params = first_params(make_plan(request, resumed, places), request, resumed, places)
        identity = identity_of(plan, request) if saved or jax.process_count() > 1 else {}
        if saved:
            saved.check(identity)  # The parameters may have come from there.
        batches, steps = plan.batches()
        trainer = _trainer(plan, steps, None if devices is None else places, platform, check_independence)
        state = State(params, seed=plan.settings.seed)
        del params  # So that the first step frees them.
        if saved and plan.examples.tokenizer:
            saved.files[TOKENIZER_FILE] = plan.examples.tokenizer.to_json().encode()
        if progress and not plan.passes and jax.process_index() == 0:
            choose_progress(shown=True).say(describe_reading(plan.examples.data))
        models = Models(plan, places, start_from, resumed)
        state = trainer.train(
            state,
            batches,
            epochs=plan.settings.epochs,
            steps_per_epoch=plan.settings.steps_per_epoch,
            valid=models.validate if plan.examples.validation else None,
            patience=plan.settings.patience,
            hooks=[functools.partial(models.show_to, on_epoch)] if on_epoch else [],
            checkpoints=saved,
            identity=identity,
            progress=progress,
        )
        return models.final(state, threshold, per_label)


def _trainer(
    plan: Plan, steps: int | None, devices: list[Any] | None, platform: str | None, check_independence: bool
) -> Trainer:
    settings = plan.settings
    return Trainer(
        module_loss(plan.module, plan.examples.task, plan.examples.sides),
        settings.build_optimizer(steps),
        devices=devices,
        platform=platform,
        has_aux=True,
        frozen=settings.frozen,
        accumulate=settings.accumulate,
        sparse=settings.sparse,
        mixed_precision=settings.mixed_precision,
        check_independence=check_independence,
    )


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
    scores = dataset_scores(model, data)
    return task.report(grouped(scores, sides_of(model.task_spec, data)), data)
