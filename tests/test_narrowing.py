"""A conversion to JAX's 32 bits keeps a user's numbers, or is refused. Ordinary arrays are never refused."""

import jax
import numpy as np
import pytest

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
