"""Fluid's recommender: a user and a film, each a vector made of several inputs, whose cosine is the rating.

python examples/recommender.py FOLDER [--movielens DATA]

DATA holds MovieLens as train.csv.gz, test.csv.gz and movies.csv.gz. Without it, the ratings are synthetic.
"""

import argparse
import csv
import gzip
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import fnets
from fnets import layers, ops

INPUTS = {"user": "category", "movie": "category", "genres": "text", "title": "text"}


class Recommender(nn.Module):
    vocab_size: dict | None = None

    @nn.compact
    def __call__(self, inputs, train=False):
        def embed(name):
            table = layers.Embedding(self.vocab_size[name], 32, w_init=nn.initializers.normal(0.05), name=name)
            return table(inputs[name])

        title = ops.sequence_pool(layers.Conv(32, 3, jnp.tanh)(embed("title")), "average")
        parts = [embed("user")], [embed("movie"), ops.sequence_pool(embed("genres"), "sum"), title]
        user, film = (layers.Dense(64, jnp.tanh)([layers.Dropout(0.3)(x, train=train) for x in own]) for own in parts)
        lengths = jnp.sqrt(((user**2).sum(1) + 0.1) * ((film**2).sum(1) + 0.1))
        return 3 * (user * film).sum(1) / lengths  # In standard deviations of the ratings.


def synthetic():
    """Each user likes one genre."""
    rng, genres = np.random.default_rng(0), ["comedy", "drama", "horror"]
    rows = [
        {
            "user": user,
            "movie": movie,
            "genres": [genres[movie % 3], *["classic"] * (movie < 9)],
            "title": f"The film number {movie}",
            "rating": 2 + 2 * (user % 3 == movie % 3) + rng.normal(0, 0.2),
        }
        for user, movie in rng.permutation(list(np.ndindex(60, 40))).tolist()
    ]
    return rows[200:], rows[:200]


def movielens(folder):
    def rows(name):
        with gzip.open(folder / f"{name}.csv.gz", "rt", encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    movies = {row["movie"]: row | {"genres": row["genres"].split("|")} for row in rows("movies")}
    return ([row | movies[row["movie"]] for row in rows(name)] for name in ("train", "test"))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--movielens", type=Path)
    options = parser.parse_args()
    train, test = movielens(options.movielens) if options.movielens else synthetic()
    data = fnets.read(train, inputs=INPUTS, label="rating", task="regress")
    model = fnets.fit(Recommender(), data, epochs=6, batch_size=128, learning_rate=5e-3, schedule="linear")
    fnets.save(model, options.folder / "recommender.fnets")
    print(fnets.evaluate(fnets.load(options.folder / "recommender.fnets"), test))


if __name__ == "__main__":
    main()
