"""Where training could hand over a wrong result, it gives the right one or refuses."""

import os
import signal
import threading

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets import Trainer, inputs, layers, ops, tasks
from tests.training.tiny import Net, examples, fit

X = np.linspace(-1, 1, 8, dtype=np.float32)
START = {"w": np.float32(0)}


def line(params, batch):
    return (batch["x"] * params["w"] - batch["y"]) ** 2


def train(data, loss=line, rate=0.1, **options):
    trainer = Trainer(loss, optax.sgd(rate), devices=1, accumulate=options.pop("accumulate", 1))
    return trainer.train(trainer.init(START), data, progress=False, **options)


def reusing_its_buffer(count):
    y = np.zeros(8, np.float32)
    for number in range(count):
        y[:] = number
        yield {"x": X, "y": y}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_stream_may_reuse_its_buffer(accumulate):
    state = train(reusing_its_buffer(10), rate=0.0, valid=reusing_its_buffer(4), accumulate=accumulate)
    assert state.history[0]["loss"] == pytest.approx(np.mean(np.arange(10) ** 2))
    assert state.history[0]["valid_loss"] == pytest.approx(np.mean(np.arange(4) ** 2))


def test_each_step_gets_a_new_key():
    def noisy(params, batch, key):
        return line(params, batch) + jax.random.uniform(key)

    state = train([{"x": X, "y": X}], noisy, rate=0.0, epochs=3)
    assert len({epoch["loss"] for epoch in state.history}) == 3


def test_an_iterator_validates_every_epoch():
    state = train([{"x": X, "y": X}], rate=0.0, valid=reusing_its_buffer(4), epochs=2)
    assert [epoch["valid_loss"] for epoch in state.history] == [3.5, 3.5]


class Mean(nn.Module):
    classes: int | None = None

    @nn.compact
    def __call__(self, frames):
        return layers.Dense(self.classes)(ops.sequence_pool(frames, "mean"))


def series_in_one_buffer(offset=0.0):
    frames = np.zeros((3, 1))
    for number in range(40):
        frames[:] = offset + number % 2
        yield frames, str(number % 2)


@pytest.mark.parametrize("options", [{}, {"shuffle_buffer": 8}])
def test_series_may_come_in_one_buffer_and_lie_far_from_zero(options):
    model = fit(Mean(), series_in_one_buffer(1.7e9), epochs=1, learning_rate=0.5, **options)
    assert model.predict(frames for frames, _ in series_in_one_buffer(1.7e9)) == ["0", "1"] * 20


def test_frames_keep_their_digits():
    frames = [[[1.0, 1.7e9 + n] for n in range(4)]]
    encoded = inputs.Vectors.learn(frames).encode(frames).to_list()[0]
    np.testing.assert_allclose(encoded, [[0, (n - 1.5) / 1.25**0.5] for n in range(4)], atol=1e-6)
    with pytest.raises(ValueError, match="Example 1 .* too large for float32"):
        inputs.Vectors([0.0], [1e-9]).encode([[1.0], [1e35]])


def test_targets_keep_their_digits_in_memory_and_in_an_artifact(tmp_path):
    data = [([[float(n)]], 1.7e9 + n) for n in range(-30, 30)]
    model = fit(Mean(), data, task="regress", epochs=20, learning_rate=0.2, schedule="linear")
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    for one in (model, fnets.load(tmp_path / "m")):
        np.testing.assert_allclose(np.subtract(one.predict([x for x, _ in data]), 1.7e9), range(-30, 30), atol=0.1)
    assert model.task_spec.fields({"value": 1.7e9 + 5.25}) == ["1700000005.25"]


def test_a_batch_that_float32_would_spoil_is_refused_and_an_ordinary_one_is_not():
    with pytest.raises(ValueError, match="member 'y' holds numbers from 1700000000.0.*Subtract an offset"):
        train({"x": X, "y": 1.7e9 + 5.0 * np.arange(8)})
    assert train({"x": X, "y": np.linspace(100, 101, 8)}).step == 1


@pytest.mark.parametrize(("as_stream", "place"), [(False, "example 5 "), (True, "example 5 of batch 1 ")])
def test_a_validation_loss_of_nan_names_its_example_and_the_epoch_is_kept(as_stream, place, tmp_path):
    good, bad = {"x": X, "y": X}, {"x": X, "y": np.where(np.arange(8) == 5, np.nan, X)}
    with pytest.raises(FloatingPointError, match=f"validation loss is NaN for {place}"):
        train([good] * 3, valid=[good, bad] if as_stream else bad, checkpoints=tmp_path)
    assert train([good] * 3, valid=good, checkpoints=tmp_path).resumed_from == 3


def test_neither_nan_nor_an_infinite_loss_is_the_best_epoch():
    with pytest.raises(FloatingPointError, match="Validation gave NaN after epoch 1"):
        train([{"x": X, "y": X}], valid=lambda state: {"loss": np.nan})
    assert train([{"x": X, "y": X}], valid=lambda state: {"loss": np.inf}).best_epoch is None


def test_sigterm_saves_and_exits_while_a_validation_stream_has_no_data(tmp_path):
    released = threading.Event()

    def starved():
        os.kill(os.getpid(), signal.SIGTERM)
        released.wait(60)
        yield {"x": X, "y": X}

    data = [{"x": X, "y": X}] * 3
    with pytest.raises(SystemExit, match="143"):
        train(data, valid=starved(), checkpoints=tmp_path)
    released.set()
    resumed = train(data, valid=data, checkpoints=tmp_path)
    assert (resumed.resumed_from, resumed.history[0]["valid_loss"]) == (
        3,
        train(data, valid=data).history[0]["valid_loss"],
    )


def searched(params, batch):
    def step(state, tokens):
        return state, jnp.stack([params["w"] + state, state], 1)

    return ops.sequence_pool(ops.greedy_search(step, batch["x"], start=1, end=0, max_length=2).tokens, "sum") * 1.0


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "loss",
    [
        lambda params, batch: batch["x"] ** 2,
        lambda params, batch: jax.jit(jax.lax.stop_gradient)(batch["x"] * params["w"]),
        lambda params, batch: jnp.where(batch["x"] > params["w"], 1.0, 0.0),
        searched,
    ],
    ids=["unused", "stopped", "compared", "searched"],
)
def test_a_loss_that_no_parameter_reaches_is_refused(loss):
    with pytest.raises(ValueError, match="No parameter that is trained reaches the loss"):
        train({"x": X}, loss)


def test_a_gradient_that_happens_to_be_zero_is_not_refused():
    assert fnets.backward(line)(START, {"x": 0 * X, "y": X})["w@GRAD"] == 0


class SoftTagger(nn.Module):
    vocab_size: int | None = None
    classes: int | None = None

    @nn.compact
    def __call__(self, words):
        x = ops.sequence_pool(layers.Embedding(self.vocab_size, self.classes)(words), "first")
        return x.map(lambda rows: jax.nn.softmax(2 * rows))


def test_a_tagger_that_ends_in_a_softmax_is_refused():
    with pytest.raises(ValueError, match="ends in a softmax"):
        fit(SoftTagger(), [{"words": ["a", "b"], "tags": ["O", "B-X"]}] * 4)


@pytest.mark.parametrize(
    "softmax",
    [
        jax.nn.softmax,
        jax.checkpoint(jax.nn.softmax),
        lambda x: jnp.exp(x) / jnp.exp(x).sum(),
        lambda x: jnp.exp(x) / (jnp.exp(x).sum() + 1e-9),
    ],
    ids=["plain", "checkpoint", "one sum", "one sum and an epsilon"],
)
def test_weights_from_another_loop_are_refused_if_their_net_ends_in_a_softmax(softmax):
    def net(params, x):
        return softmax(x @ params)

    parts = {"inputs": inputs.Number(), "task": "classify", "labels": "ab"}
    with pytest.raises(ValueError, match="ends in a softmax"):
        fnets.Model.from_module(net, np.ones((1, 2), np.float32), **parts).predict([1.0])


def softmax_of_tokens(logits, batch):
    tokens = ops.sequence_expand_as(logits, batch["tags"])
    return ops.cross_entropy(tokens.map(jax.nn.softmax), batch["tags"])


def gradients_of(loss_of_logits):
    batch = {"x": X[:3, None], "label": np.array([0, 1, 1]), "tags": fnets.Ragged.from_sequences([[0, 1], [], [1]])}
    params = np.float32([[1, -1]])
    return fnets.backward(lambda params, batch: loss_of_logits(batch["x"] @ params, batch))(params, batch)


@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, batch: ops.cross_entropy(jax.nn.softmax(logits), batch["label"]),
        lambda logits, batch: ops.cross_entropy(jax.jit(jax.nn.softmax)(logits), batch["label"]),
        lambda logits, batch: jax.jit(ops.cross_entropy)(jax.nn.softmax(logits), batch["label"]),
        softmax_of_tokens,
    ],
    ids=["plain", "softmax in jit", "loss in jit", "tokens"],
)
def test_a_loss_that_takes_the_cross_entropy_of_a_softmax_is_refused(loss):
    with pytest.raises(ValueError, match="gives the result of a softmax to ops.cross_entropy"):
        gradients_of(loss)


@pytest.mark.parametrize(
    "last",
    [jax.nn.log_softmax, jax.nn.sigmoid, lambda x: jnp.exp(x) / 0.5, lambda x: jnp.log(jax.nn.softmax(x))],
    ids=["log_softmax", "sigmoid", "a kernel with a temperature", "log of softmax"],
)
def test_other_last_steps_give_logits(last):
    result = gradients_of(lambda logits, batch: ops.cross_entropy(last(logits), batch["label"]))
    logits = last(X[:3, None] @ np.float32([[1, -1]]))
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, np.array([0, 1, 1])).mean()
    assert float(result.loss) == pytest.approx(float(expected), rel=1e-5)


def test_a_validation_example_whose_scores_are_nan_is_named():
    class Root(nn.Module):
        @nn.compact
        def __call__(self, x):
            return layers.Dense(2)(jax.numpy.sqrt(x + 2))

    data = [(1.0, "a"), (2.0, "b")] * 4
    with pytest.raises(ValueError, match="validation example at row 1"):
        fit(Root(), data, inputs="number", valid=[(1.5, "a"), (-99.0, "b")], valid_fraction=None)


def test_a_tagger_goes_on_only_with_examples_of_each_type_of_span():
    def sentence(*tags):
        return fnets.read([{"words": ["w"] * len(tags), "tags": list(tags)}])

    task = tasks.Tag(["O", "B-LOC", "I-LOC"])
    assert task.grown(sentence("O", "B-LOC", "B-PER")).labels[-1] == "B-PER"
    with pytest.raises(ValueError, match="have none of 'B-LOC', 'I-LOC'"):
        task.grown(sentence("O", "B-PER"))


def test_a_threshold_out_of_reach_is_an_error_that_holds_the_model():
    valid = [("fine", "pos"), ("fine", "neg"), ("fine", "neg"), ("dull", "neg")]
    with pytest.raises(ValueError, match="precision of 95.0%.*The best is 33.3%, at a recall of 100.0%") as caught:
        fit(valid=valid, valid_fraction=None, threshold="precision=0.95")
    assert (caught.value.model.thresholds, caught.value.model.predict(["dull", "fine"])) == ({}, ["neg", "pos"])


def test_start_from_keeps_thresholds_the_least_confidence_and_the_temperature():
    first = fit(valid=examples(12, seed=1), valid_fraction=None).with_threshold(0.3).with_min_confidence(0.6)
    for options, expected in (({}, 0.3), ({"threshold": 0.4}, 0.4)):
        second = fit(start_from=first, epochs=1, **options)
        assert (second.thresholds, second.task_spec.min_confidence) == ({"pos": expected}, 0.6)
        assert second.temperature == first.temperature != 1


def test_a_new_label_gets_a_threshold_only_where_all_labels_have_one():
    data = fnets.read([("a", "a"), ("b", "b"), ("c", "c")])
    assert tasks.Classify("ab", {"a": 0.7, "b": 0.7}).grown(data).thresholds == {"a": 0.7, "b": 0.7, "c": 0.7}
    assert tasks.Classify("ab", {"b": 0.3}).grown(data).thresholds == {"b": 0.3}


@pytest.mark.parametrize(("labels", "absent"), [("d", "'a', 'b', 'c'"), ("abd", "'c'"), ("a", "'b', 'c'")])
def test_start_from_refuses_examples_that_would_undo_a_label(labels, absent):
    with pytest.raises(ValueError, match=f"have none of {absent}.*Mix in"):
        tasks.Classify("abc").grown(fnets.read([("text", label) for label in labels]))


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        ([(f"q {n % 3}", f"a {n % 3}") for n in range(6)], {"batch_size": 1}, "a batch of one pair"),
        ([(f"q {n % 3}", f"a {n % 3}") for n in range(6)], {"batch_tokens": 2}, "a batch of one pair"),
        ([(f"q {n % 3}", "the one answer") for n in range(6)], {}, "no choice can be wrong"),
        ([("the one question", f"a {n % 3}") for n in range(6)], {}, "no choice can be wrong"),
    ],
)
def test_matching_without_a_wrong_partner_is_refused(pairs, options, message):
    with pytest.raises(ValueError, match=message):
        fit(Net(), pairs, task="match", **options)


def test_a_compiled_function_follows_the_settings_of_each_call():
    def loss(params, batch, key):
        return jax.random.uniform(key, batch["x"].shape) + params["w"]

    gradients, key = fnets.backward(loss), jax.random.key(0)
    for partitionable in (True, False):
        with jax.threefry_partitionable(partitionable):
            expected = float(loss(START, {"x": X}, key).mean())
            assert gradients(START, {"x": X}, key).loss == pytest.approx(expected)


def reading(ref):
    return lambda params, batch: batch["x"] * params["w"] + ref[...]


def test_a_loss_reads_its_own_ref_as_it_is_now():
    refs = [jax.new_ref(jnp.float32(number)) for number in (1, 2)]
    functions = [fnets.backward(reading(ref)) for ref in refs]
    assert [function(START, {"x": X}).loss for function in functions] == [1, 2]
    refs[0][...] = jnp.float32(5)
    assert [function(START, {"x": X}).loss for function in functions] == [5, 2]
    trainer = Trainer(reading(refs[0]), optax.sgd(0.1))
    assert trainer.step(trainer.init(START), {"x": X})[1].loss == 5
    with pytest.raises(ValueError, match="uses a jax.Ref.*one device"):
        fnets.parallel_do(reading(refs[0]), jax.devices()[:2])(START, {"x": X})
