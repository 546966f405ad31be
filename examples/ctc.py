"""Fluid's text recognition with CTC: convolutions and a GRU over the columns of an image, with no alignment given.

python examples/ctc.py FOLDER

The images are synthetic: noisy rows of glyphs, each stretched to a random width.
"""

import sys
from pathlib import Path

import flax.linen as nn
import numpy as np

import fnets
from fnets import layers

HEIGHT = 8
GLYPHS = np.random.default_rng(0).random((5, 3, HEIGHT)) < 0.5


class Recogniser(nn.Module):
    classes: int | None = None

    @nn.compact
    def __call__(self, columns):
        x = layers.Conv(32, 5, nn.relu)(columns)
        return layers.Dense(self.classes)([x, layers.GRU(16, candidate_activation=nn.relu)(x)])


def image(digits, rng):
    """`[columns, HEIGHT]`."""
    parts = [np.zeros((1, HEIGHT))]
    for digit in digits:
        parts += [np.repeat(GLYPHS[digit], rng.integers(1, 3, 3), 0), np.zeros((rng.integers(1, 3), HEIGHT))]
    columns = np.concatenate(parts)
    return columns + rng.normal(0, 0.1, columns.shape)


def main(folder):
    rng = np.random.default_rng(1)
    numbers = [rng.integers(5, size=rng.integers(1, 7)) for _ in range(900)]
    data = fnets.read([(image(digits, rng), " ".join(map(str, digits))) for digits in numbers], task="transcribe")
    model = fnets.fit(Recogniser(), data[100:], epochs=6, batch_size=16, learning_rate=0.01, valid_fraction=0)
    fnets.save(model, Path(folder, "recogniser.fnets"), platforms=["cpu"])
    loaded = fnets.load(Path(folder, "recogniser.fnets"))
    print("read:", *loaded.predict([image([4, 4, 1], rng)]))
    print(f"errors for each digit: {fnets.evaluate(loaded, data[:100]).error_rate:.3f}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else ".")
