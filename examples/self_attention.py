"""A self-attention classifier whose unknown words have a vector of zeros, with metrics that stream over each pass."""

import flax.linen as nn
import jax
import numpy as np
import optax

import fnets
from fnets import layers, metrics, ops


class Classifier(nn.Module):
    vocab_size: int
    padding_idx: int

    @nn.compact
    def __call__(self, words):
        x = layers.Embedding(self.vocab_size, 32, padding_idx=self.padding_idx, name="emb")(words)
        x = x + layers.SelfAttention(heads=4, head_size=8)(x)
        return layers.Dense(2)(layers.Dense(32, nn.tanh)(ops.sequence_pool(x, "average")))


def main():
    train, test = fnets.data.sample("train"), fnets.data.sample("test")
    tokenizer = fnets.data.Tokenizer.learn(train.texts, vocab_size=160)
    net = Classifier(tokenizer.vocab_size, padding_idx=tokenizer.unknown_id)

    def encode(reviews):
        return {"words": tokenizer.encode(reviews.texts), "label": np.int32([x == "pos" for x in reviews.labels])}

    def loss(params, batch):
        return ops.cross_entropy(net.apply(params, batch["words"]), batch["label"])

    train, test = encode(train), encode(test)
    predict = fnets.parallel.parallel_apply(net.apply, fnets.parallel.get_places(1))
    accuracy, auc = metrics.Accuracy(), metrics.AUC()

    def report(state):
        accuracy.reset()
        auc.reset()
        for which in fnets.training.Batches(test, batch_size=100, shuffle=False).plan(0):
            probabilities = nn.softmax(predict(state.params, test["words"][which]))
            accuracy.update(probabilities, test["label"][which])
            auc.update(probabilities, test["label"][which])
        print(f"pass {len(state.history)}: test accuracy {accuracy.read():.1%}, AUC {auc.read():.3f}")

    trainer = fnets.Trainer(loss, optax.adam(2e-3))
    state = trainer.init(jax.jit(net.init)(jax.random.key(0), train["words"][:1]))
    state = trainer.train(state, train, epochs=3, batch_size=32, hooks=[report], progress=False)
    print("length of the padding vector:", np.linalg.norm(state.params["params"]["emb"]["w"][net.padding_idx]))


if __name__ == "__main__":
    main()
