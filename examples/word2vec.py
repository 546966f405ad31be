"""Word vectors from a skip-gram with sampled negatives, saved as a model that embeds raw text.

python examples/word2vec.py FOLDER

The sentences are synthetic. A step updates only the rows that it touches, so a large vocabulary costs no more.
"""

import sys
from pathlib import Path

import jax
import numpy as np
import optax

import fnets
from fnets import ops

TOPICS = [["cat", "dog", "fox", "hen"], ["red", "blue", "pink", "grey"], ["oak", "elm", "ash", "yew"]]
WIDTH, WINDOW, NEGATIVES = 16, 2, 5


def main(folder):
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(TOPICS[n % 3], 6)) for n in range(300)]
    tokenizer = fnets.data.Tokenizer.learn(texts)
    sentences = tokenizer.encode(texts).to_list()
    pairs = np.int32(
        [(a, b) for ids in sentences for d in range(1, WINDOW + 1) for a, b in zip(ids, ids[d:], strict=False)]
    )
    pairs = np.concatenate([pairs, pairs[:, ::-1]])
    noise = np.bincount(pairs[:, 0], minlength=tokenizer.vocab_size) ** 0.75

    def loss(params, batch, key):
        word, context = batch[:, 0], batch[:, 1]
        negatives = jax.random.choice(key, len(noise), (len(word), NEGATIVES), p=noise / noise.sum())
        vectors = ops.embedding(word, params["words"])
        true = (vectors * ops.embedding(context, params["contexts"])).sum(1)
        false = (vectors[:, None] * ops.embedding(negatives, params["contexts"])).sum(2)
        return jax.nn.softplus(-true) + jax.nn.softplus(false).sum(1)

    shape = (tokenizer.vocab_size, WIDTH)
    trainer = fnets.Trainer(loss, optax.adagrad(0.3), sparse=True)
    state = trainer.init(
        {"words": rng.normal(0, 0.1, shape).astype(np.float32), "contexts": np.zeros(shape, np.float32)}
    )
    state = trainer.train(state, pairs, epochs=2, batch_size=64)

    def mean_vector(table, words):
        return ops.sequence_pool(ops.embedding(words, table), "average")

    task = fnets.tasks.Embed(WIDTH)
    fnets.save(
        fnets.Model.from_module(mean_vector, state.params["words"], inputs=tokenizer, task=task),
        Path(folder, "words.fnets"),
    )
    words = [word for topic in TOPICS for word in topic]
    vectors = fnets.load(Path(folder, "words.fnets")).embed(words)
    cosines = vectors @ vectors[0] / np.linalg.norm(vectors, axis=1)
    print(f"nearest to {words[0]}:", *sorted(words[n] for n in np.argsort(-cosines)[1:4]))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else ".")
