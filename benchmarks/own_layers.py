"""Layers that a user writes on a Ragged, beside padded JAX: python benchmarks/own_layers.py [mamba] [biaffine]

A step gives a layer's loss and its gradients, on random vectors with the lengths of 32 random reviews of IMDB.
"""

import argparse
import collections
import csv
import ctypes
import functools
import gzip
import time

import jax
import jax.numpy as jnp
import numpy as np
from corpus import DATA
from pages import print_table, publish

import fnets
from fnets import Ragged, ops
from fnets._core import RUN_ON_ONE_CORE, supported_options

BATCH = 32
BATCHES = 4
WIDTH = 64
INNER = 128
STATE = 16
TAPS = 4
TRIM_THRESHOLD = -1  # The number of that setting of glibc's.
LENGTH_STEP = 32  # Padded lengths are rounded up to this, so that some groups share a compilation.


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
    return jnp.einsum("...n,...d->...nd", write, delta * u)


def read_out(states, read):
    return jnp.einsum("...nd,...n->...d", states, read)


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


def as_ragged_parts(count, examples):
    """With about as many tokens each."""
    parts = [[] for _ in range(count)]
    for example in sorted(examples, key=lambda example: -len(example[0])):
        unfilled = [part for part in parts if len(part) < len(examples) // count]
        min(unfilled, key=lambda part: sum(len(x) for x, _ in part)).append(example)
    columns = [[Ragged.from_sequences(column) for column in zip(*part, strict=True)] for part in parts]
    return [(x.values, gold.values, x.offsets) for x, gold in columns]


def as_padded_groups(size, examples):
    examples = sorted(examples, key=lambda example: len(example[0]))
    groups = []
    for start in range(0, len(examples), size):
        x, gold = (Ragged.from_sequences(column) for column in zip(*examples[start : start + size], strict=True))
        length = -(-int(x.lengths.max()) // LENGTH_STEP) * LENGTH_STEP
        groups.append((x.to_padded(length), gold.to_padded(length), ops.sequence_mask(x.lengths, length)))
    return groups


class Side:
    """One way to take the steps, as one or more calls on one or two devices. Its first pass compiles."""

    def __init__(self, loss, params, batches, devices):
        # These are the options that fnets gives to devices with a core each.
        options = supported_options(RUN_ON_ONE_CORE) if len(devices) > 1 else None
        self._step = jax.jit(jax.value_and_grad(loss), compiler_options=options)
        self._batches = [self._dealt(calls, params, devices) for calls in batches]
        self.devices = len(devices)
        self.seconds = []

    @staticmethod
    def _dealt(calls, params, devices):
        loads = dict.fromkeys(devices, 0)
        dealt = []
        for call in sorted(calls, key=lambda call: -call[0].size):
            device = min(loads, key=loads.get)
            loads[device] += call[0].size
            dealt.append(jax.device_put((params, *call), device))
        return dealt

    def run(self):
        began = time.perf_counter()
        for calls in self._batches:
            results = [self._step(*call) for call in calls]
            self.result = jax.tree.map(lambda *parts: sum(map(np.asarray, parts)), *results)
        self.seconds.append(time.perf_counter() - began)

    def milliseconds(self):
        return 1e3 * np.median(self.seconds[1:]) / len(self._batches)

    def megabytes(self):
        """What XLA reserves for the largest call of each device, in the largest step."""

        def of_step(calls):
            largest = collections.defaultdict(int)
            for call in calls:
                need = self._step.lower(*call).compile().memory_analysis()
                total = need.argument_size_in_bytes + need.output_size_in_bytes + need.temp_size_in_bytes
                largest[call[1].device] = max(largest[call[1].device], total)
            return sum(largest.values())

        return max(map(of_step, self._batches)) / 1e6


def ragged_side(layer, batches, parts, devices):
    def loss(p, x, gold, offsets):
        return LAYERS[layer][1](p, Ragged(x, offsets), Ragged(gold, offsets))

    return Side(loss, LAYERS[layer][0], [as_ragged_parts(parts, batch) for batch in batches], devices)


def take_turns(sides, rounds):
    """A process is slow to touch new memory, which the second pass may still do. So that pass is not counted."""
    for _ in range(2 + rounds):
        for side in sides:
            side.run()
    for side in sides:
        del side.seconds[1]


def assert_equal_results(side, ours):
    for theirs, own in zip(jax.tree.leaves(side.result), jax.tree.leaves(ours.result), strict=True):
        np.testing.assert_allclose(theirs, own, rtol=0, atol=1e-3 * np.abs(own).max())


def race(layer, batches, devices, rounds):
    """Each row may have several sides, of which the fastest counts."""
    params, _, peers = LAYERS[layer]
    ours = ragged_side(layer, batches, 2, devices)
    rows = {
        "fnets": [ours],
        "fnets, in eight parts": [ragged_side(layer, batches, 8, devices)],
        "fnets, in one call": [ragged_side(layer, batches, 1, devices[:1])],
    }
    for way, loss in peers.items():
        padded = {size: [as_padded_groups(size, batch) for batch in batches] for size in (BATCH, 8, 4)}
        rows[f"{way}, padded to the longest"] = [Side(loss, params, padded[BATCH], devices[:1])]
        for size in (8, 4):
            sides = [Side(loss, params, padded[size], devices[:count]) for count in (1, 2)]
            rows[f"{way}, in sorted groups of {size}"] = sides
    take_turns([side for sides in rows.values() for side in sides], rounds)

    for title, sides in rows.items():
        side = min(sides, key=Side.milliseconds)
        assert_equal_results(side, ours)
        cells = [title, side.devices, f"{side.milliseconds():.0f}", f"{side.megabytes():,.0f}"]
        if title.startswith("fnets"):
            yield [layer if side is ours else "", *cells, "", f"{side.seconds[0]:.1f} s"]
        else:
            first, *ratios = np.divide(side.seconds, ours.seconds)
            yield ["", *cells, f"**{np.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})", f"{first:.1f}"]


def growth(layer, batch, devices, rounds):
    single, tenfold = (ragged_side(layer, [times * batch], 2, devices) for times in (1, 10))
    take_turns([single, tenfold], rounds)
    time_ratio = tenfold.milliseconds() / single.milliseconds()
    return [layer, f"{time_ratio:.1f}", f"{tenfold.megabytes() / single.megabytes():.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", metavar="LAYER", help="with only some, nothing is recorded")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    fnets.parallel.keep_memory()
    ctypes.CDLL(None).mallopt(TRIM_THRESHOLD, -1)  # Or glibc would still give back the padded steps' gigabytes.
    devices = fnets.parallel.get_places(2)
    batches = review_batches()
    speeds = [["layer", "", "devices", "ms a step", "MB", "fnets' speed-up (range)", "in the first pass"]]
    growths = [["the cost of ten times the sequences", "time", "memory"]]
    for layer in options.layers or LAYERS:
        speeds += race(layer, batches, devices, options.rounds)
        growths.append(growth(layer, batches[0], devices, options.rounds))
    if options.layers:
        print_table(speeds)
    else:
        publish("own layers", speeds)
    print_table(growths)


if __name__ == "__main__":
    main()
