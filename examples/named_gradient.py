"""One gradient, fetched by name, on one device and on several. The seven examples divide evenly among none of them."""

import flax.linen as nn
import jax
import numpy as np

import fnets
from fnets import Ragged, layers, ops


class Net(nn.Module):
    @nn.compact
    def __call__(self, frames):
        hidden = layers.Dense(16, nn.tanh, name="fc1")(frames)
        return layers.Dense(1, name="fc2")(ops.sequence_pool(hidden, "max"))[:, 0]


def main():
    places, rng = fnets.parallel.get_places(4, platform="cpu"), np.random.default_rng(0)
    frames = Ragged.from_sequences([rng.normal(size=(n, 8)).astype(np.float32) for n in (5, 0, 12, 1, 7, 3, 9)])
    batch = {"frames": frames, "target": rng.normal(size=7).astype(np.float32)}
    params = jax.jit(Net().init)(jax.random.key(0), frames)

    def loss(params, batch):
        return (Net().apply(params, batch["frames"]) - batch["target"]) ** 2

    alone = fnets.backward(loss)(params, batch)["fc1.w@GRAD"]
    print(f"fc1.w@GRAD on one device: norm {np.linalg.norm(alone):.4f}")
    for count in (2, 4):
        together = fnets.parallel_do(loss, places[:count])(params, batch)["fc1.w@GRAD"]
        print(f"on {count} devices: greatest difference {np.abs(together - alone).max():.1e}")


if __name__ == "__main__":
    main()
