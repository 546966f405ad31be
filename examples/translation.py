"""Fluid's machine translation: a bidirectional encoder, a decoder that attends to it at each step, and beam search.

python examples/translation.py FOLDER

One function is the cell in training and the step of the search. The sentences are synthetic: adjectives follow their
nouns in the source, and come before them in the target.
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import fnets
from fnets import layers, ops

NOUNS = {"gato": "cat", "perro": "dog", "zorro": "fox"}
ADJECTIVES = {"rojo": "red", "viejo": "old"}
VERBS = {"ve": "sees", "sigue": "follows"}
WIDTH = 32


class Translator(nn.Module):
    vocab_size: int | None = None
    classes: int | None = None

    def setup(self):
        start = nn.initializers.normal(0.5)
        self.source, self.target = (layers.Embedding(n, WIDTH, w_init=start) for n in (self.vocab_size, self.classes))
        self.encoder, self.decoder = layers.GRU(WIDTH // 2, bidirectional=True), layers.GRU(WIDTH)
        self.keys, self.query, self.output = layers.Dense(WIDTH), layers.Dense(WIDTH), layers.Dense(self.classes)
        self.score = self.param("score", nn.initializers.normal(0.3), (1, WIDTH))

    def step(self, state, token, encoded):
        keys, values = encoded
        context = keys.attend(self.query(state), values, w=self.score)
        state, out = self.decoder.step(state, jnp.concatenate([self.target(token), context], -1))
        return state, self.output([out, context])

    def __call__(self, words, previous=None):
        states, final = self.encoder(self.source(words), return_state=True)
        encoded = self.keys(states), states
        if self.is_initializing():  # Parameters cannot be created inside a loop.
            self.step(final, jnp.zeros(len(final), jnp.int32), [ops.StaticSequence.from_ragged(x) for x in encoded])
        if previous is None:
            return ops.beam_search(self.step, final, start=0, end=0, max_length=12, beam=3, n_best=3, static=encoded)
        return ops.sequence_scan(self.step, final, previous, static=encoded)[0]


def pair(rng):
    def phrase():
        noun, adjectives = rng.choice(list(NOUNS)), rng.choice(list(ADJECTIVES), rng.integers(2))
        return ["el", noun, *adjectives], ["the", *map(ADJECTIVES.get, adjectives), NOUNS[noun]]

    verb = rng.choice(list(VERBS))
    return [" ".join([*a, *b, *c]) for a, b, c in zip(phrase(), ([verb], [VERBS[verb]]), phrase(), strict=True)]


def main(folder):
    rng = np.random.default_rng(0)
    data = fnets.read([pair(rng) for _ in range(1600)], task="generate")
    model = fnets.fit(Translator(), data, epochs=5, learning_rate=0.02, valid_fraction=0)
    fnets.save(model, Path(folder, "translator.fnets"), platforms=["cpu"])
    (found,) = fnets.load(Path(folder, "translator.fnets")).n_best(["el gato rojo ve el perro"])
    print(*(f"{score:7.3f}  {text}" for text, score in found), found[0][0], sep="\n")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else ".")
