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
from fnets.fitting._sources import describe_reading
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
    """Learn the vocabulary and the labels, train `module`, and return the epoch that did best on validation.

    An option left None takes the default of the net's recipe, or else a general one. The same seed gives the same
    result.

    >>> import fnets
    >>> model = fit(fnets.models.BOW(), fnets.data.sample("train"), epochs=3, progress=False)
    >>> len(model.history), model.probabilities(["A fine film.", ""]).shape
    (3, (2, 2))

    Args:
        module: a net from the encoded input, or a dict of several, to logits; or a `fnets.recipes.Recipe` with its net.
            A Linen module's fields `vocab_size` and `classes` are filled in where they are None. A net of NNX or
            Equinox may be given as its class, which is then built with those. It is passed `train=` if it takes that.
            None chooses the built-in net that suits the inputs and the task.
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
        start_from: a trained or loaded model, to go on from. It gains any new labels and words. With another `task`,
            it gets a new head.
        frozen: parameters to leave as they are, by name, layer or pattern, besides any that the recipe freezes.
        lora: for a pretrained net, leave its weights as they are, and train an adapter of this rank, such as 8, on each
            projection. A checkpoint holds only what is trained. In the model, the adapters are merged into the weights.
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
            choose_progress(progress and jax.process_index() == 0).say(describe_reading(plan.examples.data))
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
