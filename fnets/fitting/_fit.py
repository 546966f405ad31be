"""`fit`: `prepare`, a `Trainer`, and the model of its state."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

from fnets._engine import get_places
from fnets._views import choose_progress
from fnets.fitting._plan import Plan
from fnets.fitting._prepare import prepare
from fnets.fitting._summary import describe_reading
from fnets.inference import Model
from fnets.runtime import Input, PathLike, describe
from fnets.tasks import Task, ThresholdSpec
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
    lora: int | None = None,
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
    """Train a net on examples, and return the `Model` of the epoch that did best on validation.

    `fit` learns the vocabulary and the labels from `data`, and holds out the validation examples. An option that is
    None gets a default that suits the net and the data, and `model.settings` shows what was used. The same seed gives
    the same result.

    >>> import fnets
    >>> model = fit(fnets.models.BOW(), fnets.data.sample("train"), epochs=3, progress=False)
    >>> len(model.history), model.probabilities(["A fine film.", ""]).shape
    (3, (2, 2))

    Args:
        module: the net, of Linen, NNX or Equinox, or a `fnets.recipes.Recipe` that holds the net. With None, `fit`
            chooses the built-in net that suits the inputs and the task.

            - The net takes the encoded input, or a dict if there are several inputs, and returns logits. If it has a
              parameter `train`, `fit` passes that too.
            - In a Linen module, `fit` fills in the fields `vocab_size` and `classes` if they are None.
            - For NNX or Equinox, you may pass the class. `fit` then builds the net with `vocab_size` and `classes`.
        data: a `Dataset`, or anything that `fnets.read` takes.
        task: a task of `fnets.tasks` or your own, as an instance, a class or a name. By default `data.task`.
        inputs: if the data has one input, its kind from `fnets.inputs`, as an instance, a class or a name. For a
            table, a list of columns or a dict from columns to kinds, as for `fnets.read`.
        epochs: the number of passes over the training examples.
        batch_size: the number of examples in a batch, over all devices.
        batch_tokens: in place of `batch_size`, fill each batch up to this many tokens.
        even_batches: give every batch the same mix of long and short examples, which needs less padding.
        accumulate: the number of batches in one update. They run in turn, so they need the memory of one batch.
        optimizer: a function that makes an optax optimizer from a learning rate, such as `optax.adam`. Or an
            optimizer that has its rate already, such as `optax.adam(1e-3)`.
        learning_rate: a number, or an optax schedule.
        schedule: how the learning rate changes over the run, if it is a number. With "linear" or "cosine" it falls to
            zero, and with "constant" it stays.
        warmup: the share of the steps, at the start of the run, over which the learning rate rises to its full value.
        clip: scale the gradients down if their global norm exceeds this number.
        valid: examples to validate on, in place of held-out examples. With fewer than 10 validation examples, `fit`
            neither chooses the epoch nor calibrates.
        valid_fraction: the share of each label's examples to hold out for validation; 0 holds out none. The default
            share is held out only if it makes 20 examples or more.
        patience: stop after this many epochs without a better validation score.
        keep_best: return the best epoch, and not the last. On by default, except where the n-gram model validates only
            on the few examples that it holds out by default.
        class_weights: weights for the labels in the loss: a dict from labels to weights, or "balanced".
        calibrate: fit the temperature of the probabilities on the validation examples. On by default.
        threshold, per_label: as for `Model.with_threshold`. A goal such as "f1" is fitted on the validation examples.
        vocab_size: the greatest size of the learned vocabulary. If the data holds ids of your own, the number of rows
            in the embedding.
        min_count: the number of training examples in which a word, a character, an n-gram or a category must occur to
            be learned. The default is 2, so that a stored model does not spell out what only one example says. With 1,
            all are learned.
        tokenizer: a `fnets.data.Tokenizer`, a Hugging Face tokenizer, or the path of a tokenizer.json or a word list.
            For the tasks "generate" and "transcribe", it also splits the targets.
        vectors: the path of a GloVe or word2vec text file, whose vectors initialize the embedding.
        start_from: a trained or loaded model to train further. It gains any new labels and words. With another `task`,
            it gets a new head.
        frozen: parameters that are not trained, by name (`"fc1.w"`), layer (`"fc1"`) or pattern (`"*.b"`). Parameters
            that the recipe freezes stay frozen too.
        lora: for a pretrained net, the rank of LoRA adapters, such as 8. The net's weights are frozen, and an adapter
            on each projection is trained. Checkpoints hold only what is trained. In the returned model, the adapters
            are merged into the weights.
        sparse: update only the embedding rows that a batch uses, as in `Trainer`. By default, updates are sparse with
            the optimizer that `fit` chooses and with the optimizers of `fnets.optimizers`. Any other optimizer gives
            the same result as in Optax.
        mixed_precision: compute in bfloat16, and keep the parameters in float32.
        check_independence: refuse a net in which one example's result depends on the other examples of its batch.
        shuffle_buffer: read `data` as a stream, and shuffle it through a buffer of this many examples. The vocabulary,
            the labels and the validation examples come from the examples that first fill the buffer. A stream is
            trained for one epoch by default.
        steps_per_epoch: for a stream, the number of updates in an epoch. By default an epoch is one pass.
        seed: the seed of the first parameters, the validation split, the examples' order and dropout.
        devices: the number of devices to train and predict on, or a list from `get_places`. By default, whatever is
            fastest.
        platform: "cpu", "gpu" or "tpu". By default an accelerator, if there is one.
        checkpoints: a folder for checkpoints. If it has some, the run resumes from the newest.
        checkpoint_seconds: the time between checkpoints within an epoch.
        on_epoch: a function to call after each epoch, with that epoch's `Model`.
        progress: show what was read, a bar, and a line for each epoch, on standard error.
    """
    if on_epoch is not None and not callable(on_epoch):
        raise TypeError(f"on_epoch must be a function of the model, but got {describe(on_epoch)}.")
    if isinstance(devices, int):  # Before anything else starts JAX, which fixes their number.
        devices = get_places(devices, platform=platform)
    if checkpoints is None:
        saved = None
    else:
        saved = Checkpoints(checkpoints, seconds=checkpoint_seconds)
    with saved or contextlib.nullcontext():
        plan = prepare(
            module,
            data,
            task,
            inputs=inputs,
            valid=valid,
            tokenizer=tokenizer,
            vectors=vectors,
            start_from=start_from,
            threshold=threshold,
            per_label=per_label,
            devices=devices,
            platform=platform,
            checkpoints=saved,
            epochs=epochs,
            batch_size=batch_size,
            batch_tokens=batch_tokens,
            even_batches=even_batches,
            accumulate=accumulate,
            optimizer=optimizer,
            learning_rate=learning_rate,
            schedule=schedule,
            warmup=warmup,
            clip=clip,
            valid_fraction=valid_fraction,
            patience=patience,
            keep_best=keep_best,
            class_weights=class_weights,
            calibrate=calibrate,
            vocab_size=vocab_size,
            min_count=min_count,
            frozen=frozen,
            lora=lora,
            sparse=sparse,
            mixed_precision=mixed_precision,
            shuffle_buffer=shuffle_buffer,
            steps_per_epoch=steps_per_epoch,
            seed=seed,
        )
        if shuffle_buffer is None:
            display = choose_progress(progress and jax.process_index() == 0)
            display.say(describe_reading(plan.examples.data))
        trainer = Trainer(
            plan.loss,
            plan.optimizer,
            **plan.trainer_options,
            devices=devices,
            platform=platform,
            check_independence=check_independence,
        )
        if on_epoch is None:
            hooks = []
        else:
            hooks = [functools.partial(_show_model, on_epoch, plan)]
        state = trainer.train(
            plan.initial_state(), plan.batches, **plan.train_options, hooks=hooks, checkpoints=saved, progress=progress
        )
        return plan.model(state)


def _show_model(on_epoch: Callable[[Model], Any], plan: Plan, state: State) -> None:
    """A hook that never stops the run, whatever `on_epoch` returns."""
    on_epoch(plan.model_so_far(state))
