"""Tags and labels that files bring: ignored ones, numbers, suffixes, and those that training never saw."""

import itertools

import jax
import numpy as np
import pytest

import fnets
from fnets import Ragged
from fnets.tasks import Classify, Multilabel, Tag
from tests.support import assert_close, random_like


def test_ignored_words_count_in_no_score_and_are_no_label():
    data = fnets.read([(list("abcd"), ["-100", "B-X", "-100", "I-X"]), (["e"], ["O"])])
    task = Tag.learn(data)
    assert task.labels == ["B-X", "I-X", "O"] and task.targets(data).to_list() == [[-1, 0, -1, 1], [2]]
    report = task.report(Ragged.from_sequences([[0, 0, 2, 1], [2]]), data)
    assert (report.accuracy, report.f1) == (1, 1) and task.strata(task.targets(data)).shape == (2,)
    with pytest.raises(ValueError, match="row 0 has the tag -100.*partial=True"):
        Tag(task.labels).targets(data)


def test_the_loss_is_that_of_all_paths_through_the_tags_that_are_given():
    tags, task = [[1, -1, 0], [], [-1]], Tag("abc", partial=True)
    targets, (emissions, w) = Ragged.from_sequences(tags), random_like(((4, 3), (5, 3)))
    logits = Ragged.from_offsets(emissions, [0, 3, 3, 4])
    paths = np.array(list(itertools.product(range(3), repeat=3)))
    moves = w[2 + paths[:, :-1], paths[:, 1:]].sum(1) + w[0, paths[:, 0]] + w[1, paths[:, -1]]
    weights = np.exp(emissions[np.arange(3), paths].sum(1) + moves)
    expected = -np.log(weights[(paths[:, 0] == 1) & (paths[:, 2] == 0)].sum() / weights.sum())
    assert_close(jax.jit(task.loss)((logits, w), targets), np.float32([expected, 0, 0]))
    own = -np.asarray(jax.nn.log_softmax(emissions))
    assert_close(np.asarray(jax.jit(task.loss)(logits, targets).values)[:4], np.float32([own[0, 1], 0, own[2, 0], 0]))
    assert np.asarray(jax.jit(task.training_metrics)(logits, targets)["accuracy"]).shape == (3,)


def test_tags_that_are_numbers_have_no_span_scores():
    data = fnets.read([(list("abcd"), [1, 0, 0, 0])], task="tag")
    report = Tag.learn(data).report(Ragged.from_sequences([[0, 0, 0, 0]]), data)
    assert (report.accuracy, report.f1) == (0.75, None) and "75.00%" in repr(report)
    with pytest.raises(ValueError, match="tags are numbers.*label_names="):
        Tag.learn(data).spans("a b", ["1", "0"])
    (record,) = Tag.learn(data).records(["a b"], Ragged.from_sequences([[1, 0]]))
    assert (record["tags"], record["spans"]) == (["1", "0"], None)


def test_a_role_may_follow_its_type():
    task = Tag.learn(fnets.read([(list("abc"), ["PER-B", "PER-I", "O"])]))
    assert task.scheme == "IOB2" and task.spans("a b c", ["PER-B", "PER-I", "O"]) == [("PER", 0, 3, "a b")]
    assert Tag.learn(fnets.read([(list("abc"), ["SIZE_S", "SIZE_E", "N"])])).scheme == "words"


@pytest.mark.parametrize("task", [Classify("ab"), Classify("ab", {"a": 0.5, "b": 0.95}), Multilabel("ab")], ids=str)
def test_an_unknown_label_can_count_as_wrong(task):
    data, scores = fnets.read([("x", "a"), ("y", "new")]), np.float32([[0.9, 0.1], [0.1, 0.9]])
    with pytest.raises(ValueError, match="unknown_labels='wrong'"):
        task.conform(data)
    report = task.with_unknown_labels(data).report(scores, task.with_unknown_labels(data).conform(data))
    assert report.accuracy == 0.5 and report.by_label["new"].recall == 0 and task.labels == ["a", "b"]
