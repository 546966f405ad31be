"""Weights for examples, and soft labels."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import fnets
from fnets import models, tasks
from fnets.fitting import prepare
from tests.models.family_cases import write
from tests.training.tiny import Net, assert_same_weights, examples, fit


def weighted(pairs, weights):
    rows = [{"text": text, "label": label, "n": n} for (text, label), n in zip(pairs, weights, strict=True)]
    return fnets.read(rows, weight="n")


@pytest.mark.parametrize("devices", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_weight_counts_like_so_many_copies(devices):
    pairs, copies = examples(12), [1, 3, 0, 2] * 3
    options = {"optimizer": optax.sgd(0.3), "batch_size": 64, "tokenizer": fit(epochs=1).tokenizer}
    repeated = fit(data=[pair for pair, n in zip(pairs, copies, strict=True) for _ in range(n)], **options)
    found = fit(data=weighted(pairs, [100 * n for n in copies]), devices=devices, **options)
    assert_same_weights(found, repeated, 1e-5)


def test_each_token_has_the_weight_of_its_example():
    sentences = [(["a", "b"], ["O", "B-X"]), ([], []), (["b", "a", "a"], ["B-X", "O", "O"])]

    class PerWord(Net):
        @nn.compact
        def __call__(self, words):
            rows = fnets.layers.Embedding(self.vocab_size, self.classes)(words)
            return fnets.ops.sequence_pool(rows, "sum")

    def losses(data):
        plan = prepare(PerWord(), data, "tag", min_count=1)
        return jax.jit(plan.loss)(plan.initial_state().params, plan.examples.batch, jax.random.key(0))[0]

    plain, found = losses(sentences), losses(weighted(sentences, [1, 3, 2]))
    np.testing.assert_allclose(found.values[:5], plain.values[:5] * np.float32([0.5, 0.5, 1, 1, 1]), rtol=1e-6)


def test_an_example_of_weight_0_leaves_no_trace():
    plan = prepare(Net(), weighted([*examples(), *[("secret", "odd")] * 2], [1] * 48 + [0, 0]))
    assert plan.examples.task.labels == ["neg", "pos"] and "secret" not in plan.examples.tokenizer.vocabulary


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ([0, 0], {}, "Every example has the weight 0"),
        ([1, -1], {}, "The weight in row 1 is -1"),
        ([1, None], {}, "The weight in row 1"),
        ([1, 2], {"shuffle_buffer": 5}, "would lose their weights"),
    ],
)
def test_bad_weights_are_named(weights, options, message):
    with pytest.raises(ValueError, match=message):
        prepare(Net(), weighted(examples(2), weights), **options)


def test_a_checkpoint_knows_other_weights_and_other_soft_labels(tmp_path):
    def identity(data):
        return prepare(Net(), data, checkpoints=fnets.training.Checkpoints(tmp_path), min_count=1).identity["data"]

    soft = [[("a", {"x": p, "y": 1 - p}), ("b", {"y": 1})] for p in (0.6, 0.7)]
    assert len({identity(data) for data in (*soft, *(weighted(examples(2), [1, n]) for n in (1, 2)))}) == 4


def test_the_linear_probe_follows_the_weights(tmp_path):
    data = weighted([("a good film", "x"), ("a good film", "y"), ("bad", "x"), ("bad", "y")], [3, 1, 1, 3])
    encoder = models.Encoder.from_pretrained(write(tmp_path, "bert"), head_only=True)
    model = fit(encoder, data, optimizer=optax.sgd(0.0), epochs=1)
    np.testing.assert_allclose(model.probabilities(["a good film", "bad"])[:, 0], [0.75, 0.25], atol=0.01)


@pytest.mark.parametrize("class_weights", [None, {"a": 3}])
@pytest.mark.parametrize("margin", [None, 4.0])
@pytest.mark.parametrize(
    ("kind", "labels"), [(tasks.Classify, "ab"), (tasks.Classify, "abc"), (tasks.Multilabel, "ab")]
)
def test_a_soft_label_has_the_mean_loss_of_its_hard_labels(kind, labels, margin, class_weights):
    task = kind(list(labels))
    hard = fnets.read([("x", "a"), ("x", "b")], task=kind)
    task = task.with_hinge_loss(margin) if margin else task
    task = task.weighted(class_weights, hard) if class_weights else task
    soft = fnets.read([("x", {"a": 0.3, "b": 0.7})] * 2, task=kind)
    logits = np.float32([[0.5, -1, 2][: len(labels)]] * 2)
    found, each = jax.jit(lambda *both: [task.loss(logits, x) for x in both])(task.targets(soft), task.targets(hard))
    np.testing.assert_allclose(found, np.dot([0.3, 0.7], each), rtol=1e-5)


@pytest.mark.parametrize("net", [Net(), pytest.param(models.Ngram(), marks=pytest.mark.slow)])
def test_the_probabilities_of_soft_labels_are_learned(net):
    shares = {"dull": {"neg": 0.7, "pos": 0.2, "odd": 0.1}, "fine": {"neg": 0.1, "pos": 0.8, "odd": 0.1}}
    data = list(shares.items()) * 40
    model = fnets.fit(net, data, epochs=30, learning_rate=0.1, valid_fraction=0.25, devices=1, progress=False)
    expected = [[own[label] for label in model.labels] for own in shares.values()]
    np.testing.assert_allclose(model.probabilities(list(shares)), expected, atol=0.03)
    with pytest.warns(UserWarning, match="also occur in the training data"):
        report = fnets.evaluate(model, data)
    assert report.accuracy == 1
    assert report.loss == pytest.approx(-(expected * np.log(expected)).sum(1).mean(), abs=0.01)


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ({"a": 0.3, "b": None}, "in row 0 add up to 0.3.*task='multilabel'"),
        ({"a": float("nan"), "b": 0.3}, "label in row 0 .* a number from 0 to 1"),
        ({"a": "0.7", "b": "0.3"}, "label in row 0 .* a number from 0 to 1"),
    ],
)
def test_one_bad_soft_label_is_named(label, message):
    with pytest.raises(ValueError, match=message):
        fnets.read([("x", label), *[("y", {"a": 0.6, "b": 0.4})] * 3])


def test_a_tie_does_not_depend_on_the_order_of_the_keys():
    assert fnets.read([("x", {"a": 0.5, "b": 0.5}), ("y", {"b": 0.5, "a": 0.5})]).labels == ["a", "a"]
