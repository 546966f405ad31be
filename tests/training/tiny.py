"""A net and a synthetic data set that are small enough to train many times. Other processes import them too."""

import flax.linen as nn
import jax
import numpy as np

import fnets
from fnets import layers, ops

GOOD, BAD, PLAIN = ["fine", "superb", "warm"], ["dull", "flat", "poor"], ["the", "film", "was", "a", "plot", "and"]


def examples(count=48, seed=0):
    """Sorted by label, as IMDB is, and of uneven lengths."""
    rng = np.random.default_rng(seed)

    def text(number, cues):
        return " ".join([*rng.choice(PLAIN, rng.integers(0, 12)), rng.choice(cues), f"n{seed}x{number}"])

    return [(text(n, BAD), "neg") if n < count // 2 else (text(n, GOOD), "pos") for n in range(count)]


class Net(nn.Module):
    vocab_size: int | None = None
    classes: int | None = None
    embedding: int = 4
    dropout: float = 0.0

    @nn.compact
    def __call__(self, words, train=False):
        x = layers.Embedding(self.vocab_size, self.embedding, name="embed")(words)
        x = layers.Dropout(self.dropout)(ops.sequence_pool(x, "sum"), train=train)
        return layers.Dense(self.classes, name="fc1")(x)


def fit(module=None, data=None, **options):
    settings = {"epochs": 2, "valid_fraction": 0, "devices": 1, "progress": False}
    settings |= {} if "batch_tokens" in options else {"batch_size": 8}
    settings |= {} if "optimizer" in options else {"learning_rate": 0.05}
    return fnets.fit(module or Net(), examples() if data is None else data, **settings | options)


def assert_same_weights(found, expected, tolerance=0.0):
    def compare(a, b):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)

    jax.tree.map(compare, found.params, expected.params)
