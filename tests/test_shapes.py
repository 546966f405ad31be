import json

import numpy as np
import pytest

from fnets import Ragged


def chosen(capacities, steps, batch_size, seed=0):
    """The tokens of each batch of review-like lengths, and the room that it was given."""
    rng = np.random.default_rng(seed)
    lengths = np.minimum(rng.lognormal(5.2, 0.65, 2000), 2500).astype(int)
    ids = Ragged.from_offsets(rng.zipf(1.3, lengths.sum()) % 20_000, np.cumsum([0, *lengths]))
    for _ in range(steps):
        shards = split(ids, rng.choice(2000, batch_size, replace=False), 1, [0])
        shape = capacities.choose(shards.sizes(), shards)
        assert all(room >= size for room, size in zip(shape, shards.sizes(), strict=True))
        yield shards.sizes()[0], shape


@pytest.mark.parametrize("batch_size", [4, 32, 128])
def test_an_epoch_needs_few_shapes(batch_size):
    assert len({shape for _, shape in chosen(Capacities(), 200, batch_size)}) <= 8


def test_a_costly_model_earns_snug_shapes():
    cheap, costly = (list(chosen(Capacities(cost), 600, 16))[300:] for cost in (0, 10**8))
    filler = [np.mean([shape[0] / tokens for tokens, shape in run]) for run in (cheap, costly)]
    assert filler[1] < 1.15 < filler[0]


def test_a_restored_state_chooses_the_same_shapes():
    first, second = Capacities(10**8), Capacities(10**8)
    list(chosen(first, 40, 16))
    second.restore(json.loads(json.dumps(first.state())))
    assert list(chosen(first, 100, 16, seed=1)) == list(chosen(second, 100, 16, seed=1))
