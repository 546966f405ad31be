"""A variational autoencoder of series, with an annealed KL term and an average of its weights.

The loss asks for the step, to anneal by. The average is the trainer's extra state, which `after_step` updates and each
checkpoint keeps. Stop the program and run it again, and it ends with the same bits. The series are synthetic.

    python examples/vae.py FOLDER
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import fnets
from fnets import Ragged, layers, ops

LATENT = 2
NOISE = 0.1
ANNEALING_STEPS = 200


class VAE(nn.Module):
    """From a Ragged of frames `[1]` to a code, and from the code and each frame's position back to the frame."""

    @nn.compact
    def __call__(self, frames, key=None):
        features = ops.sequence_pool(layers.Conv(32, window=3, activation=jnp.tanh)(frames), "average")
        mean, log_variance = jnp.split(layers.Dense(2 * LATENT)(features), 2, axis=1)
        code = mean
        if key is not None:
            code = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
        times = ops.sequence_positions(frames).map(lambda position: position[:, None].astype(jnp.float32) / 10)
        hidden = layers.Dense(32, jnp.tanh)([ops.sequence_expand_as(code, frames), times])
        divergence = (jnp.exp(log_variance) + mean**2 - 1 - log_variance).sum(1) / 2
        return layers.Dense(1)(hidden), divergence


def loss(params, frames, *, step, key=None):
    rebuilt, divergence = VAE().apply(params, frames, key)
    error = ops.sequence_pool((rebuilt - frames) ** 2, "sum")[:, 0]
    beta = jnp.minimum(step.astype(jnp.float32) / ANNEALING_STEPS, 1)
    return error / (2 * NOISE**2) + beta * divergence, {"error": error, "divergence": divergence}


def update_average(average, params, means):
    return optax.incremental_update(params, average, step_size=0.05)


def noisy_lines(count, seed):
    """Straight lines of 0 to 19 frames."""
    generator = np.random.default_rng(seed)
    lines = []
    for length in generator.integers(0, 20, count):
        level, slope = generator.normal(0, 0.5, 2)
        line = level + slope * np.arange(length) / 10 + generator.normal(0, NOISE, length)
        lines.append(line[:, None].astype(np.float32))
    return Ragged.from_sequences(lines)


def train(checkpoints, hooks=()):
    series = noisy_lines(1024, seed=0)
    params = jax.jit(VAE().init)(jax.random.key(0), series[:1])
    trainer = fnets.Trainer(loss, optax.adam(1e-2), after_step=update_average, has_aux=True)
    state = trainer.init(params, extra=params)
    return trainer.train(state, series, epochs=15, hooks=hooks, checkpoints=checkpoints, progress=False)


def main(folder):
    state = train(Path(folder, "vae"))
    test = noisy_lines(256, seed=1)
    rebuild = jax.jit(VAE().apply)
    for name, params in (("last weights", state.params), ("average", state.extra)):
        error = ops.sequence_pool((rebuild(params, test)[0] - test) ** 2, "sum").sum()
        print(f"error of a frame, {name}: {np.sqrt(float(error) / test.lengths.sum()):.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
