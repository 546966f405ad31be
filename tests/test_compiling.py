"""Functions share an executable exactly when their programs are the same."""

import jax
import numpy as np
import pytest

import fnets
from fnets._core import jit_quickly

ONES = np.ones(3, np.float32)


def test_equal_programs_compile_once(compilations):
    jit_quickly(lambda x: x * 2)(ONES)
    compilations.clear()
    assert jit_quickly(lambda y: y * 2)(ONES).tolist() == [2, 2, 2] and not compilations


def test_what_a_function_closes_over_or_ignores_is_part_of_its_program():
    for number in (1, 2):
        table = np.full(5000, number, np.float32)
        assert jit_quickly(lambda at, table=table: jax.numpy.asarray(table)[at])(4000) == number
        callback = jit_quickly(lambda x, n=number: jax.pure_callback(lambda x: x * np.float32(n), ONES, x))
        assert callback(ONES).tolist() == [number] * 3
        assert jit_quickly(lambda *both, n=number: -both[n - 1])(ONES, 2 * ONES).tolist() == [-number] * 3
        assert list(jit_quickly(lambda x, n=number: {n: -x})(ONES)) == [number]


def test_a_function_takes_other_shapes_later():
    double = jit_quickly(lambda x: x * 2)
    assert [double(x).shape for x in (ONES, ONES[:2], ONES)] == [(3,), (2,), (3,)]


@pytest.mark.slow
@pytest.mark.parametrize(("net", "left_out"), [("Ngram", 1), ("BOW", 0)])
def test_a_second_fit_compiles_nothing(compilations, net, left_out):
    """With another learning rate and more epochs. The default model may also get other examples."""
    data, module = fnets.data.sample("train")[:400], getattr(fnets.models, net)()
    folds = [data[np.flatnonzero(np.arange(400) % 5 != fold)] for fold in (0, left_out)]
    first = fnets.fit(module, folds[0], epochs=2, learning_rate=0.01, progress=False)
    compilations.clear()
    second = fnets.fit(module, folds[1], epochs=3, learning_rate=0.02, progress=False)
    assert not compilations and second.history[0]["loss"] != first.history[0]["loss"]
