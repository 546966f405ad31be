"""fnets as its users run it. A round of training is an epoch of `fit`, with its batching and its default optimizer."""

import functools
import tempfile
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from protocol import Job, answer

import fnets
from fnets import layers, ops

fnets.parallel.keep_memory()
job, compilations = Job(), []
if not Path(fnets.__file__).is_relative_to(job.options.get("checkout", "/")):
    raise SystemExit(f"fnets comes from {fnets.__file__}, not from the checkout asked for.")


class OwnNet(nn.Module):
    """The built-in nets, as a user might write them."""

    @nn.compact
    def __call__(self, words):
        x = layers.Embedding(job.vocab_size, 128)(words)
        if job.net == "bow":
            x = nn.tanh(layers.Dense(128)(nn.tanh(ops.sequence_pool(x, "sum"))))
        elif job.net == "cnn":
            x = ops.sequence_pool(layers.Conv(128, window=3)(x).map(nn.tanh), "max")
        elif job.net == "attention":
            x = ops.sequence_pool(layers.SelfAttention(heads=8, head_size=64)(x), "average")
        else:
            x = jnp.tanh(ops.sequence_pool((layers.LSTM if job.net == "lstm" else layers.GRU)(128)(x), "max"))
        return layers.Dense(job.classes)(nn.tanh(layers.Dense(96)(x)))


class OwnEncoder(nn.Module):
    """An encoder like BERT, from public layers."""

    @nn.compact
    def __call__(self, words):
        width, heads, depth, longest = (job.options[name] for name in ("width", "heads", "depth", "longest"))
        fused_length = longest if job.options.get("fused") else None
        x = layers.Positions(max_length=longest)(layers.Embedding(job.vocab_size, width)(words))
        for _ in range(depth):
            x = layers.TransformerBlock(heads, width // heads, norm_first=False, fused_length=fused_length)(x)
        return layers.Dense(job.classes)(ops.sequence_pool(x, "average"))


def net_and_options():
    """The module, and its options of `fit`."""
    if job.net == "encoder":
        precision = job.options.get("mixed_precision", False)
        return OwnEncoder(), {"optimizer": optax.adam, "learning_rate": 1e-4, "mixed_precision": precision}
    if job.options.get("own_net"):
        optimizer = fnets.optimizers.adagrad if job.net == "bow" else functools.partial(optax.adam, b2=0.99)
        return OwnNet(), {"optimizer": optimizer, "sparse": True}
    built_in = getattr(fnets.models, "Attention" if job.net == "attention" else job.net.upper())
    return built_in(vocab_size=job.vocab_size, dropout=0), {}


def note_compilation(event, seconds, fun_name="", **_):
    if event.endswith("backend_compile_duration") and fun_name in ("jit(train_step)", "jit(_fun)"):  # The last is pmap.
        compilations.append(seconds)


def report(seconds, first_loss=None):
    if not answer(
        seconds=seconds, first_loss=first_loss, compilations=len(compilations), compile_seconds=sum(compilations)
    ):
        raise SystemExit


def score(model):
    with tempfile.TemporaryDirectory() as folder:
        fnets.save(model, Path(folder, "model.fnets"))
        loaded = fnets.load(Path(folder, "model.fnets"))
    size = job.batch_size if job.options.get("in_requests") else len(job.sequences)
    requests = [fnets.Ragged.from_sequences(job.sequences[at : at + size]) for at in range(0, len(job.sequences), size)]
    while True:
        start = time.perf_counter()
        for ids in requests:
            loaded.probabilities(ids)
        report(time.perf_counter() - start)


jax.monitoring.register_event_duration_secs_listener(note_compilation)
data = fnets.read((job.sequences, job.labels))
module, options = net_and_options()
options |= {"batch_size": job.batch_size, "valid_fraction": 0, "progress": False}

if job.scoring:
    score(fnets.fit(module, data[:16], epochs=1, **options | {"batch_size": 16}))
options |= {"epochs": job.options.get("epochs", len(job.orders)), "devices": job.options.get("devices")}
if job.options.get("in_one_go"):  # To measure memory, since on_epoch gets a copy of the parameters.
    for record in fnets.fit(module, data, **options).history:
        report(record["seconds"])
fnets.fit(
    module, data, on_epoch=lambda model: report(model.history[-1]["seconds"], model.history[0]["loss"]), **options
)
