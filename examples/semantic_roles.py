"""Fluid's semantic role labeller: eight features of each word, stacked LSTMs in turning directions, and a CRF.

python examples/semantic_roles.py FOLDER

The sentences are synthetic. Each has two clauses, and only the roles of the given predicate are wanted.
"""

import sys
from pathlib import Path

import flax.linen as nn
import numpy as np

import fnets
from fnets import layers

WORDS = ["<edge>", "and", "the", "old", "cat", "dog", "fox", "saw", "fed", "chased"]
CONTEXT = {"ctx_n2": -2, "ctx_n1": -1, "ctx_0": 0, "ctx_p1": 1, "ctx_p2": 2}
FEATURES = ["word", "predicate", *CONTEXT, "mark"]


class RoleLabeller(nn.Module):
    vocab_size: dict | None = None
    classes: int | None = None

    @nn.compact
    def __call__(self, features):
        words = layers.Embedding(len(WORDS), 16, name="words")  # One table for the word and its predicate's context.
        own = {name: layers.Embedding(self.vocab_size[name], 8, name=name) for name in ("predicate", "mark")}
        inputs = [own.get(name, words)(features[name]) for name in FEATURES]
        for depth in range(2):
            mixed = layers.Dense(64, nn.tanh)(inputs)
            inputs = [mixed, layers.LSTM(16, project=False, reverse=depth % 2 == 1)(mixed)]
        return layers.CRF()(layers.Dense(self.classes)(inputs))


def example(rng):
    words, tags, wanted = [], [], rng.integers(2)
    for clause in range(2):
        for role in ("A0", "V", "A1"):
            noun = ["the", *["old"] * rng.integers(2), rng.choice(WORDS[4:7])]
            phrase = [rng.choice(WORDS[7:])] if role == "V" else noun
            tags += [f"{'I' if n else 'B'}-{role}" if clause == wanted else "O" for n in range(len(phrase))]
            words += phrase
        words, tags = ([*words, "and"], [*tags, "O"]) if clause == 0 else (words, tags)
    ids, verb = [WORDS.index(word) for word in words], tags.index("B-V")
    around = {name: [[0, 0, *ids, 0, 0][verb + 2 + shift]] * len(ids) for name, shift in CONTEXT.items()}
    mark = [int(abs(n - verb) <= 2) for n in range(len(ids))]
    return {"word": ids, "predicate": [ids[verb]] * len(ids), **around, "mark": mark, "roles": tags}


def main(folder):
    rng = np.random.default_rng(0)
    rows = [example(rng) for _ in range(700)]
    data = fnets.read(rows[100:], inputs=dict.fromkeys(FEATURES, "ids"), label="roles", task="tag")
    model = fnets.fit(RoleLabeller(), data, epochs=4, batch_size=16, learning_rate=0.01, valid_fraction=0)
    fnets.save(model, Path(folder, "roles.fnets"), platforms=["cpu"])
    (tags,) = fnets.load(Path(folder, "roles.fnets")).predict(rows[:1])
    print(*(f"{WORDS[id]}/{tag}" for id, tag in zip(rows[0]["word"], tags, strict=True)))
    print("right:", tags == rows[0]["roles"])


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else ".")
