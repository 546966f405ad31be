"""`fit`: from a module and labelled examples to a trained model."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from fnets._engine import _cluster
from fnets._files import PathLike
from fnets._inference._model import Model
from fnets._inputs import describe
from fnets.training._checkpoints import open_checkpoints
from fnets.training._contract import check_module
from fnets.training._devices import asked_places
from fnets.training._examples import describe_reading
from fnets.training._identity import check_processes_agree, identity_of
from fnets.training._progress import choose_progress
from fnets.training._run import Run
from fnets.training._settings import Settings
from fnets.training._setup import set_up


def fit(
    module: Any,
    data: Any,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    batch_tokens: int | None = None,
    accumulate: int | None = None,
    optimizer: Any = None,
    learning_rate: float | Callable[[Any], Any] | None = None,
    schedule: str | None = None,
    warmup: float | None = None,
    clip: float | None = None,
    valid: Any = None,
    valid_fraction: float | None = None,
    patience: int | None = None,
    class_weights: str | Mapping[str, float] | None = None,
    calibrate: bool | None = None,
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
        module: a Linen module from a Ragged of ids to logits. Its fields `vocab_size` and `classes` are filled in
            where they are None, and it is passed `train=` if it takes that.
        data: a `Dataset`, or anything that `fnets.read` takes.
        batch_size: examples in a batch, over all devices.
        batch_tokens: fill each batch up to this many tokens instead.
        accumulate: batches that make one update. They run in turn, so they need the memory of one.
        optimizer: an optax optimizer, or a function from a learning rate to one, such as `optax.adam`.
        learning_rate: a number, or an optax schedule.
        schedule: how a number falls to zero over the run: "linear", "cosine" or not at all, "constant".
        warmup: the share of the steps over which the rate first rises.
        clip: the greatest norm of all gradients together.
        valid: examples to validate on. By default `valid_fraction` of each label's are held out; 0 holds none out.
        patience: stop after this many epochs without a better validation score.
        class_weights: "balanced", or a weight by label, for the loss.
        calibrate: fit the probabilities' temperature on the validation examples. On by default.
        vocab_size: the most ids in the learned vocabulary. With ids of your own, the rows of the table.
        tokenizer: a `fnets.data.Tokenizer`, one of Hugging Face's, or the path of a tokenizer.json or a word list.
        vectors: a GloVe or word2vec text file, from which the embedding starts.
        start_from: a trained or loaded model, whose weights, tokenizer and labels to go on with.
        frozen: parameters to leave as they are, by name, layer or pattern, besides any that the module freezes.
        sparse: update only the used rows of embeddings, which makes momentum, Adam and weight decay lazy. By default
            this is done wherever it is sound; True makes it an error where it is not.
        mixed_precision: compute in bfloat16, and keep the parameters in float32.
        shuffle_buffer: take `data` as a stream, shuffled through a buffer of this many examples. The vocabulary, the
            labels and the validation examples come from the first bufferful.
        steps_per_epoch: how many updates of a stream make an epoch; by default one pass over it. A stream gets one
            epoch unless `epochs` asks for more.
        devices: how many, or a list from `get_places`. By default, whatever is fastest.
        checkpoints: a folder to save the run in, and to resume it from.
        checkpoint_seconds: the time between checkpoints within an epoch.
        on_epoch: called after each epoch with the model as it then is.
        progress: show what was read, a bar, and a line for each epoch, on standard error.
    """
    asked = {name: value for name, value in locals().items() if name in Settings.__dataclass_fields__}
    check_module(module)
    if start_from is not None and not isinstance(start_from, Model):
        raise TypeError(f"start_from must be what fit or load returns, but got {describe(start_from)}.")
    if on_epoch is not None and not callable(on_epoch):
        raise TypeError(f"on_epoch must be a function of the model, but got {describe(on_epoch)}.")
    places = asked_places(devices, platform)
    own = next(place for place in places if place.process_index == jax.process_index())
    with (
        jax.default_device(own),
        _cluster.naming_lost_peers(),
        open_checkpoints(checkpoints, checkpoint_seconds) as saved,
    ):
        if saved is not None and tokenizer is None and start_from is None:
            tokenizer = saved.tokenizer
        setup, params = set_up(
            module,
            data,
            asked,
            valid=valid,
            tokenizer=tokenizer,
            vectors=vectors,
            start_from=start_from,
            places=places,
            choose_places=devices is None,
        )
        if saved is not None or setup.stepper.replicas.is_distributed:
            identity = identity_of(setup, params, start_from, vectors)
            if setup.stepper.replicas.is_distributed:
                check_processes_agree(identity)
            if saved is not None:
                saved.identify(identity, setup.examples.tokenizer)
        shown = progress and jax.process_index() == 0
        run = Run(setup, params, saved, display := choose_progress(shown))
        if shown and shuffle_buffer is None:
            display.say(describe_reading(setup.examples.given.data))
        del params  # The run has its own copy.
        return run.train(on_epoch)
