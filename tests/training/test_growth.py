"""`start_from` with new labels and new words."""

import flax.linen as nn
import numpy as np
import optax
import pytest

import fnets
from fnets import inputs, models
from tests.compatibility import runs
from tests.export.specimens import built_in, texts
from tests.support import assert_close

OLD = [(f"the {word} n{n}", label) for n in range(12) for word, label in (("dull", "neg"), ("fine", "pos"))]
NEW = [(f"the qüx{n % 2} m{n}", "mixed") for n in range(12)] + OLD[:6]
STILL = {"optimizer": optax.sgd(0.0), "epochs": 1, "valid_fraction": 0, "progress": False}


@pytest.mark.slow
@pytest.mark.parametrize("module", [models.Ngram(), models.BOW(dropout=0)], ids=["ngram", "bow"])
def test_a_loaded_model_learns_a_new_label_from_new_words(module, tmp_path):
    fnets.save(fnets.fit(module, OLD, epochs=10, progress=False), tmp_path / "m.fnets", platforms=["cpu"])
    first = fnets.load(tmp_path / "m.fnets")
    second = fnets.fit(first.module, NEW, start_from=first, epochs=10, progress=False)
    assert (first.labels, second.labels) == (["neg", "pos"], ["neg", "pos", "mixed"])
    assert second.tokenizer.vocabulary[: first.tokenizer.vocab_size] == first.tokenizer.vocabulary
    assert second.predict(["the dull n9", "the fine n9", "the qüx1"]) == second.labels


@pytest.mark.slow
@pytest.mark.parametrize("name", ["CNN", "Ngram"])
def test_growing_alone_keeps_the_odds_among_the_old_labels(name):
    first, given = built_in(name), [*texts([5, 0, 12]), *(["w1 zebra"] if name == "CNN" else [])]
    data = [("zebra w1", label) for label in [*first.labels, "new"]]
    second = fnets.fit(first.module, data, start_from=first, **STILL)
    old = second.probabilities(given)[:, :3]
    assert "zebra" in second.tokenizer.vocabulary
    assert_close(old / old.sum(1, keepdims=True), first.probabilities(given))


@pytest.mark.slow
def test_a_table_of_release_0_1_keeps_its_rows():
    first = fnets.load(runs.__file__.removesuffix("runs.py") + "0.1.0/ngram.fnets")
    second = fnets.fit(first.module, [*runs.labelled(6), *[("a zebra", "odd")] * 2], start_from=first, **STILL)
    rows = len(first.params["w"])
    np.testing.assert_array_equal(second.params["w"][:rows, :3], first.params["w"])
    old = second.probabilities(runs.QUESTIONS[:3])[:, :3]
    assert len(second.params["w"]) > rows
    assert "zebra" in second.tokenizer.vocabulary
    assert_close(old / old.sum(1, keepdims=True), first.probabilities(runs.QUESTIONS[:3]))


@pytest.mark.slow
def test_a_tagger_gains_tags_and_keeps_its_transitions():
    first = built_in("Tagger")
    data = [{"words": ["w1", "w2", "w3", "zebra"], "tags": ["O", "B-X", "I-X", "B-Y"]}]
    second = fnets.fit(first.module, data, start_from=first, **STILL)
    assert second.labels == [*first.labels, "B-Y"]
    np.testing.assert_array_equal(second.params["crf"]["w"][:5, :3], first.params["crf"]["w"])


@pytest.mark.slow
def test_vocab_size_limits_the_new_words():
    first = built_in("CNN")
    data = [("zebra w1", label) for label in first.labels] + [("w2", "new")]
    second = fnets.fit(first.module, data, start_from=first, vocab_size=30, **STILL)
    assert second.tokenizer == first.tokenizer


def test_categories_and_characters_grow_within_their_limit():
    assert inputs.Category(["a"]).grown(list("bccad"), 2).categories == ["a", "c", "b"]
    grown = inputs.Characters("ab").grown(["xyyaz"], 2).grown(["w"], None)
    for one in (grown, inputs.Characters.from_stored(grown.options, {})):
        assert (one.size, one.unknown_id, one.encode(["abzyxw"]).to_list()) == (6, 2, [[0, 1, 2, 3, 4, 5]])


class Lookup(nn.Module):
    vocab_size: int | None = None

    @nn.compact
    def __call__(self, ids):
        return self.param("table", nn.initializers.zeros, (self.vocab_size, 2))[ids]


def test_a_new_category_starts_as_the_unknown_one():
    params = {"table": np.float32([[1, 2], [3, 4]])}
    first = fnets.Model.from_module(Lookup(), params, inputs=inputs.Category(["a"]), task="classify", labels="ny")
    data = fnets.read([{"x": "a", "y": "n"}, {"x": "b", "y": "y"}] * 2, inputs={"x": "category"}, label="y")
    second = fnets.fit(Lookup(), data, start_from=first, devices=1, **STILL)
    assert second.params["table"].tolist() == [[1, 2], [3, 4], [1, 2]]
