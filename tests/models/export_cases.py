"""Synthetic models of each family, with each head that `fit` gives, for the tests of `to_transformers`."""

import warnings

import jax
import numpy as np

import fnets
from fnets.fitting import prepare
from fnets.models import Encoder
from tests.models import family_cases
from tests.models.bert_folder import Folder
from tests.support import random_like

FAMILIES = ["bert", "distilbert", "roberta", "xlm-roberta", "camembert", "mpnet", "modernbert"]
TEXTS = [
    *family_cases.TEXTS,
    "a good film . " * 100,
    "  Á GOOD café\n你好 🙂 ",
    "good [SEP] </s> film [MASK] <mask> [CLS]<s>",
    "<pad> a good<pad><pad> film [PAD] .",
]
PAIRS = [*family_cases.PAIRS, *zip(TEXTS, reversed(TEXTS), strict=True)]
SENTENCES = [family_cases.SENTENCE, ["badly"], ["a", "café", "good", "films", "."] * 4]


def source(path, family, head=None, labels=("z", "a", "m"), **settings):
    """A published model."""
    if family == "distilbert":
        return Folder(path, family, head, labels, depth=2, max_position_embeddings=family_cases.LIMIT, **settings).path
    kind = "xlm-roberta" if family == "camembert" else family
    return family_cases.write(path, kind, head, labels, model_type=family, num_hidden_layers=2, **settings)


def texts(labels, **options):
    rows = [{"text": text, "label": label} for text, label in zip(family_cases.TEXTS[:3], labels, strict=True)]
    return fnets.read(rows * 2, **options)


def pairs(labels, **options):
    rows = [{"a": a, "b": b, "label": label} for (a, b), label in zip(family_cases.PAIRS, labels, strict=False)]
    return fnets.read(rows * 2, inputs=["a", "b"], **options)


DATA = {
    "classify": lambda: texts(["x", "ý", "w"]),
    "multilabel": lambda: texts([["x", "y"], ["y"], ["w"]]),
    "regress": lambda: texts([31.5, 20.0, 47.0], task="regress"),
    "regress two": lambda: texts([[1.5, -3.0], [2.0, 9.0], [0.0, 1.0]], task="regress"),
    "classify pairs": lambda: pairs(["x", "y", "w"]),
    "multilabel pairs": lambda: pairs([["x", "y"], ["y"], ["w"]]),
    "regress pairs": lambda: pairs([0.5, 0.0, 1.0], task="regress"),
    "tag": lambda: [{"words": family_cases.SENTENCE, "tags": ["B-X", "I-X", "O", "B-Y"]}] * 2,
    "match": lambda: fnets.read([("a good film", "good"), ("a bad film", "badly")], task="match"),
}


def as_if_trained(encoder, data, **options):
    """The model that `fit` would give, with random changes to all its weights in place of the training."""
    with warnings.catch_warnings(action="ignore"):
        plan = prepare(encoder, DATA[data](), valid_fraction=0, devices=1, **options)
        model = plan.model(plan.initial_state())
    params = jax.tree.map(np.add, model.params, random_like(model.params, scale=0.2))
    return model.replace(params=params, temperature=1.7)


def trained(path, family, data, **fields):
    return as_if_trained(Encoder.from_pretrained(source(path, family), **fields), data)


def examples_for(model):
    if model.task == "tag":
        return SENTENCES
    return PAIRS if len(model.inputs) == 2 else TEXTS


def scores_of(model, examples):
    """`[examples, outputs]`, or for a tagger the softmax of each word's logits."""
    with warnings.catch_warnings(action="ignore"):  # Some texts are cut, and some have no known word.
        if model.task != "tag":
            return np.reshape(model.scores(examples), (len(examples), -1))
        logits = jax.jit(model.module.apply)({"params": model.params}, *model.encode(examples))
    return np.asarray(jax.nn.softmax(logits.values))[: sum(map(len, examples))]
