"""Transformers and Sentence Transformers give fnets' results from each exported folder, and so does fnets.

FNETS_TRANSFORMERS_PYTHON names a Python that has both libraries, if this one does not.
"""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fnets
from fnets.export import to_transformers
from fnets.models import Encoder
from tests.models import pretrained_cases
from tests.models.export_cases import DATA, FAMILIES, as_if_trained, examples_for, scores_of, source, trained

HERE = Path(__file__).parent
PYTHON = os.environ.get("FNETS_TRANSFORMERS_PYTHON") or (
    importlib.util.find_spec("sentence_transformers") and sys.executable
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not PYTHON, reason="Set FNETS_TRANSFORMERS_PYTHON to a Python with sentence-transformers."),
    pytest.mark.filterwarnings("ignore:.*(the encoder reads at|no word that the model knows)"),
]


def published(path, family, *head, **settings):
    return fnets.pretrained(source(path, family, *head, **settings), devices=1)


def with_settings(path, files):
    return fnets.pretrained(pretrained_cases.write(path, files), devices=1)


def from_an_embedder(path, files, data, task):
    start = with_settings(path, files)
    return as_if_trained(start.module, data, start_from=start, task=task)


def from_a_cross_encoder(path, files):
    return as_if_trained(Encoder.from_pretrained(pretrained_cases.write(path, files)), "regress pairs")


def cases_of(family):
    case = functools.partial(functools.partial, trained, family=family)
    heads = [data for data in DATA if data != "match"]
    return {
        **{f"{data}, default head": case(data=data) for data in DATA if data != "tag"},
        **{f"{data}, transformers_head": case(data=data, transformers_head=True) for data in heads},
        "published embedder": lambda path: published(path, family),
        "published classifier": lambda path: published(path, family, "Sequence"),
        "published reranker": lambda path: published(path, family, "Sequence", ["score"]),
        "published tagger": lambda path: published(path, family, "Token"),
    }


def cases_of_fields():
    def case(family, data, **fields):
        return functools.partial(trained, family=family, data=data, **fields)

    prompted = pretrained_cases.EMBEDDERS["a prompt that the mean leaves out"]
    reranker = pretrained_cases.CROSS_ENCODERS["a cross-encoder's prompt, case, length and activation"]
    return {
        "no probe": case("bert", "classify", linear_probe=False),
        "a pooler on the mean": case("distilbert", "classify", pooler="gelu"),
        "cut on the left": case("roberta", "classify pairs", max_length=12, truncation_side="left"),
        "prompt_ids": case("bert", "classify", prompt_ids=(6, 7), transformers_head=True, max_length=9),
        "the first state in ModernBERT": case("modernbert", "classify", pooling="first", transformers_head=True),
        "an epsilon that DistilBERT lacks": case("distilbert", "match", epsilon=0.1, activation="gelu_tanh"),
        "match with truncate_dim": case("bert", "match", truncate_dim=5),
        "match with a projection": case("mpnet", "match", classes=3, pooling="first"),
        "match from prompts": lambda path: from_an_embedder(path, prompted, "match", "match"),
        "classify from prompts": lambda path: from_an_embedder(path, prompted, "classify", "classify"),
        "a tuned reranker with a prompt": lambda path: from_a_cross_encoder(path, reranker),
    }


def cases_of_settings():
    groups = ("EMBEDDERS", "TOKENIZERS", "RETRIEVERS", "CROSS_ENCODERS")
    settings = {name: files for group in groups for name, files in getattr(pretrained_cases, group).items()}
    return {name: functools.partial(with_settings, files=files) for name, files in settings.items()}


def cases_of_releases():
    artifacts = sorted(HERE.parent.glob("compatibility/*/e*.fnets"))
    return {f"{path.parent.name} {path.stem}": lambda _, path=path: fnets.load(path) for path in artifacts}


GROUPS = {family: cases_of(family) for family in FAMILIES}
GROUPS |= {"fields": cases_of_fields(), "settings": cases_of_settings(), "releases": cases_of_releases()}


def examples_of(model, group):
    if group == "settings" and len(model.inputs) == 1:
        return pretrained_cases.TEXTS + pretrained_cases.ODD_TEXTS
    if group == "settings":
        return pretrained_cases.PAIRS
    return examples_for(model)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """From a group to each of its models, with its job and what the libraries gave. They are slow to import."""

    @functools.cache
    def run(group):
        root = tmp_path_factory.mktemp(group)
        models = {}
        jobs = {}
        for number, (name, make) in enumerate(GROUPS[group].items()):
            models[name] = make(root / f"source{number}")
            folder = str(root / f"export{number}")
            loader = to_transformers(models[name], folder)
            jobs[name] = {"folder": folder, "loader": loader, "examples": examples_of(models[name], group)}
        (root / "jobs.json").write_text(json.dumps(jobs))
        command = [PYTHON, HERE / "run_transformers.py", root / "jobs.json", root / "results.json"]
        subprocess.run(command, check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
        found = json.loads((root / "results.json").read_text())
        return {name: (models[name], jobs[name], found[name]) for name in jobs}

    return run


@pytest.mark.parametrize(("group", "name"), [(group, name) for group, cases in GROUPS.items() for name in cases])
def test_the_libraries_give_the_models_results(results, group, name, record_property):
    model, job, theirs = results(group)[name]
    assert "error" not in theirs, theirs["error"]
    examples = job["examples"]
    expected = scores_of(model, examples)
    ways = [way for way in ("AutoModel", "pipeline", "CrossEncoder", "SentenceTransformer") if way in theirs]
    difference = max(np.abs(np.reshape(theirs[way], expected.shape) - expected).max() for way in ways)
    record_property("difference", float(difference))
    assert difference < 1e-4
    if model.task == "tag":
        assert theirs["pipeline tags"] == model.predict(examples)
    elif model.task_spec.compares:
        np.testing.assert_allclose(theirs["query"], model.embed(examples, prompt="query"), atol=1e-4)
        assert theirs["similarity"] == model.task_spec.similarity
    else:
        assert theirs["loads as a classifier"] == ("AutoModel" in ways)
    if "transformers_head" in name:
        assert "AutoModel" in ways
    again = fnets.pretrained(job["folder"], devices=1)
    np.testing.assert_allclose(scores_of(again, examples), expected, atol=1e-4)
    assert again.labels == model.labels
