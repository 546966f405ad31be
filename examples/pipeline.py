"""A model in two stages on two devices, joined by channels: python examples/pipeline.py

Each stage is a routine that keeps its weights on its own device. Activations go forward on one channel and their
gradients come back on another, so the first stage works on a micro-batch while the second works on the one before.
"""

import jax
import jax.numpy as jnp
import numpy as np

import fnets
from fnets.concurrency import Channel, Group

MICRO_BATCHES = 4
devices = fnets.parallel.get_places(2, platform="cpu")


def lower(w, x):
    return jnp.tanh(x @ w)


def upper(w, hidden, y):
    return jnp.sum((hidden @ w - y) ** 2)


lower_forward = jax.jit(lower)
lower_backward = jax.jit(lambda w, x, cotangent: jax.vjp(lambda w: lower(w, x), w)[1](cotangent)[0])
upper_backward = jax.jit(jax.grad(upper, argnums=(0, 1)))


def first_stage(w, xs, forward, backward):
    for x in xs:
        forward.send(jax.device_put(lower_forward(w, x), devices[1]))
    forward.close()
    return sum(lower_backward(w, x, backward.recv()[0]) for x in xs)


def second_stage(w, ys, forward, backward):
    total = jnp.zeros_like(w)
    for hidden, y in zip(forward, ys, strict=True):
        grad, cotangent = upper_backward(w, hidden, y)
        backward.send(jax.device_put(cotangent, devices[0]))
        total += grad
    return total


def pipelined_gradients(weights, x, y):
    forward, backward = Channel(1), Channel(MICRO_BATCHES)
    with Group() as group:
        first = group.go(first_stage, weights[0], np.split(x, MICRO_BATCHES), forward, backward)
        second = group.go(second_stage, weights[1], np.split(y, MICRO_BATCHES), forward, backward)
    return first.join() / len(x), second.join() / len(x)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, y, *weights = (rng.normal(size=size).astype(np.float32) for size in [(32, 8), (32, 2), (8, 16), (16, 2)])
    split = pipelined_gradients([jax.device_put(*each) for each in zip(weights, devices, strict=True)], x, y)
    whole = jax.jit(jax.grad(lambda w: upper(w[1], lower(w[0], x), y) / len(x)))(weights)
    for ours, expected in zip(split, whole, strict=True):
        print(f"on {ours.device}, the gradient differs by {np.abs(np.asarray(ours) - np.asarray(expected)).max():.1e}")
