"""Small models with random weights, synthetic texts, and ways to alter an artifact."""

import dataclasses

import numpy as np

from fnets import Model, Ragged, inputs, models, tasks
from fnets._core import COMPILE_QUICKLY
from fnets._engine import Replicas
from fnets.data import Tokenizer
from fnets.runtime.archive import read_archive, write_archive
from fnets.runtime.migrate import ARTIFACT_VERSION
from tests.support import random_params

WORDS = [f"w{number}" for number in range(29)]
LABELS = ["=1+1", "naïve [red]", "01"]
_SMALL = {"vocab_size": 30, "classes": 3, "embedding": 4, "hidden": 4}
MODULES = {
    **{name: getattr(models, name)(**_SMALL, dense=4) for name in ("BOW", "CNN", "GRU", "LSTM")},
    "Attention": models.Attention(vocab_size=30, classes=3, embedding=4, dense=4),
    "Ngram": models.Ngram(vocab_size=30, classes=3, max_rows=256),
    "Seq2Seq": models.Seq2Seq(
        vocab_size=30, classes=4, architecture="transformer", width=4, depth=1, heads=2, max_length=6, beam=2, n_best=2
    ),
    "TCN": models.TCN(vocab_size=30, classes=3, per_token=False, filters=4, depth=2),
    "Tabular": models.Tabular(vocab_size=30, classes=3, embedding=4, hidden=4),
    "Tagger": models.Tagger(**_SMALL, filters=2),
    "Encoder": models.Encoder(vocab_size=32, width=8, depth=1, heads=2, hidden=8, cls_id=30, sep_id=31, classes=3),
}


def untrained(module, task="classify", labels=LABELS, tokenizer=True):
    """What `fit` returns, without the time that training takes."""
    levels = 2 if task == "tag" else 1
    params = random_params(module, Ragged(np.zeros(8, np.int32), (np.arange(2, dtype=np.int32),) * levels))
    words = Tokenizer.from_words(WORDS) if tokenizer else inputs.Ids(module.vocab_size)
    model = Model.from_module(module, params, inputs=words, task=task, labels=labels, devices=1)
    return dataclasses.replace(model, temperature=0.7)


def quick_compile(replicas, function, options, *, donate=False, compile=Replicas.compile):
    """To put in the place of `Replicas.compile`."""
    return compile(replicas, function, COMPILE_QUICKLY, donate=donate)


def built_in(name):
    if name == "Seq2Seq":
        return untrained(MODULES[name], tasks.Generate(["=1+1", "naïve", "01"]))
    return untrained(MODULES[name], "tag", ["O", "B-X", "I-X"]) if name == "Tagger" else untrained(MODULES[name])


def texts(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, length)) for length in lengths]


def answers(model, given):
    if model.task == "generate":  # Random weights write no end, of which `predict` would warn.
        return [[text for text, _ in found] for found in model.task_spec.n_best(model.run(model.encode(given)))]
    return model.predict(given) if model.task == "tag" else model.probabilities(given).tolist()


def assert_same_answers(found, expected):
    if isinstance(next(entry for row in expected for entry in row), str):
        assert found == expected
    else:
        np.testing.assert_allclose(found, expected, atol=2e-6)


def assert_same_records(found, expected, tolerance=1e-5):
    """Lists and dicts that are equal but for the rounding of floats."""
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        assert_same_records(list(found.values()), list(expected.values()), tolerance)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_same_records(*pair, tolerance)
    elif isinstance(expected, float):
        assert abs(found - expected) <= tolerance * max(abs(expected), 1), (found, expected)
    else:
        assert found == expected, (found, expected)


def altered(source, target, change, version=None):
    """A copy with valid checksums, whose manifest and parts `change` has had its way with."""
    manifest, parts = read_archive(source, "artifact", ARTIFACT_VERSION)
    change(manifest, parts)
    write_archive(target, "artifact", version or manifest["format_version"], manifest, parts)
    return target


def without(*suffixes):
    """A change that makes these parts unreadable to JAX, as time will."""

    def change(manifest, parts):
        manifest["versions"]["jax"] = "0.1.0"
        parts.update({name: b"from another age" for name in parts if name.endswith(suffixes)})

    return change
