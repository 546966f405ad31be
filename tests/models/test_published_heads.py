"""`fit` keeps a published head that fits the examples, and gives a trained model a new head for another task."""

import json

import jax
import numpy as np
import pytest

import fnets
from fnets.fitting import prepare
from fnets.models import Encoder
from tests.models.family_cases import PAIRS, SENTENCE, write
from tests.training import tiny

TEXTS = ["a good film .", "badly", "a bad film", "good films"]


def untrained(encoder, data, **options):
    """The model that training would start from."""
    plan = prepare(encoder, data, valid_fraction=0, devices=1, **options)
    return plan.model(plan.initial_state())


def pairs(labels, **options):
    rows = [{"a": a, "b": b, "label": label} for (a, b), label in zip(PAIRS, labels, strict=True)]
    return fnets.read(rows, inputs=["a", "b"], **options)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    identity = "torch.nn.modules.linear.Identity"
    folder = write(
        tmp_path_factory.mktemp("reranker"), "bert", "Sequence", sbert_ce_default_activation_function=identity
    )
    return folder, np.array(fnets.pretrained(folder, devices=1).predict(PAIRS))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.thinned
@pytest.mark.parametrize(("no", "yes"), [("0", "1"), ("not_duplicate", "duplicate"), ("x", "y"), ("y", "x")])
def test_a_rerankers_score_becomes_the_probability_of_the_positive_label(reranker, no, yes):
    folder, scores = reranker
    model = untrained(Encoder.from_pretrained(folder), pairs(np.where(scores > np.median(scores), yes, no)))
    np.testing.assert_allclose(model.probabilities(PAIRS)[:, model.labels.index(yes)], sigmoid(scores), atol=1e-5)
    if yes not in "xy":
        assert model.rank("a", TEXTS) == model.rank("a", TEXTS, label=yes)


@pytest.mark.thinned
@pytest.mark.parametrize("way", ["from_pretrained", "start_from"])
def test_with_scores_from_0_to_1_it_stays_a_logit(reranker, way, tmp_path):
    folder, scores = reranker
    targets = np.linspace(0, 1, len(PAIRS))
    rows = [{"text_a": a, "text_b": b, "label": y} for (a, b), y in zip(PAIRS, targets, strict=True)]
    data = fnets.read(rows, inputs=["text_a", "text_b"], task="regress")
    if way == "start_from":
        published = fnets.pretrained(folder)
        model = untrained(published.module, data, start_from=published)
        fnets.save(model, tmp_path / "model.fnets", platforms=["cpu"])
        model = fnets.load(tmp_path / "model.fnets")
    else:
        model = untrained(Encoder.from_pretrained(folder), data)
    np.testing.assert_allclose(model.predict(PAIRS), sigmoid(scores), atol=1e-5)
    loss = model.task_spec.loss(np.float32(scores[:, None]), model.task_spec.targets(data))
    expected = -targets * np.log(sigmoid(scores)) - (1 - targets) * np.log(sigmoid(-scores))
    np.testing.assert_allclose(loss, expected, rtol=1e-4)
    with pytest.raises(ValueError, match="row 0 is 7.0, but this model gives numbers from 0 to 1"):
        prepare(model.module, [row | {"label": 7} for row in rows], start_from=model)


@pytest.mark.slow
@pytest.mark.parametrize(("slope", "shift"), [(1, 0), (-40, 300)])
def test_other_scores_get_the_head_on_their_own_scale(reranker, slope, shift):
    folder, scores = reranker
    targets = slope * scores + shift
    assert targets.min() < 0 or targets.max() > 1
    model = untrained(Encoder.from_pretrained(folder), pairs(targets, task="regress"))
    np.testing.assert_allclose(model.predict(PAIRS), targets, atol=1e-2 * targets.std())


@pytest.mark.thinned
@pytest.mark.parametrize(("kind", "given"), [("bert", ["pos", "neg"]), ("modernbert", ["mixed", "neg", "pos"])])
def test_a_classifier_keeps_the_outputs_of_the_labels_that_the_examples_have(tmp_path, kind, given):
    published = ["POS", "MIXED", "NEG"]
    folder = write(tmp_path, kind, "Sequence", published)
    model = untrained(Encoder.from_pretrained(folder), list(zip(TEXTS, given * 2, strict=False)))
    expected = fnets.pretrained(folder).probabilities(TEXTS)[:, [published.index(x.upper()) for x in model.labels]]
    np.testing.assert_allclose(model.probabilities(TEXTS), expected / expected.sum(1, keepdims=True), atol=1e-5)


@pytest.mark.slow
def test_a_tagger_keeps_its_head(tmp_path):
    folder = write(tmp_path, "roberta", "Token", ["O", "I-X", "B-X"])
    model = untrained(Encoder.from_pretrained(folder, crf=False), [(SENTENCE, ["O", "B-X", "I-X", "O"])] * 2)
    sentences = [SENTENCE, SENTENCE[::-1], ["film", "."]]
    published = fnets.pretrained(folder)
    order = [published.labels.index(label) for label in model.labels]
    np.testing.assert_array_equal(model.params["head"]["fc"]["w"], published.params["head"]["fc"]["w"][:, order])
    assert model.predict(sentences) == published.predict(sentences)


def test_a_head_for_other_labels_or_other_inputs_is_replaced(tmp_path, reranker):
    folder = write(tmp_path, "bert", "Sequence", ["neg", "pos"])
    fitting, other = (list(zip(TEXTS, labels * 2, strict=True)) for labels in (["neg", "pos"], ["neg", "odd"]))

    def is_kept(source, data, **fields):
        return prepare(Encoder.from_pretrained(source, **fields), data).recipe.net.published_head

    assert is_kept(folder, fitting)
    assert not is_kept(folder, other) and not is_kept(reranker[0], fitting)
    assert not is_kept(folder, fitting, published_head=False) and not is_kept(folder, fitting, pooling="mean")
    with pytest.raises(ValueError, match="has no head that fits these examples"):
        is_kept(folder, other, published_head=True)


@pytest.mark.parametrize("head", ["QuestionAnswering", "MultipleChoice"])
def test_a_head_that_cannot_be_run_is_refused(tmp_path, head):
    folder = write(tmp_path, "bert", architectures=[f"BertFor{head}"])
    with pytest.raises(ValueError, match=f"is a BertFor{head}, whose head fnets cannot run"):
        fnets.pretrained(folder)
    assert Encoder.from_pretrained(folder).width == 8
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["BertForMaskedLM"]}))
    assert fnets.pretrained(folder).task == "embed"


@pytest.mark.slow
def test_a_tuned_embedder_gets_a_classifiers_head_though_its_folder_is_gone(tmp_path):
    matching = [(text, text + " .") for text in TEXTS]
    tuned = untrained(Encoder.from_pretrained(write(tmp_path / "bert", "bert")), matching, task="match")
    tuned = tuned.replace(params=jax.tree.map(lambda x: x * np.float32(1.1), tuned.params))
    fnets.save(tuned, tmp_path / "tuned.fnets", platforms=["cpu"])
    (tmp_path / "bert").rename(tmp_path / "gone")
    loaded = fnets.load(tmp_path / "tuned.fnets")
    data = list(zip(TEXTS, ["pos", "neg", "neg", "pos"], strict=True))
    model = untrained(loaded.module, data, task="classify", start_from=loaded)
    assert model.predict(TEXTS) == ["pos", "neg", "neg", "pos"]
    np.testing.assert_allclose(model.embed(TEXTS), tuned.embed(TEXTS), atol=1e-5)
    with pytest.raises(FileNotFoundError, match="came from a folder called 'bert'.*pass start_from=model"):
        prepare(loaded.module, matching, "match")


def test_a_small_net_keeps_all_but_its_last_layer_for_another_task():
    first = untrained(tiny.Net(), tiny.examples())
    second = untrained(
        first.module, [("brand new", 1.0), ("a new brand", 2.0)], task="regress", start_from=first, seed=1
    )
    table = first.params["embed"]["w"]
    np.testing.assert_array_equal(second.params["embed"]["w"][: len(table)], table)
    assert second.tokenizer.vocabulary[-2:] == ["brand", "new"] and second.params["fc1"]["w"].shape == (4, 1)
    with pytest.raises(ValueError, match="only one of them answers for each word"):
        prepare(first.module, [(["a", "b"], ["O", "B-X"])], "tag", start_from=first)
