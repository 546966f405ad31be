"""A classifier in the style of Mamba (Gu and Dao, 2023): a state-space layer whose decay depends on each word.

    python examples/mamba.py FOLDER [--train FILE --test FILE]

The files hold texts and their labels. Without them, the reviews are synthetic.
"""

import argparse
import functools
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnets
from fnets import layers, ops

WIDTH = 32
INNER = 64
STATE = 8
TAPS = 4


class Mamba(nn.Module):
    """From a Ragged of vectors `[WIDTH]` to another. Each token has a state `[STATE, INNER]`."""

    @nn.compact
    def __call__(self, x):
        u = layers.Conv(INNER, TAPS, jax.nn.silu, padding_start=1 - TAPS)(layers.Dense(INNER)(x))
        delta = (layers.Dense(INNER)(u) - 4).map(jax.nn.softplus)  # The first steps are small, so memory is long.
        log_rates = self.param("log_rates", lambda _: jnp.log(jnp.arange(1.0, STATE + 1))[:, None] * jnp.ones(INNER))

        decays = delta.map(lambda delta: jnp.exp(-delta[:, None, :] * jnp.exp(log_rates)))
        writes = layers.Dense(STATE)(u).map(functools.partial(jnp.einsum, "ts,ti->tsi"), delta * u)
        states = ops.linear_scan(decays, writes)
        y = states.map(functools.partial(jnp.einsum, "tsi,ts->ti"), layers.Dense(STATE)(u))
        return layers.Dense(WIDTH)((y + u) * layers.Dense(INNER, jax.nn.silu)(x))


class Classifier(nn.Module):
    vocab_size: int
    classes: int

    @nn.compact
    def __call__(self, words):
        x = layers.Embedding(self.vocab_size, WIDTH, w_init=nn.initializers.normal(1.0))(words)
        x = x + Mamba()(layers.LayerNorm()(x))
        return layers.Dense(self.classes)(ops.sequence_pool(layers.LayerNorm()(x), "average"))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=Path)
    parser.add_argument("--test", type=Path)
    options = parser.parse_args()
    devices = fnets.parallel.get_places(2)
    train = fnets.read(options.train) if options.train else fnets.data.sample("train")
    test = fnets.read(options.test) if options.test else fnets.data.sample("test")

    tokenizer = fnets.data.Tokenizer.learn(train.texts, min_texts=2)
    labels = sorted(set(train.labels))
    data = {"words": tokenizer.encode(train.texts), "label": np.array([labels.index(label) for label in train.labels])}
    net = Classifier(tokenizer.vocab_size, len(labels))

    def loss(params, batch):
        return ops.cross_entropy(net.apply(params, batch["words"]), batch["label"])

    trainer = fnets.Trainer(loss, optax.adam(1e-2), devices=devices)
    state = trainer.init(jax.jit(net.init)(jax.random.key(0), data["words"][:1]))
    state = trainer.train(state, data, epochs=3, batch_size=32)

    model = fnets.Model.from_module(net, state.params, inputs=tokenizer, task="classify", labels=labels)
    fnets.save(model, options.folder / "mamba.fnets")
    report = fnets.evaluate(fnets.load(options.folder / "mamba.fnets"), test)
    print(f"accuracy: {report.accuracy:.3f}")


if __name__ == "__main__":
    main()
