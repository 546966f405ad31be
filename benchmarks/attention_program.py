"""Attention over long texts, on the low-level interface: python benchmarks/attention_program.py TRAIN TEST

Before it trains, it takes one step on a batch of 256 that holds eight texts of 4,096 tokens, and prints the process's
peak memory. With --passes 0 it stops there.
"""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnets
from fnets import Ragged, layers, ops
from fnets.data import Dataset, Tokenizer

LONGEST = 4096
Batch = dict[str, Any]


class Net(nn.Module):
    vocab_size: int
    classes: int

    @nn.compact
    def __call__(self, words: Ragged) -> jax.Array:
        x = layers.Embedding(self.vocab_size, 128, padding_idx=self.vocab_size, name="emb")(words)
        queries, keys = layers.Dense(128, name="queries")(x), layers.Dense(128, name="keys")(x)
        x = layers.MultiHeadAttention(heads=8, head_size=64, name="attention")(queries, keys, x)
        x = layers.Dense(96, jnp.tanh, name="fc1")(ops.sequence_pool(x, "average"))
        return layers.Dense(self.classes, name="fc2")(x)


class Trainer:
    def __init__(self, vocabulary: Path, labels: list[Any], learning_rate: float) -> None:
        self.tokenizer, self.labels = Tokenizer.from_file(vocabulary), labels
        net = Net(self.tokenizer.vocab_size, len(labels))
        self.params = jax.jit(net.init)(jax.random.key(0), Ragged.from_sequences([[0]]))
        self.optimizer = optax.sgd(learning_rate)
        self.state = self.optimizer.init(self.params)
        self.gradients = fnets.backward(
            lambda p, batch: ops.cross_entropy(net.apply(p, batch["words"]), batch["label"])
        )
        self.logits = fnets.parallel.parallel_apply(net.apply, jax.local_devices()[:1])

    def encode(self, data: Dataset) -> Batch:
        words = Ragged.from_sequences([ids[:LONGEST] for ids in self.tokenizer.encode(data.texts)])
        return {"words": words, "label": np.array([self.labels.index(label) for label in data.labels])}

    def step(self, batch: Batch) -> float:
        result = self.gradients(self.params, batch)
        self.params, self.state = result.apply(self.optimizer, self.params, self.state, sparse=True)
        return float(result.loss)


def batches(data: Batch, order: np.ndarray, size: int) -> Iterator[Batch]:
    for start in range(0, len(order), size):
        yield {name: member[order[start : start + size]] for name, member in data.items()}


def train(trainer: Trainer, data: Batch, test: Batch, passes: int, batch_size: int = 256) -> Iterator[float]:
    """The accuracy on the test set after each pass."""
    generator, accuracy = np.random.default_rng(0), fnets.metrics.Accuracy()
    for _ in range(passes):
        for batch in batches(data, generator.permutation(len(data["label"])), batch_size):
            trainer.step(batch)
        accuracy.reset()
        for batch in batches(test, np.arange(len(test["label"])), batch_size):
            accuracy.update(trainer.logits(trainer.params, batch["words"]), batch["label"])
        yield accuracy.read()


def heavy_batch(data: Batch) -> Batch:
    """256 examples at random, of which eight are made of other texts end to end, up to the longest length."""
    batch = next(batches(data, np.random.default_rng(0).permutation(len(data["label"])), 256))
    long = np.resize(data["words"].values[: 8 * LONGEST], (8, LONGEST))
    return batch | {"words": Ragged.from_sequences([*long, *batch["words"][8:]])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path)
    parser.add_argument("--vocabulary", type=Path, help="a word a line; by default the 30,000 most frequent in TRAIN")
    parser.add_argument("--passes", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=0.5)
    options = parser.parse_args()

    examples = fnets.read(options.train)
    with tempfile.TemporaryDirectory() as folder:
        if options.vocabulary is None:
            options.vocabulary = Path(folder, "vocabulary.txt")
            words = Tokenizer.learn(examples.texts, vocab_size=30_001).vocabulary[:-1]
            options.vocabulary.write_text("\n".join(words) + "\n", encoding="utf-8")
        trainer = Trainer(options.vocabulary, sorted(set(examples.labels)), options.learning_rate)
    data = trainer.encode(examples)

    batch, start = heavy_batch(data), time.perf_counter()
    loss = trainer.step(batch)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"one step on {len(batch['words'])} texts of {batch['words'].lengths.sum():,} tokens: loss {loss:.3f}, "
        f"{time.perf_counter() - start:.0f} s with compilation, peak memory of the process {peak / 1e9:.2f} GB"
    )
    if options.passes:
        test = trainer.encode(fnets.read(options.test))
        for number, accuracy in enumerate(train(trainer, data, test, options.passes), 1):
            print(f"pass {number}: test accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main()
