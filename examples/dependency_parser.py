"""A biaffine dependency parser (Dozat and Manning, 2017): each word chooses its head among the words of its sentence.

A sentence starts with a root, which is its own head. The sentences are synthetic.

    python examples/dependency_parser.py FOLDER
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax

import fnets
from fnets import Ragged, layers, ops

ADJECTIVES = ["old", "small", "red"]
NOUNS = ["cat", "dog", "hen", "roof"]
VERBS = ["sees", "follows"]
WORDS = ["<root>", "the", "near", *ADJECTIVES, *NOUNS, *VERBS]


class Parser(nn.Module):
    """Two vectors for each word: one as a dependent, and one as a head."""

    @nn.compact
    def __call__(self, words):
        x = layers.LSTM(32, bidirectional=True)(layers.Embedding(len(WORDS), 16)(words))
        dependents = layers.Dense(32, jax.nn.relu)(x)
        heads = layers.Dense(32, jax.nn.relu)(x)
        # With this layer's weights and bias, a dot product with a head is the biaffine score.
        return layers.Dense(32)(dependents), heads


def arc_score(dependents, heads):
    return (dependents * heads).sum(-1)


def loss(params, batch):
    """For each word, the cross-entropy of its head among all words of the sentence."""
    dependents, heads = Parser().apply(params, batch["words"])
    right_scores = dependents.map(arc_score, ops.sequence_take(heads, batch["heads"]))
    return ops.pair_reduce(arc_score, dependents, heads, "logsumexp") - right_scores


def parse(params, words):
    dependents, heads = Parser().apply(params, words)
    _, positions = ops.pair_reduce(arc_score, dependents, heads, "max", return_positions=True)
    return positions


def add_noun_phrase(generator, words, heads, head):
    """Such as "the old cat near the roof"."""
    modifiers = ["the", *generator.choice(ADJECTIVES, generator.integers(3))]
    noun = len(words) + len(modifiers)
    words += [*modifiers, generator.choice(NOUNS)]
    heads += [noun] * len(modifiers) + [head]
    if generator.random() < 0.3:
        words.append("near")
        heads.append(noun)
        add_noun_phrase(generator, words, heads, noun + 1)


def sentences(count, seed):
    generator = np.random.default_rng(seed)
    all_ids = []
    all_heads = []
    for _ in range(count):
        words = ["<root>"]
        heads = [0]
        add_noun_phrase(generator, words, heads, None)
        verb = len(words)
        heads[heads.index(None)] = verb
        words.append(generator.choice(VERBS))
        heads.append(0)
        add_noun_phrase(generator, words, heads, verb)
        all_ids.append([WORDS.index(word) for word in words])
        all_heads.append(heads)
    return {"words": Ragged.from_sequences(all_ids), "heads": Ragged.from_sequences(all_heads)}


def main(folder):
    trainer = fnets.Trainer(loss, optax.adam(1e-2), devices=fnets.parallel.get_places(2))
    train = sentences(2048, seed=0)
    state = trainer.init(jax.jit(Parser().init)(jax.random.key(0), train["words"][:1]))
    state = trainer.train(state, train, epochs=4, batch_size=32)

    path = Path(folder, "parser.fnets")
    fnets.export.save_function(parse, state.params, path, inputs={"words": train["words"][:2]})
    test = sentences(200, seed=1)
    found = fnets.export.load_function(path)(words=test["words"])
    is_right = np.concatenate(found.to_list()) == np.concatenate(test["heads"].to_list())
    print(f"words with the right head: {is_right.mean():.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
