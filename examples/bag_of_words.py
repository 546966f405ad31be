"""A bag-of-words net, trained under parallel_do on two places and saved after each pass as a model of raw text.

python examples/bag_of_words.py FOLDER
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np

import fnets
from fnets import layers, metrics, ops, optimizers

LABELS = ["neg", "pos"]
PASSES = 3


class BagOfWords(nn.Module):
    vocab_size: int

    @nn.compact
    def __call__(self, words):
        bag = nn.tanh(ops.sequence_pool(layers.Embedding(self.vocab_size, 32)(words), "sum"))
        return layers.Dense(len(LABELS))(layers.Dense(32, nn.tanh)(bag))


def main(folder):
    places = fnets.parallel.get_places(2, platform="cpu")
    reviews = fnets.data.sample("train")
    tokenizer = fnets.data.Tokenizer.learn(reviews.texts, min_texts=2)
    words, labels = tokenizer.encode(reviews.texts), np.array([LABELS.index(label) for label in reviews.labels])
    net, accuracy = BagOfWords(tokenizer.vocab_size), metrics.Accuracy()

    def bow_net(params, batch):
        logits = net.apply(params, batch["words"])
        cost, prediction = ops.cross_entropy(logits, batch["label"]), nn.softmax(logits)
        return cost, (accuracy.count(logits, batch["label"]), prediction)

    gradients = fnets.parallel_do(bow_net, places, has_aux=True)
    params, optimizer = net.init(jax.random.key(0), words[:1]), optimizers.adagrad(0.02)
    state, batches = optimizer.init(params), fnets.training.Batches(words, batch_size=32)
    for number in range(PASSES):
        accuracy.reset()
        for which in batches.plan(number):
            result = gradients(params, {"words": words[which], "label": labels[which]})
            params, state = result.apply(optimizer, params, state, donate=True)
            hits, _prediction = result.aux
            accuracy.add(hits)
        print(f"pass {number}: last cost {result.loss:.3f}, accuracy {accuracy.read():.1%}")
        model = fnets.Model.from_module(net, params, inputs=tokenizer, task="classify", labels=LABELS)
        fnets.save(model, Path(folder, f"pass-{number}.fnets"))

    loaded = fnets.load(Path(folder, f"pass-{PASSES - 1}.fnets"))
    print(loaded.predict(["The acting was wonderful.", "The plot was dull."]))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else ".")
