"""SASRec (Kang and McAuley, 2018): causal self-attention over the films that a user has rated predicts the next one.

    python examples/sasrec.py FOLDER [--movielens DATA]

DATA holds MovieLens' ratings as train.csv.gz, valid.csv.gz and test.csv.gz, which are joined and put in the order of
their timestamps. Without it, the histories are synthetic. Each user's last film is held out, and is ranked among all
films that the user has not rated before.
"""

import argparse
import collections
import csv
import gzip
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax

import fnets
from fnets import Ragged, layers, ops

WIDTH = 64
LONGEST = 50
DROPOUT = 0.3


class SASRec(nn.Module):
    films: int

    def setup(self):
        self.table = self.param("table", nn.initializers.normal(0.05), (self.films, WIDTH))
        self.bias = self.param("bias", nn.initializers.zeros, (self.films,))
        self.dropout = layers.Dropout(DROPOUT)
        self.positions = layers.Positions()
        self.block = layers.TransformerBlock(2, WIDTH // 2, hidden=WIDTH, causal=True, dropout=DROPOUT)
        self.norm = layers.LayerNorm()

    def states(self, history, train):
        x = self.positions(ops.embedding(history, self.table) * WIDTH**0.5)
        return self.norm(self.block(self.dropout(x, train=train), train=train))

    def __call__(self, history, train=False):
        """After each film of the history, a score for every film."""
        return ops.fc(self.states(history, train), self.table.T, self.bias)

    def next_film(self, history):
        return ops.fc(ops.sequence_pool(self.states(history, False), "last"), self.table.T, self.bias)


def synthetic():
    """Each user watches a part of one long series, and skips some episodes."""
    generator = np.random.default_rng(0)
    steps = [generator.integers(1, 3, generator.integers(3, 30)) for _ in range(300)]
    return [(generator.integers(100) + np.cumsum(own)) % 100 for own in steps]


def movielens(folder):
    rows = []
    for part in ("train", "valid", "test"):
        with gzip.open(folder / f"{part}.csv.gz", "rt", encoding="utf-8", newline="") as file:
            rows += csv.DictReader(file)
    # Many ratings share a second. The order of the file would then give away the next film.
    np.random.default_rng(0).shuffle(rows)
    numbers = {}
    histories = collections.defaultdict(list)
    for row in sorted(rows, key=lambda row: int(row["timestamp"])):
        histories[row["user"]].append(numbers.setdefault(row["movie"], len(numbers)))
    return [np.array(history) for history in histories.values()]


def training_windows(histories):
    windows = [own[max(end - LONGEST - 1, 0) : end] for own in histories for end in range(len(own), 1, -LONGEST)]
    return {
        "history": Ragged.from_sequences([window[:-1] for window in windows]),
        "next": Ragged.from_sequences([window[1:] for window in windows]),
    }


def ndcg_at_10(scores, histories, last_films):
    gains = []
    for own, history, film in zip(scores, histories, last_films, strict=True):
        rank = (np.delete(own, history) >= own[film]).sum()
        gains.append(1 / np.log2(rank + 1) if rank <= 10 else 0)
    return np.mean(gains)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--movielens", type=Path)
    options = parser.parse_args()
    devices = fnets.parallel.get_places(2)
    whole = movielens(options.movielens) if options.movielens else synthetic()
    histories = [own[:-1] for own in whole]
    last_films = [own[-1] for own in whole]
    net = SASRec(int(np.concatenate(whole).max()) + 1)

    def loss(params, batch, key):
        return ops.cross_entropy(net.apply(params, batch["history"], train=True, rngs={"dropout": key}), batch["next"])

    def recommend(params, history):
        return net.apply(params, history, method=SASRec.next_film)

    data = training_windows(histories)
    trainer = fnets.Trainer(loss, optax.adam(5e-3), devices=devices)
    state = trainer.init(jax.jit(net.init)(jax.random.key(0), data["history"][:1]))
    state = trainer.train(state, data, epochs=12, batch_size=16)

    path = options.folder / "sasrec.fnets"
    fnets.export.save_function(recommend, state.params, path, inputs={"history": data["history"][:2]})
    scores = fnets.export.load_function(path)(history=[own[-LONGEST:] for own in histories])
    popularity = np.bincount(np.concatenate(histories), minlength=net.films)
    print(f"NDCG@10 of the most popular films: {ndcg_at_10([popularity] * len(whole), histories, last_films):.4f}")
    print(f"NDCG@10 of SASRec: {ndcg_at_10(np.asarray(scores), histories, last_films):.4f}")


if __name__ == "__main__":
    main()
