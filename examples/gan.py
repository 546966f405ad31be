"""A generative adversarial net that learns a cloud of points, with both players trained in one step.

Each player's loss sees the other's weights through `stop_gradient`, so their sum gives each player its own gradient.
One state then holds the whole game. Stop the program and run it again, and it ends with the same bits. The points are
synthetic.

    python examples/gan.py FOLDER
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import optax

import fnets
from fnets import layers

NOISE_WIDTH = 4


class MLP(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, x):
        hidden = layers.Dense(32, jax.nn.leaky_relu)(x)
        hidden = layers.Dense(32, jax.nn.leaky_relu)(hidden)
        return layers.Dense(self.outputs)(hidden)


GENERATOR = MLP(outputs=2)
CRITIC = MLP(outputs=1)


def generate(params, key, count):
    return GENERATOR.apply(params, jax.random.normal(key, (count, NOISE_WIDTH)))


def loss(params, points, *, key):
    fakes = generate(params["generator"], key, len(points))
    real_scores = CRITIC.apply(params["critic"], points)[:, 0]
    fake_scores = CRITIC.apply(params["critic"], jax.lax.stop_gradient(fakes))[:, 0]
    critic_loss = jax.nn.softplus(-real_scores) + jax.nn.softplus(fake_scores)
    generator_loss = jax.nn.softplus(-CRITIC.apply(jax.lax.stop_gradient(params["critic"]), fakes)[:, 0])
    return critic_loss + generator_loss, {"critic": critic_loss, "generator": generator_loss}


def update_average(average, params, means):
    """The players circle around the answer, so the generator's average is better than its last weights."""
    return optax.incremental_update(params["generator"], average, step_size=0.005)


def train(checkpoints, hooks=()):
    points = np.random.default_rng(0).normal([2, -1], [0.5, 0.25], (4096, 2)).astype(np.float32)
    generator_key, critic_key = jax.random.split(jax.random.key(0))
    params = {
        "generator": jax.jit(GENERATOR.init)(generator_key, np.zeros((1, NOISE_WIDTH), np.float32)),
        "critic": jax.jit(CRITIC.init)(critic_key, points[:1]),
    }
    optimizers = {"generator": optax.adam(5e-4, b1=0.5), "critic": optax.adam(4e-3, b1=0.5)}
    optimizer = optax.partition(optimizers, {"generator": "generator", "critic": "critic"})
    trainer = fnets.Trainer(loss, optimizer, after_step=update_average, has_aux=True)
    state = trainer.init(params, extra=params["generator"])
    return trainer.train(state, points, epochs=40, batch_size=64, hooks=hooks, checkpoints=checkpoints, progress=False)


def main(folder):
    state = train(Path(folder, "gan"))
    fakes = np.asarray(generate(state.extra, jax.random.key(1), 4096))
    print("mean, 2.00 -1.00 in the data: {:.2f} {:.2f}".format(*fakes.mean(0)))
    print("spread, 0.50 0.25 in the data: {:.2f} {:.2f}".format(*fakes.std(0)))


if __name__ == "__main__":
    main(sys.argv[1])
