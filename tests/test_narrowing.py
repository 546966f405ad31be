"""A conversion to JAX's 32 bits keeps a user's numbers, or is refused. Ordinary arrays are never refused."""

import jax
import numpy as np
import pytest

from fnets import Ragged, ops
from fnets._core import expect_exact, tracing_settings

RANDOM = np.random.default_rng(0)
SECONDS = 1.7e9 + 5.0 * np.arange(100)
ANGLES = np.arange(5)[:, None] / 1e4 ** np.linspace(0, 1, 32)

LOST = {
    "a large integer": (np.int64(2**32 + 5), np.int32, "4294967301"),
    "a negative integer": (np.array([1, -1]), np.uint32, "-1"),
    "an integer as a float": (np.array([2**24 + 1]), np.float32, "16777217"),
    "a fraction as an integer": (np.array([1.0, 1.5]), np.int32, "1.5"),
    "timestamps": (SECONDS, np.float32, "from 1700000000.0 to 1700000495.0, which"),
    "two timestamps": (SECONDS[:2], np.float32, "by up to 5"),
    "one row of timestamps": (SECONDS[None], np.float32, "float32"),
    "timestamps in a column": (np.stack([RANDOM.normal(size=100), SECONDS], 1), np.float32, "in column 1"),
    "two rows with timestamps": (np.stack([[0.1, 0.9], SECONDS[:2]], 1), np.float32, "in column 1"),
    "timestamps beside NaN": (np.array([*SECONDS, np.nan, np.inf]), np.float32, "float32"),
    "one row off a constant": (np.where(np.arange(1000) == 7, 1.7e9 + 5, 1.7e9), np.float32, "float32"),
    "an overflow": (np.where(np.arange(1000) == 7, 1e300, RANDOM.normal(size=1000)), np.float32, "inf"),
    "an underflow": (RANDOM.normal(size=9) * 1e-60, np.float32, "float32"),
    "complex numbers": (SECONDS * 1j, np.complex64, "float32"),
}
KEPT = {
    "normal": RANDOM.normal(size=(1000, 3)),
    "a constant column": np.stack([RANDOM.normal(size=9), np.full(9, 1.7e9 + 1)], 1),
    "a single value": np.float64(1.7e9 + 1),
    "nothing": np.zeros((0, 3)),
    "NaN and infinity": np.array([[np.nan, np.inf, 0.1], [np.nan, -np.inf, np.nan], [np.nan, 0.3, 0.2]]),
    "only NaN": np.full(3, np.nan),
    "rounding noise": np.array([0.3, 0.1 + 0.2, 0.7 - 0.4]) * 1e6,
    "sines and cosines": np.concatenate([np.sin(ANGLES), np.cos(ANGLES)], 1),
    "sure probabilities": np.array([[1 - p, p, p**9] for p in (1e-9, 3e-9, 7e-9)]),
    "two wide rows": RANDOM.uniform(0, 255, (2, 100_000)),
    "timestamps of a year": 1.7e9 + RANDOM.uniform(0, 3e7, 100),
    "small integers": np.arange(-5, 5),
}


@pytest.mark.parametrize("name", LOST)
def test_a_conversion_that_loses_digits_is_refused(name):
    array, dtype, words = LOST[name]
    with pytest.raises(ValueError, match=f"'x' holds .*{words}"):
        expect_exact(array, dtype, "'x'")


@pytest.mark.parametrize("name", KEPT)
def test_ordinary_arrays_pass(name):
    assert expect_exact(KEPT[name], jax.dtypes.canonicalize_dtype(KEPT[name].dtype), "'x'") is None


def test_the_tracing_settings_change_with_those_of_jax():
    seen = {tracing_settings(), tracing_settings()}
    assert len(seen) == 1
    for setting in (
        jax.default_matmul_precision("highest"),
        jax.enable_x64(True),
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
        jax.numpy_dtype_promotion("standard"),
    ):
        with setting:
            assert tracing_settings() not in seen
            seen.add(tracing_settings())


TIMES = Ragged.from_sequences([SECONDS[:3], SECONDS[3:5]])  # An array keeps its floats until JAX takes it.
ONES = Ragged.from_sequences([[1, 1], [1]])
NARROWING = {
    "from_sequences": lambda: Ragged.from_sequences([[second] for second in SECONDS.tolist()]),
    "from_sequences with integers": lambda: Ragged.from_sequences([[1_700_000_005], [1.7e9]]),
    "from_sequences to integers": lambda: Ragged.from_sequences([[1.5]], dtype=np.int32),
    "from_offsets": lambda: Ragged.from_offsets(SECONDS.tolist(), [0, 100]),
    "from_padded": lambda: Ragged.from_padded([[*SECONDS[:2].tolist(), 0.0]], [2]),
    "lengths": lambda: Ragged.from_padded(np.ones((1, 9)), np.array([2**32 + 5])),
    "an operator's Ragged": lambda: ops.sequence_pool(TIMES, "last"),
    "an operator's array": lambda: ops.fc(SECONDS[:, None], np.ones((1, 1))),
    "an operator's integers": lambda: ops.sequence_expand_as(np.array([1, 2**32 + 5]), ONES),
    "map": lambda: TIMES - 1.7e9,
    "an operand": lambda: ONES * np.int64(2**32 + 5),
}


@pytest.mark.parametrize("name", NARROWING)
def test_raggeds_and_operators_lose_no_digits(name):
    with pytest.raises(ValueError, match="does not fit|would move"):
        NARROWING[name]()


def test_what_keeps_its_digits_or_is_rounded_on_purpose_passes():
    assert TIMES.to_list() == [SECONDS[:3].tolist(), SECONDS[3:5].tolist()]
    assert Ragged.from_sequences([SECONDS.tolist()], dtype=np.float32).dtype == np.float32
    assert Ragged.from_sequences([SECONDS.tolist()], dtype=np.float64).to_list() == [SECONDS.tolist()]
    assert Ragged.from_sequences([[100.00001, 100.00002], [3], [0.5]]).dtype == np.float32
    with jax.enable_x64(True):
        assert (TIMES - 1.7e9).to_list() == [[0, 5, 10], [15, 20]]
