"""Functions share an executable exactly when their programs are the same."""

import jax
import numpy as np
import optax
import pytest

import fnets
from fnets._core import COMPILE_FULLY, COMPILE_LIGHTLY, jit_quickly
from fnets._engine import runner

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


def test_a_long_run_of_small_steps_is_compiled_fully(monkeypatch):
    """A plan decides at once. A loop of the user's own has none, and changes over when it has run long enough."""
    chosen, build = [], runner.Runner._build
    monkeypatch.setattr(runner.Runner, "_build", lambda *given: chosen.append(given[2]) or build(*given))
    monkeypatch.setattr(runner, "_FEW_ROWS_IN_ALL", 3.5 * runner._FIXED_ROWS)

    def loss(w, x):
        return (w * x) ** 2

    for epochs in (3, 4):
        trainer = fnets.Trainer(loss, optax.sgd(0.1))
        trainer.train(trainer.init(np.float32(1)), ONES, epochs=epochs, progress=False)
    assert chosen == [COMPILE_LIGHTLY, COMPILE_FULLY]
    gradients = fnets.backward(loss)
    assert [float(gradients(np.float32(1), ONES).grads) for _ in range(5)] == [2] * 5
    assert chosen[2:] == [COMPILE_LIGHTLY, COMPILE_FULLY]
