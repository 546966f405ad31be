"""`prepare` compiles nothing, and with a `Trainer` it is all of `fit`."""

import contextlib
import json
import types

import jax
import numpy as np
import pytest

import fnets
from fnets import models
from fnets.fitting import prepare
from fnets.recipes import Recipe, recipe_for
from tests.models.family_cases import write
from tests.training.tiny import Net, assert_same_weights, examples, fit

TEXTS = examples()
ROWS = [{"text": text, "size": len(text), "label": label} for text, label in TEXTS]
CASES = {
    "Ngram": (TEXTS, {"threshold": "f1"}),
    "BOW": ([(text, text) for text, _ in TEXTS], {"task": "match"}),
    "CNN": (TEXTS, {"class_weights": "balanced"}),
    "Tagger": ([(text.split(), ["O", *["B-X"] * (len(text.split()) - 1)]) for text, _ in TEXTS], {}),
    "TCN": ([(np.ones((n % 5, 2)) * n, n) for n in range(30)], {"task": "regress"}),
    "Tabular": (ROWS, {"inputs": ["text", "size"]}),
    "Seq2Seq": (TEXTS, {"task": "generate"}),
}


@contextlib.contextmanager
def compilations():
    """Each program that is handed to XLA, whether or not a cache then has it."""
    seen = []

    def note(event, seconds, **about):
        if event.endswith("backend_compile_duration"):
            seen.append(about)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def test_compilations_are_seen():
    with compilations() as seen:
        jax.jit(lambda x: x + 1)(np.float32(1))
    assert len(seen) == 1


@pytest.mark.parametrize("name", CASES)
def test_nothing_is_compiled(name):
    data, options = CASES[name]
    with compilations() as seen:
        plan = prepare(getattr(models, name)(), data, **options)
        assert plan.optimizer is not None and len(plan.batches.plan(0)) > 0
    assert seen == [] and repr(plan).startswith(f"Plan({name}, ")


def test_nothing_is_compiled_for_an_encoder(tmp_path):
    encoder = models.Encoder.from_pretrained(write(tmp_path, "bert"), head_only=True)
    with compilations() as seen:
        plan = prepare(encoder, [("a good film", "pos"), ("a bad film", "neg")])
        assert plan.optimizer is not None
    assert seen == [] and plan.recipe.net.linear_probe and plan.settings.frozen == ("encoder",)


def test_only_a_recipe_that_precomputes_needs_parameters_for_its_batches():
    class Shifted(Recipe):
        def precompute(self, params, inputs):
            return fnets.Ragged(inputs.values + 1, inputs.offsets)

    with compilations() as seen:
        plain = prepare(Net(), TEXTS).batches.data["inputs"]
    assert seen == []
    shifted = prepare(Shifted(Net()), TEXTS).batches.data["inputs"]
    np.testing.assert_array_equal(shifted.values, plain.values + 1)


def test_class_weights_in_any_mapping_can_be_stored():
    weights = {"neg": 1, "pos": 2}
    settings = prepare(Net(), TEXTS, class_weights=types.MappingProxyType(weights)).settings
    assert json.loads(json.dumps(settings.to_dict()))["class_weights"] == weights


def test_a_plan_and_a_trainer_give_the_model_of_fit():
    options = {"epochs": 2, "batch_size": 8, "learning_rate": 0.05, "valid_fraction": 0.25}
    plan = prepare(Net(), TEXTS, devices=1, **options)
    trainer = fnets.Trainer(plan.loss, plan.optimizer, devices=1, **plan.trainer_options)
    state = trainer.train(plan.initial_state(), plan.batches, **plan.train_options, progress=False)
    found, expected = plan.model(state), fit(**options)
    assert_same_weights(found, expected)
    assert (found.temperature, found.best_epoch) == (expected.temperature, expected.best_epoch)
    assert found.temperature != 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 2}, "no setting 'epoch'. Did you mean 'epochs'"),
        ({"checkpoints": "folder"}, "Give both one fnets.training.Checkpoints"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(TypeError, match=message):
        prepare(Net(), TEXTS, **options)


def test_a_recipe_is_found_by_the_class_of_its_net_or_is_given():
    class Own(Net):
        pass

    class Derived(Own):
        pass

    class Long(Recipe, net=Own):
        def defaults(self, data, task):
            return {"epochs": 9}

    assert prepare(Derived(), TEXTS).settings.epochs == prepare(Long(Net()), TEXTS).settings.epochs == 9
    assert prepare(Derived(), TEXTS, epochs=2).settings.epochs == 2
    assert type(recipe_for(Net())) is Recipe


def test_a_nets_own_methods_are_its_own():
    class Own(Net):
        def initialize(self, batch_size):
            raise AssertionError

        defaults = tokenizer = grow = features = initialize

    assert prepare(Own(), TEXTS).initial_state().params["fc1"]["w"].shape == (4, 2)
