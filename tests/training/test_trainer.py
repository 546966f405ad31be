"""`Trainer` on losses that know nothing of texts or labels."""

import signal
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets import Ragged, Trainer, layers, ops
from fnets.training import Batches, Hook, Validation

RNG = np.random.default_rng(0)
WORDS = [RNG.integers(0, 12, RNG.integers(0, 6)).tolist() for _ in range(40)]
DATA = {
    "words": Ragged.from_sequences(WORDS),
    "age": RNG.normal(size=40).astype(np.float32),
    "y": np.float32([sum(word % 3 for word in words) for words in WORDS]),
}
PARAMS = {"table": RNG.normal(size=(12, 3)).astype(np.float32) / 9, "w": np.ones(3, np.float32), "b": np.float32(0)}
QUIET = {"batch_size": 8, "progress": False}


def part(which):
    return {name: x[np.asarray(which)] for name, x in DATA.items()}


def loss(params, batch):
    pooled = ops.sequence_pool(ops.embedding(batch["words"], params["table"]), "sum")
    return (pooled @ params["w"] + params["b"] * batch["age"] - batch["y"]) ** 2


def noisy(params, batch, key=None):
    return loss(params, batch) * (1.0 if key is None else jax.random.uniform(key, batch["y"].shape))


def train(function=loss, data=DATA, optimizer=None, *, seed=0, devices=1, accumulate=1, **options):
    trainer = Trainer(function, optimizer or optax.adam(0.05), devices=devices, accumulate=accumulate)
    settings = {"progress": False} if "batch_tokens" in options or not isinstance(data, dict) else QUIET
    return trainer.train(trainer.init(PARAMS, seed=seed), data, **settings | options)


def assert_same(found, expected, tolerance=0.0):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance), found, expected)


@pytest.mark.parametrize("devices", [1, 3])
def test_steps_are_those_of_plain_jax_and_optax(devices):
    optimizer = optax.adagrad(0.1)
    trainer = Trainer(lambda p, b: (loss(p, b), b["words"].lengths), optimizer, devices=devices, has_aux=True)
    state, params, moments = trainer.init(PARAMS), PARAMS, optimizer.init(PARAMS)
    for which in (range(7), range(7, 9), range(9, 10)):
        state, result = trainer.step(state, part(which))
        value, grads = jax.value_and_grad(lambda p: loss(p, part(which)).mean())(params)  # noqa: B023
        updates, moments = optimizer.update(grads, moments)
        params = optax.apply_updates(params, updates)
        assert result.loss == pytest.approx(float(value), 1e-5) and result.aux.tolist() == [
            len(WORDS[n]) for n in which
        ]
    assert_same(state.params, params, 1e-5)
    assert state.step == 3


@pytest.mark.thinned
@pytest.mark.parametrize(
    "options", [{"devices": 3}, {"accumulate": 2, "batch_size": 4}, {"devices": 2, "accumulate": 2, "batch_size": 4}]
)
def test_devices_and_accumulation_change_nothing(options):
    assert_same(train(epochs=2, **options).params, train(epochs=2).params, 1e-4)


def test_each_epoch_sees_each_example_once_in_an_order_of_its_own():
    plans = [np.concatenate(Batches(DATA, batch_tokens=20, seed=seed).plan(epoch)) for seed, epoch in np.ndindex(2, 2)]
    assert all(sorted(plan) == list(range(40)) for plan in plans) and len(set(map(tuple, plans))) == 4
    trainer = Trainer(lambda p, b: (loss(p, b), {"age": b["age"]}), optax.sgd(0.0), has_aux=True)
    (record,) = trainer.train(trainer.init(PARAMS), DATA, batch_tokens=20, progress=False).history
    assert (record["loss"], record["age"]) == pytest.approx(
        (float(loss(PARAMS, DATA).mean()), DATA["age"].mean()), 1e-4
    )


@pytest.mark.slow
def test_training_goes_on_from_a_state_which_stays_valid():
    trainer = Trainer(noisy, optax.adam(0.05), devices=1)
    first = trainer.train(trainer.init(PARAMS), DATA, **QUIET)
    for _ in range(2):
        trainer.step(first, DATA)
        assert_same(trainer.train(first, DATA, **QUIET).params, train(noisy, epochs=2).params, 1e-6)
    assert not np.allclose(train(noisy, seed=1).params["w"], first.params["w"])


def test_a_step_takes_the_memory_of_its_state_which_then_says_so():
    trainer = Trainer(loss, optax.sgd(0.1), devices=2)
    state, _ = trainer.step(trainer.init(PARAMS), DATA)
    taken = state.params["w"]
    trainer.step(state, DATA)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        np.array(taken + 1)
    with pytest.raises(RuntimeError, match="Go on with the state that the step returned"):
        trainer.step(state, DATA)


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        ({"y": np.float32([1, np.nan])}, FloatingPointError, "NaN or infinite at step 2"),
        ({"words": Ragged.from_sequences([[1], [12]])}, ValueError, "word id 12 in sequence 1"),
        ({"y": np.float32([1])}, ValueError, "'y' has 1"),
    ],
)
def test_a_step_that_fails_leaves_the_state_as_it_was(bad, error, message):
    trainer = Trainer(loss, optax.adam(0.1), devices=1)
    state, _ = trainer.step(trainer.init(PARAMS), part([0, 1]))
    with pytest.raises(error, match=message):
        trainer.step(state, part([0, 1]) | bad)
    undisturbed, _ = trainer.step(trainer.init(PARAMS), part([0, 1]))
    assert_same(*(trainer.step(one, part([2, 3]))[0].params for one in (state, undisturbed)))


def test_validation_chooses_the_epoch_and_patience_ends_the_run():
    contrary, seen = part(range(9)) | {"y": -DATA["y"][:9]}, []
    state = train(noisy, valid=contrary, epochs=9, patience=2, hooks=[lambda state: seen.append(state.params)])
    assert (state.best_epoch, len(state.history)) == (1, 3)
    assert_same(state.params, seen[0])
    assert state.history[0]["valid_loss"] == pytest.approx(float(loss(seen[0], contrary).mean()), 1e-5)


def test_a_function_may_validate():
    state = train(valid=lambda state: Validation({"bleu": state.step}, [-abs(state.step - 10)]), epochs=3)
    assert state.best_epoch == 2 and [record["valid_bleu"] for record in state.history] == [5, 10, 15]


def test_hooks_run_when_they_are_due_and_can_stop_the_run():
    steps, epochs = [], []
    hooks = [
        Hook(lambda state: steps.append((state.step, state.result.loss > 0)), steps=4),
        Hook(lambda state: epochs.append(len(state.history)), epochs=2),
        Hook(lambda state: state.step == 23, steps=1),
    ]
    assert train(epochs=9, hooks=hooks).step == 23
    assert steps == [(step, True) for step in (4, 8, 12, 16, 20)] and epochs == [2, 4]


def test_streams_in_every_form_train_alike():
    batches = [part(range(start, start + 8)) for start in range(0, 40, 8)]
    expected = train(shuffle=False, epochs=2).params
    for stream, options in [(batches, {}), (lambda _: iter(batches), {}), (iter(batches * 3), {"steps_per_epoch": 5})]:
        assert_same(train(data=stream, epochs=2, **options).params, expected, 1e-6)


class Crash(Exception):
    pass


def crash(_):
    raise Crash


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"devices": 2}, {"batch_tokens": 20}, {"data": [part(range(n, n + 5)) for n in range(0, 40, 5)]}],
    ids=["devices", "tokens", "stream"],
)
def test_a_resumed_run_ends_with_the_same_bits(tmp_path, options):
    options = {"function": noisy, "epochs": 3, "valid": part(range(9)), **options}
    with pytest.raises(Crash):
        train(**options, checkpoints=tmp_path, checkpoint_seconds=0, hooks=[Hook(crash, steps=12)])
    resumed, undisturbed = train(**options, checkpoints=tmp_path), train(**options)
    assert resumed.resumed_from == 11
    assert_same((resumed.params, resumed.optimizer_state), (undisturbed.params, undisturbed.optimizer_state))
    assert [record["loss"] for record in resumed.history] == [record["loss"] for record in undisturbed.history]


def test_the_checkpoints_of_other_data_or_another_optimizer_are_refused(tmp_path):
    train(checkpoints=tmp_path)
    with pytest.raises(ValueError, match="the training data differs"):
        train(data=DATA | {"age": -DATA["age"]}, checkpoints=tmp_path)
    with pytest.raises(ValueError, match="the optimizer or its learning rate differs"):
        train(optimizer=optax.adam(0.5), checkpoints=tmp_path)


def test_sigterm_saves_a_run_whose_stream_has_no_data(tmp_path):
    released, is_training = threading.Event(), threading.Event()

    def stream():
        yield from (part(range(8)), part(range(8, 16)))
        is_training.wait(60)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        released.wait(60)

    try:
        with pytest.raises(SystemExit) as stop:
            train(data=stream(), checkpoints=tmp_path, hooks=[Hook(lambda _: is_training.set(), steps=2)])
    finally:
        released.set()
    assert stop.value.code == 143 and (tmp_path / "step-000000002.checkpoint").exists()


def test_an_optimizer_that_follows_the_loss_gets_it():
    optimizer = optax.chain(optax.sgd(1e-9), optax.contrib.reduce_on_plateau(factor=0.5, patience=1))
    state = train(optimizer=optimizer, batch_size=40, epochs=4)
    assert optax.tree.get(state.optimizer_state, "scale") == 0.125
    with jax.numpy_dtype_promotion("standard"):
        result = fnets.backward(loss)(PARAMS, DATA)
        assert optax.tree.get(result.apply(optimizer, PARAMS, optimizer.init(PARAMS))[1], "best_value") == result.loss


def linen():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, words):
            return layers.Dense(1)(ops.sequence_pool(layers.Embedding(12, 4)(words), "sum"))[:, 0]

    return Net().init(jax.random.key(0), DATA["words"]), Net().apply


def import_nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind the newest JAX.


def nnx_module():
    nnx = import_nnx()

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.table, self.out = nnx.Param(jnp.zeros((12, 4))), nnx.Linear(4, 1, rngs=rngs)

        def __call__(self, words):
            return self.out(ops.sequence_pool(ops.embedding(words, self.table[...]), "sum"))[:, 0]

    return Net(nnx.Rngs(0)), lambda net, words: net(words)


def nnx_state():
    nnx = import_nnx()
    graph, state = nnx.split(nnx_module()[0])
    return state, lambda state, words: nnx.merge(graph, state)(words)


def equinox():
    eqx = pytest.importorskip("equinox", exc_type=ImportError)

    class Net(eqx.Module):
        table: jax.Array
        mlp: eqx.nn.MLP
        dropout: eqx.nn.Dropout

        def __call__(self, words):
            pooled = ops.sequence_pool(ops.embedding(words, self.table), "sum")
            return jax.vmap(self.mlp)(self.dropout(pooled))

    mlp = eqx.nn.MLP(4, "scalar", 8, 1, key=jax.random.key(0))
    return Net(jnp.zeros((12, 4)), mlp, eqx.nn.Dropout(0.5, inference=True)), lambda net, words: net(words)


@pytest.mark.slow
@pytest.mark.parametrize("make", [linen, nnx_module, nnx_state, equinox])
def test_parameters_come_from_any_library_and_become_a_model(make, tmp_path):
    params, apply = make()
    trainer = Trainer(lambda p, b: (apply(p, b["words"]) - b["y"]) ** 2, optax.adam(0.05), devices=2, sparse=True)
    state = trainer.train(trainer.init(params), DATA, epochs=8, checkpoints=tmp_path, **QUIET)
    assert jax.tree.structure(state.params) == jax.tree.structure(params)
    assert state.history[-1]["loss"] < state.history[0]["loss"] / 5

    def logits(params, words):
        return apply(params, words)[:, None] * jnp.float32([[0, 1]])

    model = fnets.Model.from_module(logits, state.params, inputs=fnets.inputs.Ids(12), task="classify", labels="ab")
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    expected = jax.nn.sigmoid(apply(state.params, DATA["words"]))
    np.testing.assert_allclose(fnets.load(tmp_path / "m").probabilities(WORDS)[:, 1], expected, atol=1e-5)


def test_a_step_updates_a_table_in_place():
    """The time is in benchmarks/speed.py."""
    trainer, table = Trainer(loss, optax.adam(0.1), devices=1), np.zeros((100_000, 3), np.float32)
    state, _ = trainer.step(trainer.init(PARAMS | {"table": table}), DATA)
    address = state.params["table"].unsafe_buffer_pointer()
    state, _ = trainer.step(state, DATA)
    assert state.params["table"].unsafe_buffer_pointer() == address
    assert not np.asarray(state.params["table"])[12:].any() and np.asarray(state.params["table"])[:12].all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Trainer(loss, optax.adam), "with its rate"),
        (lambda: Trainer(loss, optax.sgd(1)).step(PARAMS, DATA), r"trainer.init\(params\)"),
        (lambda: Trainer(loss, optax.sgd(1), frozen="tabel").init(PARAMS), "Did you mean 'table'"),
        (lambda: train(lambda p, b: loss(p, b).mean()), "Leave out the final mean"),
        (
            lambda: train(lambda p, b: (loss(p, b), b["y"], b["age"])),
            r"returned 3 values.*cost, \(accuracy, prediction",
        ),
        (lambda: train(data=fnets.data.sample("test")), "call fnets.fit"),
        (lambda: train(data=[DATA["words"], DATA["y"]]), "a tuple or a dict"),
        (lambda: train(data=[DATA], batch_size=4), "comes in batches already"),
        (lambda: train(data=[]), "no examples"),
        (lambda: train(patience=1), "patience needs validation"),
        (lambda: train(valid=lambda _: 0.5), "a dict with a 'loss'"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
