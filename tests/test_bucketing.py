import json

import jax
import numpy as np
import pytest

from fnets import Ragged
from fnets._engine import LearnedBuckets, Replicas


def buckets(token_cost=0):
    return LearnedBuckets(Replicas(jax.devices()[:1]), token_cost=token_cost)


def chosen(buckets, steps, batch_size, seed=0):
    """The tokens of each batch of review-like lengths, and the room that it was given."""
    rng = np.random.default_rng(seed)
    lengths = np.minimum(rng.lognormal(5.2, 0.65, 2000), 2500).astype(int)
    ids = Ragged.from_offsets(rng.zipf(1.3, lengths.sum()) % 20_000, np.cumsum([0, *lengths]))
    for _ in range(steps):
        shards = buckets.split(ids, rng.choice(2000, batch_size, replace=False))
        needs, room = shards.pieces[0][0].needs(), shards.padded_sizes[0]
        assert room.rows >= needs.rows and room.distinct >= needs.distinct and room.sequences == needs.sequences
        yield needs.rows, room


@pytest.mark.parametrize("batch_size", [4, 32, 128])
def test_an_epoch_needs_few_shapes(batch_size):
    assert len({shape for _, shape in chosen(buckets(), 200, batch_size)}) <= 8


def test_a_costly_model_earns_snug_shapes():
    cheap, costly = (list(chosen(buckets(cost), 600, 16))[300:] for cost in (0, 10**8))
    padding = [np.mean([shape[0] / tokens for tokens, shape in run]) for run in (cheap, costly)]
    assert padding[1] < 1.15 < padding[0]


def test_a_restored_state_chooses_the_same_shapes():
    first, second = buckets(10**8), buckets(10**8)
    list(chosen(first, 40, 16))
    second.restore(json.loads(json.dumps(first.state())))
    assert list(chosen(first, 100, 16, seed=1)) == list(chosen(second, 100, 16, seed=1))
