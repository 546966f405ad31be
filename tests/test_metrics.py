"""Metrics against direct counts; streaming, merging, and counting under jit, export and parallel_do."""

import base64
import functools
import itertools
import math
import re

import jax
import numpy as np
import pytest
import sacrebleu

import fnets
from fnets import Ragged, metrics
from fnets._views.charts import curves
from fnets.parallel import parallel_apply
from tests.support import offsets_of, real_entries

RNG = np.random.default_rng(0)
LENGTHS = [4, 0, 9, 1, 0, 13, 6]
TOKENS = sum(LENGTHS)
TAGS = ["O", "B-NP", "I-NP", "E-NP", "S-NP", "B-VP", "I-VP"]


def ragged(values):
    return Ragged.from_offsets(values, offsets_of(LENGTHS))


def floats(*shape):
    return RNG.integers(0, 9, shape).astype(np.float32) / 8  # With ties, and with sums that are exact.


def integers(high, size=TOKENS):
    return RNG.integers(high, size=size, dtype=np.int32)


CASES = {
    "mean": (metrics.Mean, (floats(7, 2), floats(7))),
    "mean of tokens": (metrics.Mean, (ragged(floats(TOKENS)), ragged(floats(TOKENS)))),
    "accuracy": (lambda: metrics.Accuracy(2), (floats(7, 4), integers(4, 7))),
    "accuracy of tokens": (metrics.Accuracy, (ragged(floats(TOKENS, 3)), ragged(integers(3)))),
    "auc": (lambda: metrics.AUC(10), (floats(7), np.arange(7, dtype=np.int32) % 2)),
    "auc of tokens": (metrics.AUC, (ragged(floats(TOKENS, 2)), ragged(integers(2)))),
    "chunks": (lambda: metrics.ChunkF1.from_tags(TAGS), (ragged(integers(3)), ragged(integers(3)))),
}


@pytest.mark.parametrize("name", CASES)
def test_batches_merges_and_devices_give_the_same_totals(name):
    make, batch = CASES[name]
    whole = make().update(*batch).read()
    streamed, merged = make().update(*batch), make()
    streamed.reset()
    for part in (slice(0, 1), slice(1, 2), slice(2, 2), slice(2, 7)):
        streamed.update(*(x[part] for x in batch))
        merged.merge(make().update(*(x[part] for x in batch)))
    counts = parallel_apply(lambda _, batch: make().count(*batch), jax.devices("cpu")[:3])({}, batch)
    assert streamed.read() == merged.read() == make().add(counts).read() == whole


@pytest.mark.parametrize("name", CASES)
def test_counts_export_with_symbolic_sizes_and_ignore_padding(name):
    make, batch = CASES[name]
    expected = real_entries(make().count(*batch))
    is_ragged, offsets = isinstance(batch[0], Ragged), offsets_of(LENGTHS)
    arrays = [np.array(x.values) if is_ragged else x for x in batch]
    for array in arrays:
        array[TOKENS:] = np.nan if array.dtype == np.float32 else 99

    def count(offsets, *arrays):
        counts = make().count(*(Ragged(array, (offsets,)) if is_ragged else array for array in arrays))
        return counts.values if isinstance(counts, Ragged) else counts

    specs = jax.export.symbolic_args_specs((offsets, *arrays), ("b + 1", "n, ...", "n, ..."))
    for function in (count, jax.jit(jax.export.export(jax.jit(count))(*specs).call)):
        np.testing.assert_array_equal(np.asarray(function(offsets, *arrays))[: len(expected)], expected)


def test_updates_on_the_host_compile_nothing(compilations):
    for make, batch in CASES.values():
        make().update(*batch)
    assert not compilations


@pytest.mark.parametrize("k", [1, 2, 5])
def test_top_k_breaks_ties_as_a_stable_sort_does(k):
    scores, labels = floats(200, 4), integers(4, 200)
    best = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    assert metrics.Accuracy(k).update(scores, labels).read() == (best == labels[:, None]).any(1).mean()


def test_accuracy_takes_predicted_labels_and_never_credits_nan():
    assert metrics.Accuracy().update([0, 2, 1, 1], [0, 1, 1, 1]).read() == 0.75
    assert metrics.Accuracy(2).update([[np.nan, np.nan]], [0]).read() == 0


def test_a_traced_count_takes_bytes_as_the_labels_of_256_classes():
    scores = np.eye(256, dtype=np.float32)[[0, 255, 7]]
    labels = np.array([0, 255, 8], np.uint8)
    count = parallel_apply(lambda _, batch: metrics.Accuracy().count(*batch), jax.devices("cpu")[:1])
    assert count({}, (scores, labels)).tolist() == [[1, 1], [1, 1], [0, 1]]


def test_accuracy_counts_nested_tokens_by_example():
    predicted, labels = (
        Ragged.from_sequences(x) for x in ([[[1], [], [2, 3]], [], [[4]]], [[[1], [], [2, 0]], [], [[0]]])
    )
    assert metrics.Accuracy().count(predicted, labels).tolist() == [[2, 3], [0, 0], [0, 1]]


def test_auc_is_the_share_of_pairs_in_order():
    scores, labels = floats(80), integers(2, 80)
    pairs = np.sign(scores[labels == 1][:, None] - scores[labels == 0][None])
    assert metrics.AUC().update(scores, labels).read() == pytest.approx((pairs.mean() + 1) / 2, abs=1e-7)


def test_mean_leaves_out_what_has_no_weight_and_keeps_small_terms():
    assert metrics.Mean().update([np.nan, 2.0, 5.0], [0, 2, 1]).read() == 3
    assert metrics.Mean().update([2.0**25]).update([1.0]).read() == 2**24 + 0.5


def test_nothing_seen_reads_as_nan_or_no_chunks():
    assert all(math.isnan(make().read()) for make in (metrics.Mean, metrics.Accuracy, metrics.AUC))
    scores = metrics.ChunkF1(2).read()
    assert (scores.precision, scores.recall, scores.f1) == (0, 0, 0)


def spans(names):
    """The chunks of one sequence, found one tag at a time."""
    found, start, open_kind = set(), None, None
    for at, name in enumerate([*names, "O"]):
        role, _, kind = name.partition("-")
        if start is not None and (role in "OBS" or kind != open_kind or names[at - 1][0] in "ES"):
            found.add((open_kind, start, at))
            start = None
        if start is None and role != "O":
            start, open_kind = at, kind
    return found


def test_chunks_of_every_short_tagging():
    labels = [list(names) for length in range(5) for names in itertools.product(TAGS, repeat=length)]
    rng = np.random.default_rng(1)
    predicted = [[name if rng.random() < 0.8 else TAGS[rng.integers(7)] for name in names] for names in labels]
    by_type = metrics.ChunkF1.from_tags(TAGS).update(predicted, labels).by_type()
    assert list(by_type) == ["NP", "VP"]
    for kind, scores in by_type.items():
        mine, theirs = (
            {(number, *span) for number, names in enumerate(side) for span in spans(names) if span[0] == kind}
            for side in (predicted, labels)
        )
        assert scores == (len(mine), len(theirs), len(mine & theirs))
    assert metrics.ChunkF1.from_tags(TAGS, excluded=["NP"]).update(predicted, labels).read() == by_type["VP"]


def test_tag_names_with_hyphens_other_roles_and_no_role():
    names = ["B-work-of-art", "L-work-of-art", "U-PER", "NN", "NN", "-LRB-"]
    by_type = metrics.ChunkF1.from_tags(sorted(set(names))).update([names], [names]).by_type()
    assert {kind: s.correct for kind, s in by_type.items()} == {"work-of-art": 1, "PER": 1, "NN": 2, "-LRB-": 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.Accuracy().update(floats(2, 2), [0, 2]), "label 2 of example 1 is outside the 2 classes"),
        (lambda: metrics.Accuracy().update(floats(2, 2), [-1, 0]), "label -1 of example 0"),
        (lambda: metrics.Accuracy().update(floats(2, 2), [0]), "one entry for each example"),
        (lambda: metrics.Accuracy().update(floats(2, 2), [[0], [1]]), "one integer for each entry"),
        (lambda: metrics.Accuracy().update(floats(2, 2), [0.0, 1.0]), "must be integers"),
        (lambda: metrics.Accuracy().merge(metrics.Accuracy(2)), "same kind and settings"),
        (lambda: metrics.AUC().update([0.5, 1.5], [0, 1]), "example 1 is not between 0 and 1"),
        (lambda: metrics.AUC().add(jax.jit(metrics.AUC().count)(np.float32([2]), np.int32([1]))), "from 0 to 1"),
        (lambda: metrics.ChunkF1(1, "BIO"), "Choose one of IOB"),
        (lambda: metrics.ChunkF1(1, excluded=[3]), "'excluded' holds 3"),
        (lambda: metrics.ChunkF1(1).update(*[Ragged.from_sequences([[0], [3]])] * 2), "tag 3 of example 1"),
        (lambda: metrics.ChunkF1.from_tags(TAGS).update([["O"]], [["B-PP"]]), "'labels' holds the tag 'B-PP'"),
        (lambda: metrics.ChunkF1.from_tags(TAGS).update([["O"]], [["O", "O"]]), "2 tokens against 1"),
        (lambda: jax.eval_shape(metrics.Mean().update, floats(2)), "cannot be updated under jit"),
    ],
)
def test_mistakes_are_explained(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def random_texts(seed, count, longest):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(list("abcd"), rng.integers(longest))) for _ in range(count)]


@pytest.mark.parametrize(("count", "longest"), [(40, 30), (3, 8), (2, 6), (5, 4), (1, 1)])
def test_bleu_is_sacrebleus(count, longest):
    for seed in range(0, 20, 2):
        ours, theirs = random_texts(seed, count, longest), random_texts(seed + 1, count, longest)
        halves = [fnets.metrics.BLEU().update(ours[part], theirs[part]) for part in (slice(1), slice(1, None))]
        expected = sacrebleu.corpus_bleu(ours, [theirs], tokenize="none").score
        assert halves[0].merge(halves[1]).read() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("alphabet", "tokenize"),
    [("ab c,.", "13a"), ("我你好的。", "zh"), ("わたしは日本", "char")],
    ids=["latin", "zh", "ja"],
)
def test_bleu_and_chrf_of_raw_texts_with_several_references_are_sacrebleus(alphabet, tokenize):
    rng = np.random.default_rng(0)
    ours, first, second = (["".join(rng.choice(list(alphabet), rng.integers(30))) for _ in range(40)] for _ in range(3))
    second[::3] = [None] * 14
    references = [[text for text in own if text is not None] for own in zip(first, second, strict=True)]
    expected = sacrebleu.corpus_bleu(ours, [first, second], tokenize=tokenize).score
    assert metrics.BLEU().update(ours, references).read() == pytest.approx(expected) and expected > 1
    expected = sacrebleu.corpus_chrf(ours, [first, second]).score
    assert metrics.ChrF().update(ours, references).read() == pytest.approx(expected)


def test_bleu_chooses_its_tokenizer_anew_after_a_reset_and_merges_only_with_the_same_one():
    english = (["The cat sat on a mat."], ["The cat sat on the mat."])
    chinese = (["我今天很高兴见到你"], ["我今天很高兴见到他"])
    metric = metrics.BLEU().update(*english)
    with pytest.raises(ValueError, match="as '13a', and the other as 'zh'"):
        metric.merge(metrics.BLEU().update(*chinese))
    metric.reset()
    expected = sacrebleu.corpus_bleu(chinese[0], [chinese[1]], tokenize="zh").score
    assert metric.update(*chinese).read() == pytest.approx(expected) and expected > 50


def test_edit_distance_is_levenshteins():
    @functools.cache
    def edits(a, b):
        return (
            min(edits(a[1:], b) + 1, edits(a, b[1:]) + 1, edits(a[1:], b[1:]) + (a[0] != b[0]))
            if a and b
            else len(a + b)
        )

    ours, theirs = ([text.replace(" ", "") for text in random_texts(seed, 200, 9)] for seed in (0, 1))
    expected = [[edits(a, b), len(b)] for a, b in zip(ours, theirs, strict=True)]
    ids = [Ragged.from_sequences([list(text.encode()) for text in texts]) for texts in (ours, theirs)]
    assert fnets.metrics.EditDistance().count(*ids).tolist() == expected
    assert fnets.metrics.EditDistance().count(map(list, ours), map(" ".join, theirs)).tolist() == expected
    with pytest.raises(ValueError, match="1 sequences are predicted, but 2 expected"):
        fnets.metrics.EditDistance().update(["a"], ["a", "b"])


@pytest.mark.parametrize("metric", [metrics.BLEU, metrics.EditDistance])
@pytest.mark.parametrize(
    ("predicted", "labels", "message"),
    [
        ([["a", "b"]], [["a b"]], "sequence 0 of 'labels' holds 'a b', which is not one token"),
        ([[1]], [[[1]]], "which is not one token"),
        ({"id": "a"}, {"id": "b"}, "'predicted' must be a list of sequences, but got a dict"),
        ([[], [1]], ["1", "1"], "both as ids, or both as text"),
        (np.array([1, 2]), [1, 2], "sequence 0 of 'predicted' is an int"),
        (["a", None], ["a", "b"], "sequence 1 of 'predicted' is None"),
    ],
)
def test_what_is_no_list_of_sequences_is_refused(metric, predicted, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        metric().update(predicted, labels=labels)


def test_curves_draw_every_score_wherever_it_is_finite():
    epochs = [(2e-4, np.inf, 3.0, None), (1e-4, 3e-4, 9.0, None), (1e-4, None, np.nan, None)]
    page = curves([dict(zip(["loss", "valid_loss", "valid_bleu", "accuracy"], x, strict=True)) for x in epochs], 0)
    assert re.findall(r'alt="(.*?)\. "', page) == [
        "loss by epoch: training 0.0002 to 0.0001, validation 0.0003 to 0.0003",
        "bleu by epoch: validation 3.0 to 9.0",
    ]
    assert not any(b"nan" in base64.b64decode(svg) for svg in re.findall(r'base64,([^"]+)', page))


def test_a_report_is_sent_to_the_plot_that_suits_it():
    with pytest.raises(TypeError, match="that of a model that regresses. Call plots.predictions"):
        fnets.plots.precision_recall(fnets.tasks.Report(1, points=np.zeros((1, 1, 2))))
