"""By default, a stored file's vocabularies and keys hold nothing that only one training example has."""

import json
import zipfile

import numpy as np
import pytest

import fnets
from fnets import models
from fnets.data import Tokenizer
from fnets.recipes._ngram.counting import count_ngrams, spell_vocabulary
from tests.training.tiny import Net, examples, fit

# Each of its words comes twice, so that a count of occurrences would keep them.
SECRET = "Zqxwv Zqxwv jane@qqmail jane@qqmail 4111222233334444 4111222233334444 ✓✓"
PARTS = ["zqxwv", "jane", "qqmail", "4111222233334444", "✓"]
DATA = [*examples(), (SECRET, "pos")]
QUICK = {"epochs": 1, "valid_fraction": 0, "devices": 1, "progress": False}


def readable(model):
    """The parts of the secret in what an artifact stores of the model's inputs."""
    stored = [json.dumps(one.options, ensure_ascii=False) for one in model.inputs.values()]
    for one in model.inputs.values():
        stored += [json.dumps(json.loads(data), ensure_ascii=False) for data in one.files.values()]
    return [part for part in PARTS if part in " ".join(stored).lower()]


@pytest.mark.parametrize("options", [{}, {"spelling": True}, {"characters": True}, {"punctuation": False}])
@pytest.mark.parametrize("split", [str, str.split], ids=["texts", "words"])
def test_a_vocabulary_counts_texts_and_not_occurrences(options, split):
    texts = [split(text) for text in ["The ✓✓ cat Zed zed", "", "the dog", "A DOG, a cat", "one two two"]]
    tokens = Tokenizer.learn(iter(texts), min_texts=2, **options).vocabulary
    words = {token for token in tokens if token.isalpha() and len(token) > 1}
    assert words == {"the", "cat", "dog"} - ({"dog"} if "characters" in options and split is str.split else set())
    assert not any(letter in token for token in tokens for letter in "✓zZw")
    assert "zed" in Tokenizer.learn(texts, min_count=2, **options).vocabulary


def test_the_default_model_stores_only_ngrams_that_two_examples_have(tmp_path):
    model = fnets.fit(models.Ngram(), DATA, checkpoints=tmp_path, **QUICK)
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    for path in (tmp_path / "m", max(tmp_path.glob("*.checkpoint"))):
        with zipfile.ZipFile(path) as file:
            contents = b"".join(map(file.read, file.namelist())).lower()
        assert [part for part in PARTS if part.encode() in contents] == []

    tokenizer, rows = model.tokenizer, np.arange(len(DATA))
    ids = tokenizer.encode([text for text, _ in DATA])
    spelling = spell_vocabulary(tokenizer.vocabulary, tokenizer._letters, tokenizer.unknown_id)
    counts = count_ngrams(ids, np.zeros(len(DATA), np.int32), rows, spelling, 1, 3, 10**6, min_count=1)
    stored = set(fnets.export.read_params(tmp_path / "m")["keys"].tolist()) - {0}
    assert (counts.texts == 1).sum() > 100 and stored == set(counts.keys[counts.texts > 1].tolist())


@pytest.mark.slow
def test_min_count_1_keeps_everything_and_equal_rows_count_as_several():
    assert readable(fit(data=DATA, epochs=1)) == []
    assert readable(fit(data=DATA, epochs=1, min_count=1)) == PARTS
    assert readable(fit(data=[*DATA, DATA[-1]], epochs=1)) == PARTS
    assert readable(fit(data=[*DATA, DATA[-1]], epochs=1, min_count=3)) == []


def as_table():
    rows = [{"text": text, "code": text[-2:], "shop": text.split()[0], "label": label} for text, label in DATA]
    return fnets.read(rows, inputs={"text": "text", "code": "characters", "shop": "category"}, label="label")


def as_sentences():
    return [{"words": text.split(), "tags": [f"B-{label}"] * len(text.split())} for text, label in DATA]


def as_pairs():
    return [(text, label) for text, label in DATA[:-1]] + [(SECRET, SECRET)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "data", "task"),
    [
        (models.Tabular(embedding=2, hidden=2), as_table, None),
        (models.Tagger(embedding=2, filters=2, hidden=2), as_sentences, None),
        (models.Seq2Seq(width=4, depth=1, heads=1), lambda: DATA, "generate"),
        (models.BOW(embedding=2, hidden=2, dense=2), as_pairs, "match"),
    ],
    ids=["table", "tagger", "generate", "match"],
)
def test_no_other_net_stores_the_secret(module, data, task):
    assert readable(fnets.fitting.prepare(module, data(), task).examples) == []


def test_start_from_adds_nothing_that_one_example_has():
    first = fit(epochs=1)
    second = fit(data=[*DATA, *[("brand new", "pos")] * 2], start_from=first, epochs=1)
    assert readable(second) == [] and second.tokenizer.vocabulary[-2:] == ["brand", "new"]


@pytest.mark.parametrize(
    ("module", "data", "task"),
    [
        (models.Ngram(), [("great film", "pos"), ("awful movie", "neg")], None),
        (Net(), [("good", "pos"), ("bad", "neg"), ("fine", "pos")], None),
        (Net(), [("it is good", "pos"), ("it is bad", "neg")], None),
        (models.BOW(), [(f"how to {verb}", f"call to {verb}") for verb in ("block", "renew", "find")], "match"),
    ],
)
def test_with_nothing_left_to_learn_from_the_error_names_the_option(module, data, task):
    with pytest.raises(ValueError, match="nothing to learn from.*min_count=1"):
        fnets.fit(module, data, task=task, **QUICK)
