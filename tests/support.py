"""Batches in each stored form, and comparisons, for the tests of operators, layers and gradients."""

import os

import jax
import jax.numpy as jnp
import numpy as np

from fnets import Ragged
from fnets._core.storage import dictionary

STOCK_COMPILER = os.environ.get("FNETS_TEST_COMPILER") == "stock"


def offsets_of(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def random_like(shapes, seed=0, scale=0.6):
    """Uniform float32 arrays for a tree of shapes, or of things that have one."""
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda like: rng.uniform(-scale, scale, getattr(like, "shape", like)).astype(np.float32),
        shapes,
        is_leaf=lambda x: isinstance(x, tuple) and all(isinstance(size, int) for size in x),
    )


def random_params(module, *inputs, seed=0):
    """Parameters with no zeros, so that no term vanishes, and without compiling `init`."""
    return random_like(jax.eval_shape(module.init, jax.random.key(0), *inputs).get("params", {}), seed)


def stored(form, table, index, *offsets):
    """The tokens `table[index]`, as a dictionary, or plain with NaN for padding."""
    if form == "dictionary":
        return Ragged(dictionary(table, index), offsets)
    real = jnp.arange(index.shape[0], dtype=jnp.int32) < offsets[-1][-1]
    return Ragged(jnp.where(real[:, None], jnp.asarray(table)[index], jnp.nan), offsets)


def is_ragged(x):
    return isinstance(x, Ragged)


def written_out(tree):
    return jax.tree.map(lambda x: Ragged(x.values, x.offsets) if is_ragged(x) else x, tree, is_leaf=is_ragged)


def real_entries(x):
    """The real tokens of a Ragged, or an array as it is."""
    return np.asarray(x.values)[: int(x.offsets[-1][-1])] if is_ragged(x) else np.asarray(x)


def assert_close(found, expected, tolerance=1e-5):
    """Two trees of arrays and Raggeds agree, and hold no NaN."""

    def one(path, found, expected):
        name = jax.tree_util.keystr(path)
        if is_ragged(found) and is_ragged(expected):
            for mine, theirs in zip(found.offsets, expected.offsets, strict=True):
                shared = min(len(mine), len(theirs))
                assert np.asarray(mine)[:shared].tolist() == np.asarray(theirs)[:shared].tolist(), name
        found, expected = (real_entries(x).astype(np.float64) for x in (found, expected))
        assert found.shape == expected.shape, name
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=name)

    jax.tree_util.tree_map_with_path(one, found, expected, is_leaf=is_ragged)


def with_gradients(function):
    """Compile `function(variables, ...)`, to return its results and the gradient of a nonlinear sum of them all."""

    def total(variables, *rest):
        results = function(variables, *rest)
        return sum(jnp.sin(leaf + 1).sum() for leaf in jax.tree.leaves(results)), results

    return jax.jit(lambda *arguments: jax.grad(total, has_aux=True)(*arguments)[::-1])


class Padded:
    """A layout for plain twins, which work on `[sequences, time, ...]` with a mask and use nothing of fnets."""

    def __init__(self, offsets, time):
        self.lengths = jnp.diff(offsets)
        self.mask = jnp.arange(time)[None] < self.lengths[:, None]
        self._at = jnp.where(self.mask, offsets[:-1, None] + jnp.arange(time)[None], 0)

    def __call__(self, flat):
        rows = jnp.asarray(flat)[self._at]
        return jnp.where(self.mask.reshape(self.mask.shape + (1,) * (rows.ndim - 2)), rows, 0)


def with_later_keys(value, maps=()):
    """JSON as a later fnets may write it: with one more key in each object, except the `maps`, whose keys are data."""
    if isinstance(value, list):
        return [with_later_keys(item, maps) for item in value]
    if not isinstance(value, dict):
        return value
    return {"later": 1} | {key: item if key in maps else with_later_keys(item, maps) for key, item in value.items()}
