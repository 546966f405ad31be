"""What `to_transformers` writes and refuses. test_in_transformers.py runs the folders in the libraries themselves."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import fnets
from fnets import _cli, tasks
from fnets.export import to_transformers
from fnets.fitting import prepare
from fnets.models import Encoder
from tests.models.export_cases import DATA, FAMILIES, examples_for, scores_of, source, trained
from tests.models.family_cases import LIMIT
from tests.support import random_like

RELEASE = Path(__file__).parents[1] / "compatibility" / "0.2.0"
TAGS = ["B-X", "I-X", "O"]


def json_in(folder, name="config.json"):
    return json.loads((folder / name).read_text())


def contents_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Its source is gone."""
    folder = source(tmp_path_factory.mktemp("private-place"), "bert")
    model = fnets.pretrained(folder, devices=1)
    shutil.rmtree(folder)
    return model


def with_head(embedder, task, **fields):
    """A model of the embedder's encoder under one random dense layer. Nothing is traced."""
    module = embedder.module.clone(classes=task.classes, **fields)
    head = {"fc": random_like({"w": (module.width, task.classes), "b": (task.classes,)})}
    return fnets.Model.from_module(module, embedder.params | {"head": head}, inputs=embedder.tokenizer, task=task)


def as_transformers_adds_them(tensors):
    """As fnets holds them: with token type 0 in the positions, and the padding token's position in its vector."""
    tensors = dict(tensors)
    for name in [name for name in tensors if "position_embeddings" in name]:
        types = tensors.pop(name.replace("position", "token_type"), np.zeros((1, 1), np.float32))
        before, tensors[name] = np.split(tensors[name] + types[:1], [-LIMIT])
        if len(before):
            tensors[name.replace("position", "word")][1] += before[1]
    return tensors


@pytest.mark.parametrize(
    ("family", "head"), [*((family, "Sequence") for family in FAMILIES), ("modernbert", "Token"), ("roberta", "Token")]
)
def test_a_published_model_is_written_as_it_was_read(family, head, tmp_path):
    before = source(tmp_path / "before", family, head)
    after = tmp_path / "after"
    assert to_transformers(fnets.pretrained(before), after) == f"AutoModelFor{head}Classification"
    expected, found = (as_transformers_adds_them(load_file(folder / "model.safetensors")) for folder in (before, after))
    np.testing.assert_equal(found, expected)
    config = json_in(after)
    kept = {key: value for key, value in json_in(before).items() if key in config}
    del kept["architectures"]
    kept.pop("type_vocab_size", None)
    assert {"model_type", "id2label", "max_position_embeddings"} <= set(kept)
    assert {key: config[key] for key in kept} == kept
    assert Encoder.from_pretrained(after).clone(source=None) == Encoder.from_pretrained(before).clone(source=None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "data", "fields", "loader"),
    [
        ("distilbert", "classify", {}, "SentenceTransformer"),
        ("bert", "regress pairs", {"max_length": 12}, "CrossEncoder"),
        ("modernbert", "multilabel", {"transformers_head": True}, "AutoModelForSequenceClassification"),
    ],
)
def test_a_trained_model_comes_back_with_the_same_results(family, data, fields, loader, tmp_path):
    model = trained(tmp_path / "source", family, data, **fields)
    assert to_transformers(model, tmp_path / "out") == loader
    again = fnets.pretrained(tmp_path / "out", devices=1)
    examples = examples_for(model)[:4]
    np.testing.assert_allclose(scores_of(again, examples), scores_of(model, examples), atol=1e-5)
    assert (again.task, again.labels) == (model.task, model.labels)


def test_a_head_that_transformers_lacks_is_out_of_its_reach_and_is_kept_by_fit(embedder, tmp_path):
    model = with_head(embedder, tasks.Classify(["w", "x", "ý"]), linear_probe=True).replace(temperature=2.0)
    assert to_transformers(model, tmp_path) == "SentenceTransformer"
    assert not {"config.json", "model.safetensors"} & set(contents_of(tmp_path))
    steps = [step["path"] for step in json_in(tmp_path, "modules.json")]
    assert steps == ["0_Transformer", "1_Pooling", "2_Normalize", "3_Dense"]
    stored = load_file(tmp_path / "3_Dense" / "model.safetensors")
    np.testing.assert_array_equal(stored["linear.weight"], model.params["head"]["fc"]["w"].T / 2)
    net = prepare(Encoder.from_pretrained(tmp_path), DATA["classify"]()).recipe.net
    assert (net.published_head, net.linear_probe, net.pooling) == (True, True, "mean")
    net = prepare(Encoder.from_pretrained(tmp_path, transformers_head=True), DATA["classify"]()).recipe.net
    assert (net.published_head, net.linear_probe, net.pooling, net.pooler) == (False, None, "first", "tanh")


def test_an_artifact_of_release_0_2_needs_no_source(tmp_path):
    model = fnets.load(RELEASE / "encoder-pairs.fnets")
    assert to_transformers(model, tmp_path) == "CrossEncoder"
    again = fnets.pretrained(tmp_path)
    np.testing.assert_allclose(again.params["encoder"]["second_text"]["w"], model.params["encoder"]["second_text"]["w"])
    task = model.task_spec
    expected = model.params["head"]["fc"]["b"] * task.scale + task.mean
    np.testing.assert_allclose(again.params["head"]["fc"]["b"], expected, rtol=1e-6)


def test_an_older_artifact_gets_a_family_that_has_its_head(tmp_path):
    model = fnets.pretrained(source(tmp_path / "source", "distilbert", "Sequence"))
    to_transformers(model.replace(module=model.module.clone(model_type=None)), tmp_path / "out")
    assert json_in(tmp_path / "out")["architectures"] == ["DistilBertForSequenceClassification"]


def test_a_reranker_keeps_its_activation_in_both_libraries(tmp_path):
    identity = "torch.nn.modules.linear.Identity"
    folder = source(tmp_path / "source", "bert", "Sequence", ["score"], sbert_ce_default_activation_function=identity)
    to_transformers(fnets.pretrained(folder), tmp_path / "out")
    config = json_in(tmp_path / "out")
    assert (config["problem_type"], config["sentence_transformers"]) == ("regression", {"activation_fn": identity})
    again = fnets.pretrained(tmp_path / "out")
    assert (len(again.inputs), again.module.sigmoid, again.task_spec.gives_logits) == (2, False, True)


def test_match_is_cut_before_it_is_normalized(embedder, tmp_path):
    module = embedder.module.clone(truncate_dim=5, classes=0)
    model = fnets.Model.from_module(module, embedder.params, inputs=embedder.tokenizer, task=tasks.Match())
    to_transformers(model, tmp_path)
    assert [step["path"] for step in json_in(tmp_path, "modules.json")] == ["", "1_Pooling", "2_Dense", "3_Normalize"]
    again = fnets.pretrained(tmp_path)
    assert again.task == "match"
    np.testing.assert_array_equal(again.params["head"]["fc"]["w"], np.eye(8, 5))


def test_the_notes_lapse_when_transformers_gives_the_model_another_head(tmp_path):
    to_transformers(fnets.pretrained(source(tmp_path / "source", "bert", "Sequence")), tmp_path / "out")
    config = json_in(tmp_path / "out") | {"problem_type": "multi_label_classification"}
    (tmp_path / "out" / "config.json").write_text(json.dumps(config))
    assert fnets.pretrained(tmp_path / "out").task == "multilabel"


def test_transformers_head_trains_a_tagger_without_a_crf_or_rules_for_its_tags(tmp_path):
    plan = prepare(Encoder.from_pretrained(source(tmp_path, "modernbert"), transformers_head=True), DATA["tag"]())
    net = plan.recipe.net
    assert (net.crf, net.pooler, net.pooler_norm, plan.examples.task.scheme) == (False, "gelu", True, "prefixed")


def test_transformers_head_is_never_ignored(embedder, tmp_path):
    folder = source(tmp_path, "bert")
    with pytest.raises(ValueError, match="has pooling='first', but got pooling='mean' with transformers_head"):
        prepare(Encoder.from_pretrained(folder, transformers_head=True, pooling="mean"), DATA["classify"]())
    start = with_head(embedder, tasks.Classify(["w", "x", "ý"]))
    with pytest.raises(ValueError, match="start_from goes on with that model's own head"):
        prepare(start.module.clone(transformers_head=True), DATA["classify"](), start_from=start)
    encoder = embedder.module.clone(transformers_head=True)
    net = prepare(encoder, DATA["classify"](), start_from=embedder, task="classify").recipe.net
    assert (net.pooling, net.pooler) == ("first", "tanh")


def test_a_tagger_keeps_its_scheme_but_no_path_and_no_word_of_its_training(embedder, tmp_path):
    model = with_head(embedder, tasks.Tag(TAGS, "IOB2"), crf=False)
    (name,) = model.inputs
    words = fnets.inputs.Words(model.tokenizer, splitting={"whole": ["Zq."], "clitics": False})
    with pytest.warns(UserWarning, match="keep to the scheme IOB2.*transformers_head=True"):
        to_transformers(model.replace(inputs={name: words}), tmp_path)
    assert "private-place" in model.module.source
    assert not [name for name, data in contents_of(tmp_path).items() if b"private-place" in data or b"Zq." in data]
    again = fnets.pretrained(tmp_path)
    assert (again.task_spec.scheme, again.inputs[name].splitting.clitics) == ("IOB2", False)


class OwnTask(tasks.Classify):
    name = "own task for export"


@pytest.mark.parametrize(
    ("task", "fields", "message"),
    [
        (tasks.Tag(TAGS), {}, "ends in a CRF.*transformers_head=True"),
        (tasks.Tag(TAGS), {"crf": False, "pooler": "tanh"}, "other layers than a BertForTokenClassification"),
        (tasks.Classify(TAGS), {"pooler_norm": True}, "pooler_norm=True, has no equal.*transformers_head=True"),
        (tasks.Classify(TAGS), {"gated": True}, "has gated=True, which a BertModel of Transformers cannot have"),
        (tasks.Classify(TAGS), {"pool_start": 1}, "pool_start=1"),
        (tasks.Regress(1.7e9, 60.0, ["time"]), {}, "'time' lies around 1.7e\\+09.*Subtract"),
        (tasks.Regress(1.0, 2.0), {"sigmoid": True}, "after a sigmoid"),
        (OwnTask(TAGS), {}, "no equal for the task OwnTask"),
    ],
)
def test_what_has_no_equal_is_refused_and_nothing_is_written(embedder, task, fields, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        to_transformers(with_head(embedder, task, **fields), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_rule_for_the_answers_is_refused_until_it_is_removed(embedder, tmp_path):
    model = with_head(embedder, tasks.Classify(["no", "yes"]))
    for ruled in (model.with_threshold(0.3), model.with_min_confidence(0.9)):
        with pytest.raises(ValueError, match=r"answers would differ. Export model.with_threshold\({}\)"):
            to_transformers(ruled, tmp_path)
        assert to_transformers(ruled.with_threshold({}), tmp_path) == "SentenceTransformer"


def test_other_nets_and_other_arguments_are_refused(embedder, tmp_path):
    with pytest.raises(ValueError, match="only for a pretrained model, but this model's net is BOW"):
        to_transformers(fnets.load(RELEASE / "bow.fnets"), tmp_path)
    with pytest.raises(TypeError, match="a model first and the folder second"):
        to_transformers(tmp_path, embedder)
    with pytest.raises(TypeError, match="takes what fit, load or pretrained returns"):
        to_transformers(embedder.module, tmp_path)


def test_an_export_replaces_an_earlier_one_whole(embedder, tmp_path):
    to_transformers(with_head(embedder, tasks.Classify(TAGS)), tmp_path / "again")
    to_transformers(embedder, tmp_path / "again")
    to_transformers(embedder, tmp_path / "fresh")
    assert contents_of(tmp_path / "again") == contents_of(tmp_path / "fresh")


@pytest.mark.parametrize("name", ["notes.txt", "1_Pooling/notes.txt", "model.safetensors", "fnets_files.json"])
def test_a_file_that_the_user_added_or_changed_is_never_lost(embedder, name, tmp_path):
    to_transformers(embedder, tmp_path)
    (tmp_path / name).write_text("[1]")
    before = contents_of(tmp_path)
    with pytest.raises(FileExistsError, match="no part of an unchanged export"):
        to_transformers(embedder, tmp_path)
    assert contents_of(tmp_path) == before


@pytest.mark.slow
def test_the_command_writes_a_model_with_thresholds_only_if_told_to_drop_them(embedder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fnets._cli.commands.own_the_process", lambda: None)
    model = with_head(embedder, tasks.Classify(["a", "b"])).with_threshold(0.9)
    fnets.save(model, tmp_path / "model.fnets", platforms=["cpu"])
    command = ["transformers", str(tmp_path / "model.fnets"), "-o", str(tmp_path / "out")]
    assert _cli.main(command) == 2 and "--drop-thresholds" in capsys.readouterr().err
    assert _cli.main([*command, "--drop-thresholds"]) == 0 and "SentenceTransformer" in capsys.readouterr().err
    assert json_in(tmp_path / "out", "0_Transformer/config.json")["id2label"] == {"0": "a", "1": "b"}
