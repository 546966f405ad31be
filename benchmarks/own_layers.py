"""Layers that a user writes on a Ragged, beside padded JAX: python benchmarks/own_layers.py [mamba] [biaffine]

A step gives a layer's loss, and its gradients for the parameters and the input, on 32 random reviews of IMDB.
"""

import argparse
import csv
import functools
import gzip
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from corpus import DATA
from pages import publish

import fnets
from fnets import Ragged, ops

BATCH = 32
BATCHES = 6
WIDTH = 64
INNER = 128
STATE = 16
TAPS = 4
LENGTH_STEP = 32  # Padded lengths are rounded up to this, so that some groups share a compilation.
GROUP_SIZES = (4, 8)


def random_params(**shapes):
    generator = np.random.default_rng(0)
    return {name: generator.normal(0, shape[0] ** -0.5, shape).astype(np.float32) for name, shape in shapes.items()}


MAMBA = random_params(
    into=(WIDTH, INNER),
    gate=(WIDTH, INNER),
    conv=(TAPS * INNER, INNER),
    delta=(INNER, INNER),
    write=(INNER, STATE),
    read=(INNER, STATE),
    decay=(STATE, INNER),
    out=(INNER, WIDTH),
)
BIAFFINE = random_params(dependent=(WIDTH, INNER), head=(WIDTH, INNER), bilinear=(INNER, INNER), prior=(INNER,))


# What both sides share. Each function works on the last axes.


def decays(p, delta):
    return jnp.exp(-delta[..., None, :] * jnp.exp(p["decay"]))


def writes(write, delta, u):
    return write[..., None] * (delta * u)[..., None, :]


def read_out(states, read):
    return (states * read[..., None]).sum(-2)


def mamba_losses(p, x, u, y):
    return jnp.square(((y + u) * jax.nn.silu(x @ p["gate"])) @ p["out"]).sum(-1)


def dependents_of(p, x):
    return jax.nn.relu(x @ p["dependent"]) @ p["bilinear"] + p["prior"]


def heads_of(p, x):
    return jax.nn.relu(x @ p["head"])


# On a Ragged.


def ragged_mamba(p, x, _):
    u = ops.sequence_conv(ops.fc(x, p["into"]), p["conv"], padding_start=1 - TAPS).map(jax.nn.silu)
    delta = ops.fc(u, p["delta"]).map(jax.nn.softplus)
    states = ops.linear_scan(delta.map(functools.partial(decays, p)), ops.fc(u, p["write"]).map(writes, delta, u))
    y = states.map(read_out, ops.fc(u, p["read"]))
    return ops.sequence_pool(x.map(functools.partial(mamba_losses, p), u, y), "sum").sum()


def ragged_biaffine(p, x, gold):
    def score(dependents, heads):
        return (dependents * heads).sum(-1)

    dependents = x.map(functools.partial(dependents_of, p))
    heads = x.map(functools.partial(heads_of, p))
    losses = ops.pair_reduce(score, dependents, heads, "logsumexp") - dependents.map(
        score, ops.sequence_take(heads, gold)
    )
    return ops.sequence_pool(losses, "sum").sum()


# Padded, as `[time, batch, width]` for a scan and `[batch, time, width]` otherwise.


def by_steps(p, delta, write, u, read):
    def step(state, token):
        state = token[0] * state + token[1]
        return state, state

    b = writes(write, delta, u)
    return read_out(jax.lax.scan(step, jnp.zeros_like(b[0]), (decays(p, delta), b))[1], read)


def by_associative_scan(p, delta, write, u, read):
    def join(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    return read_out(jax.lax.associative_scan(join, (decays(p, delta), writes(write, delta, u)))[1], read)


def by_fused_steps(p, delta, write, u, read):
    """Each step makes its own factors, and makes them again in the backward pass."""

    @jax.checkpoint
    def step(state, token):
        delta, write, u, read = token
        state = decays(p, delta) * state + writes(write, delta, u)
        return state, read_out(state, read)

    return jax.lax.scan(step, jnp.zeros((u.shape[1], STATE, INNER)), (delta, write, u, read))[1]


def padded_mamba(scan, p, x, _, mask):
    x = x.swapaxes(0, 1)
    before = jnp.pad(x @ p["into"], ((TAPS - 1, 0), (0, 0), (0, 0)))
    u = jax.nn.silu(jnp.concatenate([before[tap : tap + len(x)] for tap in range(TAPS)], 2) @ p["conv"])
    y = scan(p, jax.nn.softplus(u @ p["delta"]), u @ p["write"], u, u @ p["read"])
    return jnp.where(mask.T, mamba_losses(p, x, u, y), 0).sum()


def padded_biaffine(p, x, gold, mask):
    scores = jnp.where(mask[:, None], dependents_of(p, x) @ heads_of(p, x).swapaxes(1, 2), -1e30)
    losses = jax.nn.logsumexp(scores, 2) - jnp.take_along_axis(scores, gold[..., None], 2)[..., 0]
    return jnp.where(mask, losses, 0).sum()


LAYERS = {
    "mamba": (
        MAMBA,
        ragged_mamba,
        {
            "`lax.scan`": functools.partial(padded_mamba, by_steps),
            "`associative_scan`": functools.partial(padded_mamba, by_associative_scan),
            "the whole cell in `lax.scan`": functools.partial(padded_mamba, by_fused_steps),
        },
    ),
    "biaffine": (BIAFFINE, ragged_biaffine, {"a matrix of scores": padded_biaffine}),
}


def review_batches():
    """Each example is random vectors, and a random head for each, with the length of a review in words."""
    with gzip.open(DATA / "imdb/train.csv.gz", "rt", newline="") as file:
        lengths = [len(row["text"].split()) for row in csv.DictReader(file)]
    generator = np.random.default_rng(0)
    return [
        [
            (generator.standard_normal((n, WIDTH), np.float32), generator.integers(n, size=n, dtype=np.int32))
            for n in own
        ]
        for own in generator.choice(lengths, (BATCHES, BATCH))
    ]


def as_ragged(examples):
    x, gold = (Ragged.from_sequences(column) for column in zip(*examples, strict=True))
    return [(x.values, gold.values, x.offsets)]


def as_padded_groups(size, examples):
    examples = sorted(examples, key=lambda example: len(example[0]))
    groups = []
    for start in range(0, len(examples), size):
        x, gold = (Ragged.from_sequences(column) for column in zip(*examples[start : start + size], strict=True))
        length = -(-int(x.lengths.max()) // LENGTH_STEP) * LENGTH_STEP
        groups.append((x.to_padded(length), gold.to_padded(length), ops.sequence_mask(x.lengths, length)))
    return groups


class Side:
    """One way to take the steps. Its first pass compiles."""

    def __init__(self, loss, params, arrange, batches):
        self._step = jax.jit(jax.value_and_grad(loss, (0, 1)))
        self._params = jax.device_put(params)
        self._batches = jax.block_until_ready(jax.device_put([arrange(batch) for batch in batches]))
        self.seconds = []

    def run(self):
        began = time.perf_counter()
        for groups in self._batches:
            results = [self._step(self._params, *group) for group in groups]
            parts = [(loss, of_params) for loss, (of_params, _) in results]
            self.result = jax.block_until_ready(_added(parts))
        self.seconds.append(time.perf_counter() - began)

    def megabytes(self):
        """What XLA reserves for the largest call: its arguments, its results and its working memory."""
        needs = [
            self._step.lower(self._params, *group).compile().memory_analysis() for own in self._batches for group in own
        ]
        return max(m.argument_size_in_bytes + m.output_size_in_bytes + m.temp_size_in_bytes for m in needs) / 1e6


@jax.jit
def _added(parts):
    return jax.tree.map(lambda *arrays: sum(arrays), *parts)


def ragged_side(loss, params, batches):
    def of_arrays(p, x, gold, offsets):
        return loss(p, Ragged(x, offsets), Ragged(gold, offsets))

    return Side(of_arrays, params, as_ragged, batches)


def take_turns(sides, rounds):
    for _ in range(1 + rounds):
        for side in sides:
            side.run()


def assert_equal_results(side, ours):
    for theirs, own in zip(jax.tree.leaves(side.result), jax.tree.leaves(ours.result), strict=True):
        np.testing.assert_allclose(theirs, own, rtol=0, atol=1e-3 * np.abs(own).max())


def race(name, batches, rounds):
    params, ragged, peers = LAYERS[name]
    ours = ragged_side(ragged, params, batches)
    tenfold = ragged_side(ragged, params, [10 * batches[0]])
    single = ragged_side(ragged, params, batches[:1])
    sides = {
        (way, size): Side(loss, params, functools.partial(as_padded_groups, size), batches)
        for way, loss in peers.items()
        for size in (BATCH, *GROUP_SIZES)
    }
    take_turns([ours, *sides.values()], rounds)
    take_turns([single, tenfold], rounds)

    def milliseconds(side):
        return 1e3 * np.median(side.seconds[1:]) / len(batches)

    rows = [[name, "fnets", f"{milliseconds(ours):.0f}", f"{ours.megabytes():,.0f}", "", f"{ours.seconds[0]:.1f} s"]]
    for (way, size), side in sides.items():
        assert_equal_results(side, ours)
        ratios = np.divide(side.seconds, ours.seconds)
        layout = "padded to the longest" if size == BATCH else f"sorted groups of {size}"
        speed_up = f"**{np.median(ratios[1:]):.2f}** ({ratios[1:].min():.2f} to {ratios[1:].max():.2f})"
        cells = [f"{milliseconds(side):.0f}", f"{side.megabytes():,.0f}", speed_up, f"{ratios[0]:.1f}"]
        rows.append(["", f"{way}, {layout}", *cells])
    growth = np.median(tenfold.seconds[1:]) / np.median(single.seconds[1:])
    return rows, [name, f"{growth:.1f}", f"{tenfold.megabytes() / single.megabytes():.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", metavar="LAYER", help="with only some, nothing is recorded")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    fnets.parallel.keep_memory()
    batches = review_batches()
    speed = [["layer", "", "ms a step", "MB", "fnets' speed-up (range)", "in the first pass"]]
    growth = [["ten times the sequences cost", "time", "memory"]]
    for name in options.layers or LAYERS:
        rows, row = race(name, batches, options.rounds)
        print(*rows, row, sep="\n", file=sys.stderr, flush=True)
        speed += rows
        growth.append(row)
    if not options.layers:
        publish("own layers", speed)
        publish("own layers growth", growth)


if __name__ == "__main__":
    main()
