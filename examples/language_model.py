"""A language model of characters, trained with `Trainer`, whose artifact continues a prompt by sampling.

python examples/language_model.py FOLDER [TRAIN.txt VALID.txt]

Without the two files, which may be gzipped, a small net learns a synthetic text.
"""

import gzip
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnets
from fnets import Ragged, layers, ops

PIECE, BATCH_SIZE, SAMPLED = 128, 24, 300


class LanguageModel(nn.Module):
    characters: int
    width: int

    def setup(self):
        self.embedding = layers.Embedding(self.characters, 64, w_init=nn.initializers.normal(1))
        self.lstm, self.drop, self.output = layers.LSTM(self.width), layers.Dropout(0.15), layers.Dense(self.characters)

    def __call__(self, previous, train=False):
        return self.output(self.drop(self.lstm(self.embedding(previous)), train=train))

    def step(self, state, tokens):
        state, x = self.lstm.step(state, self.embedding(tokens))
        return state, self.output(x)


def in_pieces(ids, length):
    """Each character with the one before it. The text starts after a line break."""
    values, offsets = np.array(ids, np.int32), [*range(0, len(ids) - 1, length), len(ids) - 1]
    return {"previous": Ragged.from_offsets(values[:-1], offsets), "next": Ragged.from_offsets(values[1:], offsets)}


def read(path):
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8") as file:
        return file.read()


def synthetic(lines, seed):
    rng = np.random.default_rng(seed)
    return "".join(f"the {rng.choice(['cat', 'dog'])} {rng.choice(['sleeps', 'eats'])}\n" for _ in range(lines))


def main(folder, *files):
    texts = list(map(read, files)) or [synthetic(4000, 0), synthetic(200, 1)]
    width, epochs = (384, 8) if files else (32, 5)
    alphabet = fnets.inputs.Characters.learn(["\n" + texts[0]])
    train, valid = (alphabet.encode(["\n" + text])[0] for text in texts)
    data, net = in_pieces(train, PIECE), LanguageModel(alphabet.size, width)

    def loss(params, batch, key=None):
        rngs = {} if key is None else {"dropout": key}  # Validation passes no key.
        logits = net.apply({"params": params}, batch["previous"], train=bool(rngs), rngs=rngs)
        return ops.cross_entropy(logits, batch["next"])

    rate = optax.cosine_decay_schedule(8e-3, epochs * len(data["next"]) // BATCH_SIZE)
    trainer = fnets.Trainer(loss, optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, weight_decay=0.1)))
    state = trainer.init(jax.jit(net.init)(jax.random.key(0), data["previous"][:1])["params"])
    state = trainer.train(state, data, epochs=epochs, batch_size=BATCH_SIZE, valid=in_pieces(valid, 16 * PIECE))

    def sample(params, prompt, key, temperature):
        def step(state, tokens):
            return net.apply({"params": params}, state, tokens, method="step")

        zeros = jnp.zeros((prompt.lengths.shape[0], width))
        options = {"start": int(train[0]), "end": None, "max_length": SAMPLED, "prompt": prompt}
        return ops.sampling_search(step, (zeros, zeros), key, temperature=temperature, top_p=0.95, **options).tokens

    path, start = Path(folder, "sampler.fnets"), texts[1][:4]
    inputs = {"prompt": alphabet.encode([start]), "key": np.array([0, 7], np.uint32), "temperature": np.float32(0.8)}
    fnets.export.save_function(sample, state.params, path, inputs=inputs, axes={"key": ()})
    (ids,) = fnets.export.load_function(path)(**inputs).to_list()
    print(start + "".join((alphabet.alphabet + "?")[id] for id in ids))
    print(f"nats a character: {min(epoch['valid_loss'] for epoch in state.history):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:] or ["."])
