import dataclasses
import inspect
import threading
import tracemalloc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets import layers, ops
from fnets.data._reading import stream_examples
from fnets.fitting import Settings, _streams, prepare
from fnets.fitting._examples import hold_out
from fnets.recipes import EncodedExamples, Recipe
from fnets.training import Batches
from fnets.training._step import Stepper
from tests.training.tiny import Net, assert_same_weights, examples, fit

TAGGED = [(["Ann", "sang"], ["B-PER", "O"]), (["sang"], ["O"])]


@pytest.fixture(scope="module")
def trained():
    return fit()


def test_it_learns_and_predicts_in_order(trained):
    assert trained.labels == ["neg", "pos"]
    assert trained.predict(["superb warm", "dull and flat"] * 5) == ["pos", "neg"] * 5
    assert trained.history[1]["loss"] < trained.history[0]["loss"]
    assert trained.probabilities([""]).sum() == pytest.approx(1)
    assert trained.predict([]) == [] and trained.probabilities([]).shape == (0, 2)


@pytest.mark.slow
def test_the_seed_fixes_the_run_dropout_included():
    first, again, other = (fit(Net(dropout=0.5), seed=seed, devices=2) for seed in (0, 0, 1))
    assert_same_weights(first, again)
    assert not np.allclose(first.params["fc1"]["w"], other.params["fc1"]["w"])


@pytest.mark.parametrize(("count", "devices"), [(9, 4), (48, 3)])
def test_many_devices_train_as_one_does(count, devices):
    """With 9 examples, the second step has one example for four devices."""
    one, many = (fit(data=examples(count), devices=n) for n in (1, devices))
    assert_same_weights(many, one, 1e-4)
    assert [record["loss"] for record in many.history] == pytest.approx(
        [record["loss"] for record in one.history], 1e-4
    )


def test_the_epochs_scores_weigh_batches_by_their_size():
    data = examples(9)
    model = fit(data=data, optimizer=optax.sgd(0.0), epochs=1)
    with pytest.warns(UserWarning, match="9 of the 9 evaluated texts also occur in the training data"):
        report = fnets.evaluate(model, data)
    assert model.history[0]["loss"] == pytest.approx(report.loss, 1e-5)
    assert model.history[0]["accuracy"] == pytest.approx(report.accuracy)


@pytest.mark.parametrize("devices", [1, 2])
def test_accumulating_equals_a_larger_batch(trained, devices):
    assert_same_weights(fit(batch_size=4, accumulate=2, devices=devices), trained, 1e-4)


@pytest.mark.slow
def test_a_step_equals_plain_optax_with_clipping():
    optimizer, data = optax.sgd(0.5), examples(8)
    start = fit(data=data, optimizer=optax.sgd(0.0), epochs=1)
    ids, labels = start.tokenizer.encode([text for text, _ in data]), np.repeat([0, 1], 4).astype(np.int32)

    def loss(params):
        return optax.softmax_cross_entropy_with_integer_labels(
            start.module.apply({"params": params}, ids), labels
        ).mean()

    grads = jax.jit(jax.grad(loss))(start.params)
    scale = 0.01 / optax.tree.norm(grads)
    assert scale < 1
    start.params = jax.tree.map(lambda p, g: p - 0.5 * scale * g, start.params, grads)
    assert_same_weights(fit(data=data, optimizer=optimizer, epochs=1, clip=0.01), start, 1e-6)


@pytest.mark.thinned
@pytest.mark.parametrize("optimizer", [optax.sgd(0.1), optax.adagrad(0.1)], ids=["sgd", "adagrad"])
def test_sparse_updates_equal_dense_ones(optimizer):
    dense = fit(optimizer=optimizer, sparse=False)
    assert_same_weights(fit(optimizer=optimizer, sparse=True, devices=2), dense, 1e-5)


class Tied(Net):
    @nn.compact
    def __call__(self, words, train=False):
        embed = layers.Embedding(self.vocab_size, 4, name="embed")
        return ops.sequence_pool(embed(words), "sum") @ embed.variables["params"]["w"][: self.classes].T


@pytest.mark.parametrize(
    ("module", "optimizer", "reason"),
    [
        (Net(), optax.adafactor(0.1, min_dim_size_to_factor=2), "not shaped like the table"),
        (Net(), optax.MultiSteps(optax.sgd(0.1), 8), "later step"),
        (Tied(), optax.sgd(0.1), "tied weights"),
    ],
)
def test_sparse_updates_are_refused_where_they_would_go_wrong(module, optimizer, reason):
    with pytest.raises(ValueError, match=f"'embed.w' cannot be updated row by row.*{reason}"):
        fit(module, optimizer=optimizer, sparse=True)


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("module", "optimizer"), [(Net(), optax.lamb(0.1)), (Net(), optax.contrib.muon(0.1)), (Tied(), optax.adam(0.1))]
)
def test_by_default_those_train_densely(module, optimizer):
    assert_same_weights(fit(module, optimizer=optimizer), fit(module, optimizer=optimizer, sparse=False))


class Padded(nn.Module):
    @nn.compact
    def __call__(self, words):
        x = layers.Embedding(5, 4, padding_idx=0, name="embed")(words)
        return layers.Dense(2)(ops.sequence_pool(x, "average"))


@pytest.mark.parametrize("sparse", [False, True])
def test_the_padding_vector_stays_zero(sparse):
    data = [([0] * 250 + [n + 1], str(n % 2)) for n in range(4)]
    table = fit(Padded(), data, optimizer=optax.adamw(0.1), sparse=sparse).params["embed"]["w"]
    assert not table[0].any() and table[1:].all()


def test_frozen_parameters_stay(trained):
    further = fit(start_from=trained, frozen="embed", optimizer=optax.adamw(0.1))
    assert np.array_equal(further.params["embed"]["w"], trained.params["embed"]["w"])
    assert not np.allclose(further.params["fc1"]["w"], trained.params["fc1"]["w"])


def test_mixed_precision_keeps_float32_weights(trained):
    mixed = fit(mixed_precision=True)
    assert {leaf.dtype for leaf in jax.tree.leaves(mixed.params)} == {np.dtype(np.float32)}
    assert 0 < abs(mixed.history[1]["loss"] - trained.history[1]["loss"]) < 0.02


def test_the_best_epoch_is_kept_and_patience_stops_the_run():
    contrary = [(text, {"neg": "pos", "pos": "neg"}[label]) for text, label in examples(8, seed=1)]
    seen = []
    model = fit(valid=contrary, valid_fraction=None, epochs=9, patience=2, on_epoch=seen.append)
    assert [len(one.history) for one in seen] == [1, 2, 3] and model.best_epoch == 1
    assert_same_weights(model, seen[0])
    assert not np.allclose(model.params["fc1"]["w"], seen[2].params["fc1"]["w"])


def test_the_validation_split_is_shuffled_and_stratified():
    strata = np.repeat([0, 1, 2], [900, 99, 1])
    train, valid = hold_out(strata, 0.1, seed=0)
    assert sorted([*train, *valid]) == list(range(1000))
    assert np.bincount(strata[valid], minlength=3).tolist() == [90, 10, 0]
    assert np.ptp(valid[:90]) > 700 and not np.array_equal(valid, hold_out(strata, 0.1, seed=1)[1])


def test_validation_texts_stay_out_of_the_vocabulary():
    assert sum(word.startswith("n0x") for word in fit(valid_fraction=0.25, min_count=1).tokenizer.vocabulary) == 36


@pytest.mark.slow
def test_class_weights_move_the_answer():
    data = [("the film", "common")] * 14 + [("the film", "rare")] * 2
    options = {"data": data, "epochs": 150, "batch_size": 16}
    assert fit(**options).probabilities(["the film"])[0, 1] == pytest.approx(2 / 16, abs=0.01)
    assert fit(**options, class_weights="balanced").probabilities(["the film"])[0, 1] == pytest.approx(0.5, abs=0.01)


def test_several_labels_for_a_text():
    data = [("red round", ["red", "round"]), ("red", ["red"]), ("round", ["round"]), ("plain", [])] * 8
    model = fit(data=data, epochs=15)
    assert model.predict(["round red", "round", "plain"]) == [["red", "round"], ["round"], []]
    report = fnets.evaluate(model, [("round red", ["red"]), ("red red", ["red"])])
    assert (report.accuracy, report.recall, report.precision) == (0.5, 1, pytest.approx(2 / 3))


def test_word_vectors_start_the_embedding(tmp_path):
    (tmp_path / "vectors.txt").write_text("film 1 2 3\nunseen 4 5 6\n")
    model = fit(vectors=tmp_path / "vectors.txt", frozen="embed")
    assert model.params["embed"]["w"][model.tokenizer.vocabulary.index("film")].tolist() == [1, 2, 3]


def test_a_vocabulary_file_fixes_the_ids(tmp_path):
    (tmp_path / "words.txt").write_text("dull\nfine\n")
    assert fit(tokenizer=tmp_path / "words.txt").tokenizer.vocabulary == ["dull", "fine", "<unk>"]


def test_batches_fill_a_token_budget():
    ids = fnets.Ragged.from_sequences([[1] * n for n in (3, 30, 0, 5, 4, 2, 6, 1)])
    batches = Batches({"ids": ids}, batch_tokens=10).plan(0)
    assert sorted(np.concatenate(batches)) == list(range(8)) and len(batches) <= 5
    assert all(len(which) == 1 or ids.lengths[which].sum() <= 10 for which in batches)
    assert fit(batch_tokens=70).predict(["superb warm", "dull flat"]) == ["pos", "neg"]


def test_an_endless_stream_trains_through_a_buffer():
    def stream():
        while True:
            yield from examples()

    model = fit(data=stream(), shuffle_buffer=48, steps_per_epoch=10, valid_fraction=0.2)
    assert len(model.history) == 2 and model.predict(["superb warm", "dull flat"]) == ["pos", "neg"]


def test_a_stream_gives_each_example_once_in_each_pass(monkeypatch):
    monkeypatch.setattr(_streams, "_BLOCK", 7)
    records, settings = [([n], "ab"[n % 2]) for n in range(23)], Settings(batch_size=5, shuffle_buffer=6)
    head, task = fnets.read(records[:6]), fnets.tasks.Classify("ab")
    known = EncodedExamples(task, {"ids": fnets.inputs.Ids()}, head, {}, np.delete(np.arange(6), 4), None, 2)

    def one_pass(number):
        batches = _streams.stream_batches(known, iter([stream_examples(records)]), settings, number)
        return [np.concatenate(batch["inputs"].to_list()).tolist() for batch in batches]

    assert list(map(len, one_pass(1))) == [5, 5, 5, 5, 2]
    assert sorted(np.concatenate(one_pass(1))) == [n for n in range(23) if n != 4]
    assert one_pass(0) != one_pass(1) == one_pass(1)


def test_a_readers_error_reaches_the_caller_and_no_thread_stays():
    def stream():
        yield from examples() * 3
        raise OSError("the disk has gone")

    before = set(threading.enumerate())
    with pytest.raises(OSError, match="the disk has gone"):
        fit(data=stream(), shuffle_buffer=48, epochs=1)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(("schedule", "expected"), [("linear", [0.5, 1, 0.75]), ("cosine", [0.5, 1, 0.853553])])
def test_schedules(schedule, expected):
    settings = Settings(optimizer=lambda rate: rate, learning_rate=1.0, schedule=schedule, warmup=0.2)
    scheduled = settings.build_optimizer(10)
    rate = scheduled.with_numbers(scheduled.numbers)
    with jax.numpy_dtype_promotion("standard"):
        assert [float(rate(step)) for step in (0, 2, 4, 10)] == pytest.approx([*expected, 0], abs=1e-5)


def test_the_settings_are_those_that_took_effect_and_can_be_given_again():
    model = fit(batch_tokens=70, valid_fraction=0.2)
    assert_same_weights(fnets.fit(Net(), examples(), **model.settings, devices=1, progress=False), model)
    assert not {"schedule", "warmup"} & set(Settings(learning_rate=optax.constant_schedule(1)).to_dict())


def test_frozen_adds_to_what_the_recipe_freezes():
    recipe = type("Freezing", (Recipe,), {"defaults": lambda self, data, task: {"frozen": "embed"}})(Net())
    assert prepare(recipe, examples(), frozen="fc1.b").settings.frozen == ("embed", "fc1.b")


@pytest.mark.slow
def test_the_table_holds_the_validation_ids_or_has_the_size_asked_for():
    data = [([0, 1], "a"), ([2], "b")]
    assert fit(data=data, valid=[([7], "a")], valid_fraction=None).module.vocab_size == 8
    large = fit(data=data, vocab_size=20)
    assert len(large.params["embed"]["w"]) == 20 and len(large.predict([[19]])) == 1
    assert fit(data=data, start_from=large).module.vocab_size == 20


def test_a_stream_that_ends_early_gives_the_model_so_far():
    with pytest.warns(UserWarning, match="ran out in epoch 2 of 5"):
        model = fit(data=iter(examples()), shuffle_buffer=48, steps_per_epoch=3, epochs=5)
    assert len(model.history) == 2 and model.predict(["superb warm", "dull flat"]) == ["pos", "neg"]


def test_a_streams_rows_with_no_label_change_nothing():
    options = {"shuffle_buffer": 48, "epochs": 1, "valid_fraction": 0.2}
    with pytest.warns(UserWarning, match="no label; the first is row 0"):
        assert_same_weights(fit(data=[("a", None), *examples()], **options), fit(data=examples(), **options))


class Started(Recipe):
    def initialize(self, shapes, examples):
        return shapes | {"embed": {"w": np.full(shapes["embed"]["w"].shape, len(examples.rows), np.float32)}}


def test_what_a_recipe_leaves_open_is_drawn():
    started, plain = (prepare(module, examples()).initial_state().params for module in (Started(Net()), Net()))
    assert (started["embed"]["w"] == 48).all() and np.array_equal(started["fc1"]["w"], plain["fc1"]["w"])
    with pytest.raises(TypeError, match="'initialize' returned None"):
        fit(type("Forgetful", (Recipe,), {"initialize": lambda *_: None})(Net()))


def test_the_arrays_that_a_run_starts_from_stay_valid(trained):
    held = jax.tree.map(jnp.array, trained.params)
    fit(start_from=dataclasses.replace(trained, params=held))
    fit(type("Given", (Recipe,), {"initialize": lambda *_: held})(Net()))
    jax.tree.map(np.testing.assert_array_equal, held, trained.params)


@pytest.mark.slow
def test_a_drawn_table_is_not_copied_to_the_host():
    tracemalloc.start()
    try:
        table = fit(Net(embedding=512), [([0, 29_999], "neg"), ([1], "pos")], epochs=1).params["embed"]["w"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert table.shape == (30_000, 512) and peak < table.nbytes / 2


class Scaled(Net):
    @nn.compact
    def __call__(self, words):
        return super().__call__(words) * self.param("scale", lambda key: 1.0)


def test_a_parameter_that_starts_as_a_python_number_is_an_ordinary_array(monkeypatch):
    starts, start = [], Stepper.start

    def noting(self, carry, *arguments, **options):
        starts.append(jax.typeof(carry.params["scale"]))
        return start(self, carry, *arguments, **options)

    monkeypatch.setattr(Stepper, "start", noting)
    assert fit(Scaled(), epochs=1).params["scale"] != 1
    assert {(one.dtype.name, one.weak_type) for one in starts} == {("float32", False)}


class Unpooled(Net):
    @nn.compact
    def __call__(self, words):
        return layers.Embedding(self.vocab_size, 2)(words)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": [("a", "x"), ("b", "x")]}, "only one label, 'x'"),
        ({"valid": [("a", "pos"), ("b", "odd")], "valid_fraction": None}, "label 'odd' at row 1"),
        ({"module": Net(classes=2), "data": [("a", "0"), ("b", "1"), ("c", "2")] * 2}, "label '2' at row 2.*2 classes"),
        ({"module": Net(vocab_size=3), "data": [([0], "a"), ([1, 9], "b")]}, "id 9 in sequence 1.*3 rows"),
        ({"module": Net(vocab_size=3), "data": [([0], "a"), ([1, 3], "b")]}, "id 3 in sequence 1.*3 rows"),
        ({"module": Padded(), "data": [([0], "a")] * 20 + [([1, 7], "b")]}, "id 7 in sequence 20.*'embed' of 5 rows"),
        ({"module": Unpooled()}, "Pool over the tokens"),
        ({"module": Net}, "not its class"),
        ({"module": "sentence-transformers/all-MiniLM-L6-v2"}, r"Encoder.from_pretrained\('sentence-transformers/all-"),
        ({"data": [("", "a"), (" ", "b")] * 150}, "nothing to learn from. Check"),
        ({"data": [([], "a"), ([], "b")] * 9}, "No example.* has a word"),
        ({"module": fnets.models.BOW(), "data": [(",", "a"), ("...", "b")] * 9}, "nothing to learn from. Check"),
        ({"module": fnets.models.Ngram(), "data": TAGGED}, "a tag for each word.*Tagger"),
        ({"task": "regres"}, "no task 'regres'.*The names are: classify"),
        ({"epochs": 0}, "epochs must be a whole number"),
        ({"optimizer": optax.sgd(1), "learning_rate": 1}, "already has its learning rate"),
        ({"learning_rate": optax.constant_schedule(1), "warmup": 0.1}, "warmup cannot apply to a learning_rate that"),
        ({"shuffle_buffer": 48, "schedule": "linear"}, "schedule cannot apply to a stream of unknown length"),
        ({"data": [([0], "a"), ([1, 3], "b")], "vocab_size": 3}, "id 3 in sequence 1.*3 rows.*vocab_size of 4 or more"),
        ({"data": [*examples(), ("a", "odd"), *examples()], "shuffle_buffer": 40}, "label 'odd' at row 48 "),
        ({"frozen": "embd"}, "no such parameter"),
        ({"class_weights": {"poss": 2}}, "'poss'"),
        ({"patience": 2}, "patience needs validation"),
        ({"devices": 5}, "restart the kernel"),
    ],
)
@pytest.mark.filterwarnings("ignore:Every text in the data is empty")
def test_mistakes_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**options)


def dropping(flag, in_training):
    def __call__(self, words, **flags):
        return Net(self.vocab_size, self.classes, dropout=0.5, name="net")(words, flags[flag] == in_training)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    __call__.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in ("self", "words", flag)])
    return type("Flagged", (Net,), {"__call__": nn.compact(__call__)})()


class FlagAsField(Net):
    deterministic: bool = True

    @nn.compact
    def __call__(self, words):
        return Net(self.vocab_size, self.classes, dropout=0.5, name="net")(words, not self.deterministic)


@pytest.mark.thinned
@pytest.mark.parametrize(
    "module",
    [dropping("training", True), dropping("is_training", True), dropping("deterministic", False), FlagAsField()],
)
def test_the_usual_names_of_the_training_flag_are_passed(module):
    model, expected = fit(module), fit(dropping("train", True))
    assert_same_weights(model, expected)
    np.testing.assert_array_equal(model.probabilities(["a fine film"]), expected.probabilities(["a fine film"]))


@pytest.mark.parametrize(
    "drop", [lambda x, on: layers.Dropout(0.5)(x, train=on), lambda x, on: nn.Dropout(0.5)(x, deterministic=not on)]
)
def test_dropout_that_no_flag_reaches_is_reported(drop):
    class Odd(Net):
        @nn.compact
        def __call__(self, words, learning=False):
            return drop(Net(self.vocab_size, self.classes)(words), learning)

    with pytest.warns(UserWarning, match="trains without dropout.*argument 'train'"):
        fit(Odd(), epochs=1)


@pytest.mark.slow
def test_with_several_labels_balancing_weighs_each_against_its_own_negatives():
    data = [("film", ["common"])] * 8 + [("film", ["common", "rare"])] * 2 + [("film", [])] * 6
    options = {"data": data, "epochs": 150, "batch_size": 16}
    for weights, expected in [(None, [10 / 16, 2 / 16]), ("balanced", [0.5, 0.5]), ({"rare": 3}, [10 / 16, 6 / 20])]:
        assert fit(**options, class_weights=weights).probabilities(["film"])[0] == pytest.approx(expected, abs=0.01)


def test_nothing_is_chosen_or_calibrated_on_a_handful():
    default = fit(data=examples(16), valid_fraction=None)
    assert default.settings["valid_fraction"] == 0 and "valid_loss" not in default.history[0]
    contrary = [(text, {"neg": "pos", "pos": "neg"}[label]) for text, label in examples(2, seed=1)]
    given = fit(data=examples(16), valid=contrary, valid_fraction=None)
    assert (given.temperature, given.best_epoch) == (1, None) and given.history[0]["valid_loss"] > 0
    assert_same_weights(given, default)


def test_a_trained_model_gains_a_label_by_training(trained):
    assert fit(data=[*examples(), ("a", "odd")], start_from=trained, epochs=1).labels == [*trained.labels, "odd"]


def test_one_device_binds_scoring_too(trained):
    trained.predict(["fine film " * 50] * 400)
    assert list(trained.backend.weights._copies) == [tuple(jax.devices()[:1])]


class Layer(nn.Module):
    @nn.compact
    def __call__(self, h, _):
        return h + layers.Dense(4, jnp.tanh, name="fc")(h), None


class Scanned(Net):
    @nn.compact
    def __call__(self, words):
        stack = nn.scan(nn.remat(Layer), variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        h, _ = stack(name="stack")(layers.Embedding(self.vocab_size, 4, name="embed")(words), None)
        return layers.Dense(self.classes, name="fc1")(ops.sequence_pool(h, "sum"))


@pytest.mark.slow
def test_layers_may_be_scanned_and_rematerialised(tmp_path):
    model = fit(Scanned(), sparse=True)
    assert_same_weights(fit(Scanned(), devices=2), model, 1e-4)
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    assert fnets.load(tmp_path / "m").predict(["superb warm", "dull flat"]) == ["pos", "neg"]
