"""A checkpoint never gives another run's weights, and a script that is run again ends as one left alone."""

import itertools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from fnets import Trainer
from fnets.training import Hook

X = np.linspace(-1, 1, 32, dtype=np.float32)


def batches(slope=3, count=4):
    return [{"x": X[number::count], "y": slope * X[number::count]} for number in range(count)]


def line(params, batch, *, step, extra):
    return (batch["x"] * params["w"] + params["b"] - batch["y"]) ** 2 * jnp.where(step < 5, 0.5, 1.0)


def average(extra, params, means):
    return 0.9 * extra + 0.1 * params["w"]


def schedule(boundary):
    return optax.piecewise_constant_schedule(0.1, {boundary: 0.5})


def run(
    folder, loss=line, rate=9, decay=0.0, after_step=average, w=0.0, b=0.0, data=None, valid=None, devices=1, epochs=3
):
    optimizer = optax.adamw(schedule(rate), weight_decay=decay)
    trainer = Trainer(loss, optimizer, after_step=after_step, frozen="b", devices=devices)
    state = trainer.init({"w": np.float32(w), "b": np.float32(b)}, extra=0.0)
    data = data or (lambda _: batches())
    valid = valid or iter(batches(2))
    return trainer.train(state, data, epochs=epochs, valid=valid, checkpoints=folder, progress=False)


def assert_equal(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, run(folder)


def later_annealing(params, batch, *, step, extra):
    return line(params, batch, step=step // 10, extra=extra)


def other_gradient(params, batch, *, step, extra):
    return line(params | {"w": 2 * params["w"] - jax.lax.stop_gradient(params["w"])}, batch, step=step, extra=extra)


def with_a_penalty(params, batch, *, step, extra):
    return line(params, batch, step=step, extra=extra) + jnp.abs(params["w"]) ** 2


CHANGES = {
    "annealing": ({"loss": later_annealing}, "the loss"),
    "gradient": ({"loss": other_gradient}, "the loss"),
    "penalty": ({"loss": with_a_penalty}, "the loss"),
    "after_step": ({"after_step": lambda extra, params, means: 0.99 * extra + 0.01 * params["w"]}, "after_step"),
    "start": ({"w": 1.0}, "the starting weights differ, first in 'params.w'"),
    "frozen": ({"b": 1e-3}, "the starting weights differ, first in 'params.b'"),
    "boundary": ({"rate": 10}, "the optimizer"),
    "decay": ({"decay": 1e-4}, "the optimizer"),
    "late rows": ({"data": lambda number: batches(3 if number < 2 else -5)}, "the training data differs"),
    "validation": ({"valid": iter(batches(1))}, "the validation data differs"),
    "epochs": ({"epochs": 2}, "epochs was 3 or more, and is now 2"),
}


@pytest.mark.thinned("penalty", "frozen", "decay", "late rows", "epochs")
@pytest.mark.parametrize(("change", "message"), CHANGES.values(), ids=list(CHANGES))
def test_another_run_is_refused_by_its_difference(finished, change, message):
    with pytest.raises(ValueError, match=f"are of another run: {message}"):
        run(finished[0], **change)


def test_the_same_run_is_known_on_other_devices_and_may_get_more_epochs(finished, tmp_path):
    folder, state = finished
    assert_equal(run(folder, devices=2), state)
    longer = run(shutil.copytree(folder, tmp_path / "run"), epochs=4)
    assert (longer.resumed_from, longer.step) == (12, 16)


def noisy(params, batch, key):
    return (batch["x"] * params["w"] - batch["y"]) ** 2 * jax.random.uniform(key, batch["x"].shape)


@pytest.fixture(scope="module")
def trainer():
    return Trainer(noisy, optax.adam(0.1), devices=1)


def script(trainer, make_data, folder, calls=3, **options):
    """The state after each call, between which the script changes the weights."""
    data = make_data()
    states = [trainer.init({"w": np.float32(0)})]
    for _ in range(calls):
        state = states[-1].replace(params={"w": states[-1].params["w"] / 2})
        states.append(trainer.train(state, data, epochs=2, checkpoints=folder, progress=False, **options))
    return states[1:]


SCRIPTS = {
    "examples": (lambda: batches(count=1)[0], {"batch_size": 8}),
    "stopped": (lambda: batches(count=1)[0], {"batch_size": 8, "hooks": [Hook(lambda _: True, steps=5)]}),
    "list": (batches, {"steps_per_epoch": 3}),
    "iterator": (lambda: itertools.cycle(batches()), {"steps_per_epoch": 3, "hooks": [Hook(lambda _: True, steps=5)]}),
}


@pytest.mark.thinned("stopped", "list")
@pytest.mark.parametrize(("make_data", "options"), SCRIPTS.values(), ids=list(SCRIPTS))
def test_each_call_of_a_script_that_is_run_again_gives_what_it_gave(trainer, tmp_path, make_data, options):
    unbroken = script(trainer, make_data, None, **options)
    script(trainer, make_data, tmp_path, calls=2, **options)
    again = script(trainer, make_data, tmp_path, **options)
    assert [state.resumed_from for state in again] == [unbroken[0].step, unbroken[1].step, None]
    assert_equal(again, unbroken)
    assert len(list(tmp_path.glob("*.checkpoint"))) <= 4


def test_a_state_from_elsewhere_and_a_changed_earlier_call_are_refused(trainer, tmp_path):
    first, _ = script(trainer, batches, tmp_path, calls=2)
    stranger = script(trainer, batches, None)[-1]
    for state in (stranger, trainer.step(first, batches()[0])[0]):
        with pytest.raises(ValueError, match="where no call of train in that run began"):
            trainer.train(state, batches(), checkpoints=tmp_path)
    with pytest.raises(ValueError, match="later calls went on from it"):
        trainer.train(trainer.init({"w": np.float32(0)}), batches(), epochs=3, checkpoints=tmp_path, progress=False)


@pytest.mark.parametrize(
    "make", [list, iter, lambda stream: lambda _: iter(stream)], ids=["list", "iterator", "function"]
)
@pytest.mark.parametrize("options", [{"steps_per_epoch": 3}, {}], ids=["steps", "passes"])
def test_each_call_goes_on_where_the_last_one_stopped(make, options):
    trainer = Trainer(lambda params, x: (params["w"] * x, x), optax.sgd(0.1), has_aux=True, devices=1)
    data = make([np.float32([number]) for number in range(20)])
    state = trainer.init({"w": np.float32(0)})
    seen = []

    def note(state):
        seen.append(int(state.result.aux[0]))
        return state.step % 4 == 0

    while state.step < 12:
        state = trainer.train(state, data, hooks=[Hook(note, steps=1)], progress=False, **options)
    assert seen == list(range(12))


def test_a_stopped_epoch_is_finished_on_the_same_data_and_begun_again_on_other(trainer):
    data = batches(count=1)[0]
    options = {"batch_size": 8, "progress": False}
    start = trainer.init({"w": np.float32(0)})
    stopped = trainer.train(start, data, hooks=[Hook(lambda _: True, steps=3)], **options)
    assert_equal(trainer.train(stopped, data, **options), trainer.train(start, data, **options))
    assert trainer.train(stopped, data | {"y": X}, **options).step == 3 + 4
