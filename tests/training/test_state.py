"""`State` as a value, the step and the extra state in a loss, and what is never trained."""

import dataclasses
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets import Ragged, Trainer
from fnets.training import Hook

X = np.linspace(-1, 1, 16, dtype=np.float32)
DATA = {"x": X, "y": 3 * X}
PARAMS = {"w": np.float32(0)}
QUIET = {"batch_size": 8, "progress": False}


def line(params, batch):
    return (batch["x"] * params["w"] - batch["y"]) ** 2


def assert_equal(found, expected):
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.fixture(scope="module")
def trainer():
    return Trainer(line, optax.sgd(0.1, momentum=0.5), devices=1)


@pytest.fixture(scope="module")
def trained(trainer):
    return trainer.train(trainer.init(PARAMS, extra={"beta": 0.5}), DATA, epochs=2, **QUIET)


def test_a_state_is_a_frozen_pytree_that_is_mapped_pickled_and_replaced(trainer, trained):
    with pytest.raises(dataclasses.FrozenInstanceError):
        trained.step = 0
    expected = trainer.train(trained, DATA, **QUIET)
    for again in (
        jax.tree.map(np.asarray, trained),
        pickle.loads(pickle.dumps(trained)),
        jax.jit(lambda x: x)(trained),
    ):
        assert again.history == trained.history
        assert_equal(trainer.train(again, DATA, **QUIET), expected)
    replaced = trained.replace(params={"w": 3.0})
    assert trainer.step(replaced, DATA)[1].loss == 0 and trained.params["w"] < 3
    with pytest.raises(TypeError, match="Did you mean 'params'"):
        trained.replace(param=PARAMS)


def test_what_train_gives_stays_valid_even_through_a_step(trainer):
    seen = []
    hook = Hook(lambda state: seen.append((state, float(state.params["w"]), trainer.step(state, DATA))), steps=1)
    state = trainer.train(trainer.init(PARAMS), DATA, epochs=2, hooks=[hook], **QUIET)
    assert [float(kept.params["w"]) for kept, _, _ in seen] == [value for _, value, _ in seen]
    assert_equal(state, trainer.train(trainer.init(PARAMS), DATA, epochs=2, **QUIET))


def test_two_trainers_take_turns_with_each_others_weights():
    def chase(params, batch, *, extra):
        return (params["w"] - extra["w"] - batch["x"]) ** 2

    trainer = Trainer(chase, optax.sgd(0.25), devices=2)
    first, second = (trainer.init({"w": np.float32(start)}) for start in (0, 8))
    for _ in range(2):
        first, _ = trainer.step(first.replace(extra=second.params), DATA)
        second, _ = trainer.step(second.replace(extra=first.params), DATA)
    assert (float(first.params["w"]), float(second.params["w"])) == pytest.approx((5, 5.5))


@pytest.mark.thinned("3")
@pytest.mark.parametrize("options", [{"devices": 1}, {"devices": 3}, {"devices": 2, "accumulate": 2}], ids=str)
def test_after_step_gets_the_new_parameters_and_exact_means(options):
    words = Ragged.from_sequences([[1.0, 2.0], [], [9.0], [4.0], []])
    batch = {"x": X[:5], "y": X[:5], "words": words}

    def loss(params, batch, *, step, extra):
        rows = jnp.stack([batch["x"], batch["x"] * 0 + step.astype(jnp.float32)], 1)
        return line(params, batch) * extra["scale"], {"rows": rows, "tokens": batch["words"]}

    def after_step(extra, params, means):
        return {"scale": extra["scale"] / 2, "count": extra["count"] + 1, "w": params["w"], "means": means}

    trainer = Trainer(loss, optax.sgd(0.1), after_step=after_step, has_aux=True, **options)
    means = {"rows": np.zeros(2, np.float32), "tokens": 0.0}
    state = trainer.init(PARAMS, extra={"scale": 1.0, "count": 0, "w": 0.0, "means": means})
    w = 0
    for scale in (1, 0.5, 0.25):
        state, _ = trainer.step(state, batch)
        w -= 0.1 * scale * 2 * (w - 1) * np.mean(X[:5] ** 2)
    assert state.extra["count"] == 3 and state.extra["w"] == state.params["w"] == pytest.approx(w)
    assert state.extra["means"]["tokens"] == 4
    np.testing.assert_allclose(state.extra["means"]["rows"], [X[:5].mean(), 2], 1e-6)
    with pytest.raises(FloatingPointError):
        trainer.step(state, batch | {"y": X[:5] * np.nan})
    assert state.extra["count"] == 3


def test_extra_state_is_neither_trained_nor_cast_and_comes_from_the_best_epoch():
    def loss(params, batch, *, extra):
        assert params["w"].dtype == jnp.bfloat16 and extra["shift"].dtype == jnp.float32
        return line({"w": params["w"].astype(jnp.float32) + extra["shift"]}, batch)

    def count(extra, params, means):
        return extra | {"steps": extra["steps"] + 1}

    trainer = Trainer(loss, optax.sgd(0.1), after_step=count, mixed_precision=True, devices=1)
    state = trainer.init(PARAMS, extra={"shift": 0.001, "steps": 0})
    state = trainer.train(state, DATA, epochs=3, valid={"x": X, "y": -X}, **QUIET)
    assert (state.best_epoch, state.step, state.extra["steps"]) == (1, 6, 2)
    assert state.extra["shift"] == np.float32(0.001)


def test_a_hook_changes_a_state_by_returning_one(trainer):
    state = trainer.init(PARAMS)
    reset = Hook(lambda state: state.replace(params={"w": 3.0}, optimizer_state=None), steps=3)
    assert trainer.train(state, DATA, epochs=2, hooks=[reset], **QUIET).params["w"] == 3
    with pytest.raises(TypeError, match=r"set 'params.w'.*state.replace"):
        trainer.train(state, DATA, hooks=[lambda state: state.params.update(w=1.0)], **QUIET)
    with pytest.raises(TypeError, match="other names, shapes or dtypes"):
        trainer.train(state, DATA, hooks=[lambda state: state.replace(params={"v": 1.0})], **QUIET)


def test_another_optimizer_needs_a_new_state_of_its_own(trained):
    other = Trainer(line, optax.adam(0.1), devices=1)
    with pytest.raises(ValueError, match=r"state.replace\(optimizer_state=None\)"):
        other.step(trained, DATA)
    assert other.step(trained.replace(optimizer_state=None), DATA)[0].step == trained.step + 1


@pytest.mark.parametrize(
    ("after_step", "extra", "message"),
    [
        (lambda extra, params, means: None, {"a": 0.0}, "with the leaves 'a', but returned none"),
        (lambda extra, params, means: params["w"], 0, "got an int32 array.*returned a float32"),
        (lambda extra, params, means: extra, None, r"init\(params, extra="),
    ],
)
def test_after_step_must_return_what_it_got(after_step, extra, message):
    trainer = Trainer(line, optax.sgd(0.1), after_step=after_step, devices=1)
    with pytest.raises((TypeError, ValueError), match=message):
        trainer.step(trainer.init(PARAMS, extra=extra), DATA)


def test_sharded_parameters_are_refused(trainer):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ("rows",))
    params = {"w": jax.device_put(X, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))}
    for call in (trainer.init, lambda params: fnets.backward(line)(params, DATA)):
        with pytest.raises(ValueError, match="'w' is sharded over 2 devices"):
            call(params)


def test_an_optimizer_that_evaluates_the_loss_itself_is_refused_and_sam_works():
    sam = optax.contrib.sam(optax.sgd(0.5), optax.sgd(0.01))
    trainer = Trainer(line, sam, devices=1)
    assert trainer.train(trainer.init(PARAMS), DATA, epochs=20, **QUIET).params["w"] == pytest.approx(3, 0.01)
    for optimizer in (optax.lbfgs(), optax.contrib.sam(optax.sgd(0.5), optax.sgd(0.01), opaque_mode=True)):
        trainer = Trainer(line, optimizer, devices=1)
        with pytest.raises(TypeError, match="evaluates the loss itself"):
            trainer.step(trainer.init(PARAMS), DATA)


def test_of_linens_variables_only_params_are_trained():
    norm = nn.BatchNorm(use_running_average=True)
    params = {"norm": norm.init(jax.random.key(0), X[:, None]), "w": np.float32(1)}

    def loss(params, batch):
        return line(params, batch | {"x": norm.apply(params["norm"], batch["x"][:, None])[:, 0]})

    trainer = Trainer(loss, optax.adamw(0.1, weight_decay=0.5), devices=1)
    moved = trainer.step(trainer.init(params), DATA)[0].params
    assert_equal(moved["norm"]["batch_stats"], params["norm"]["batch_stats"])
    assert moved["norm"]["params"]["scale"] != 1 and moved["w"] != 1
    assert sorted(fnets.backward(loss)(params, DATA)) == ["norm.params.bias@GRAD", "norm.params.scale@GRAD", "w@GRAD"]


def test_nnx_trains_only_its_params_and_draws_new_masks(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.norm = nnx.BatchNorm(1, use_running_average=True, rngs=rngs)
            self.dropout = nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x):
            return self.dropout(self.norm(x[:, None]))[:, 0]

    def loss(net, batch):
        kept = net(batch["x"])
        return (kept - batch["y"]) ** 2, {"dropped": kept == 0}

    trainer = Trainer(loss, optax.sgd(0.1), has_aux=True, devices=1)
    state, first = trainer.step(trainer.init(Net(nnx.Rngs(0))), DATA)
    state, second = trainer.step(state, DATA)
    assert first.aux["dropped"].any() and (first.aux["dropped"] != second.aux["dropped"]).any()
    assert state.params.norm.var[...] == 1 and state.params.norm.scale[...] != 1
    state = trainer.train(state, DATA, valid=DATA, hooks=[lambda state: state.params(X)], progress=False)
    assert state.history[0]["valid_dropped"] == 0 < state.history[0]["dropped"]
    fnets.export.save_function(lambda net, x: net(x), state.params, tmp_path / "f", inputs={"x": X}, platforms=["cpu"])
    np.testing.assert_allclose(
        fnets.export.load_function(tmp_path / "f")(x=X), state.params.norm(X[:, None])[:, 0], 1e-5
    )
    with pytest.raises(ValueError, match="pass a new key to each call"):
        fnets.backward(loss, has_aux=True)(state.params, DATA)
