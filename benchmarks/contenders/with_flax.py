"""The nets as a Flax user writes them: padded to a multiple of 256 tokens, with a mask."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from protocol import Job, serve

job = Job()


class Net(nn.Module):
    @nn.compact
    def __call__(self, ids, real):
        x = nn.Embed(job.vocab_size, 128)(ids) * real[..., None]
        if job.net == "bow":
            x = jnp.tanh(nn.Dense(128)(jnp.tanh(x.sum(1))))
        else:
            body = {
                "cnn": nn.Conv(128, (3,)),
                "lstm": nn.RNN(nn.OptimizedLSTMCell(128)),
                "gru": nn.RNN(nn.GRUCell(128)),
            }
            x = jnp.tanh(jnp.where(real[..., None], body[job.net](x), -1e9).max(1))
        return nn.Dense(job.classes)(jnp.tanh(nn.Dense(96)(x)))


optimizer = optax.adagrad(0.002)
params = Net().init(jax.random.key(0), np.zeros((1, 4), np.int32), np.ones((1, 4), bool))
state, compiled = (params, optimizer.init(params)), {}


def update(state, ids, real, labels):
    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(Net().apply(params, ids, real), labels).mean()

    updates, moments = optimizer.update(jax.grad(loss)(state[0]), state[1])
    return optax.apply_updates(state[0], updates), moments


def prepare(sequences, labels):
    lengths = np.array([len(ids) for ids in sequences])
    real = np.arange(-(-lengths.max() // 256) * 256) < lengths[:, None]
    ids = np.zeros(real.shape, np.int32)
    ids[real] = np.concatenate(sequences)
    if ids.shape not in compiled:
        compiled[ids.shape] = jax.jit(update, donate_argnums=0).lower(state, ids, real, labels).compile()
    return ids, real, labels


def train(ids, real, labels):
    global state
    state = jax.block_until_ready(compiled[ids.shape](state, ids, real, labels))


serve(job, {"padded": train}, prepare)
