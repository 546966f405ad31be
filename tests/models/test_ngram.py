import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets import Ragged
from fnets.models import Ngram, _ngram
from fnets.ops._kernels import ngrams as kernel
from fnets.ops._kernels.ngrams import WAYS, _without_repeats, ngram_keys, place
from tests.support import assert_close, jit, offsets_of

pytestmark = pytest.mark.usefixtures("quick_compiles")

WORDS = 12
TRAINING = [np.random.default_rng(n).integers(0, WORDS - 1, n % 9).tolist() for n in range(60)]
BATCH = [[3, 3, 3, 3, 1, 3, 3], [], [11], TRAINING[8], [0], TRAINING[8], [], TRAINING[17] * 3]


def ngrams(sequence, orders=3):
    """The plain definition: the set of n-grams, in which None stands before the first word."""
    padded = [None] * orders + list(sequence)
    return {tuple(padded[end - n : end]) for end in range(orders + 1, len(padded) + 1) for n in range(1, orders + 1)}


def key_of(ngram):
    words = np.array([word for word in ngram if word is not None])
    return int(ngram_keys(words, np.arange(len(words)) == 0, len(ngram), np)[-1][-1])


def rows_of(params):
    return {key: row for row, key in enumerate(params["keys"].tolist(), 1) if params["scale"][row]}


def initialized(targets, rows=None, sequences=TRAINING, **fields):
    classes = targets.shape[1] if targets.ndim == 2 else int(targets.max()) + 1
    module, ids = Ngram(vocab_size=WORDS, classes=classes, **fields), Ragged.from_sequences(sequences)
    rows = np.arange(len(sequences)) if rows is None else rows
    return module, module.initialize(ids, targets, rows)


def twin_features(params, sequences):
    x = np.zeros((len(sequences), len(params["w"])), np.float32)
    for vector, sequence in zip(x, sequences, strict=True):
        for key in map(key_of, ngrams(sequence)):
            if "keys" not in params:
                vector[1 + key % (len(vector) - 1)] = 1
            elif row := rows_of(params).get(key):
                vector[row] = params["scale"][row]
        vector /= np.linalg.norm(vector) or 1
    return x


@pytest.mark.parametrize(("classes", "learned"), [(2, True), (3, True), (3, False), (20, True)])
def test_values_and_gradients_are_the_twins_whatever_the_filler(classes, learned, monkeypatch):
    monkeypatch.setattr(kernel, "_BLOCK_TOKENS", 16)
    module, params = initialized(np.arange(60) % classes, max_rows=None if learned else 50)
    params = params if learned else jax.eval_shape(module.init, jax.random.key(0), Ragged.from_sequences(BATCH))
    params = params if learned else params["params"]
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(size=params[name].shape).astype(np.float32) for name in "wb"}
    x = twin_features(params | weights, BATCH)

    def twin(weights):
        logits = x @ weights["w"] + 0.05 * weights["b"][None]
        return jnp.concatenate([-logits, logits], 1) / 2 if classes == 2 else logits

    def with_gradients(function):
        return jit(lambda w, *rest: (function(w, *rest), jax.grad(lambda w: jnp.sin(function(w, *rest)).sum())(w)))

    filled = np.array([word for sequence in BATCH for word in sequence] + [3, 3, -7, 99, 1] * 4, np.int32)
    words = Ragged(filled, (offsets_of(map(len, BATCH)),))
    found = with_gradients(lambda weights, words: module.apply({"params": params | weights}, words))(weights, words)
    assert_close(found, with_gradients(twin)(weights))


def test_repeats_are_removed_exactly():
    rng = np.random.default_rng(0)
    rows, owner = rng.integers(0, 300, 20_000, np.int32), np.sort(rng.integers(0, 90, 20_000, np.int32))
    firsts = np.unique(owner * 300 + rows, return_index=True)[1]
    expected = np.zeros_like(rows)
    expected[firsts] = rows[firsts]
    np.testing.assert_array_equal(jit(lambda *x: _without_repeats(*x, 90))(rows, owner), expected)


def test_keys_tell_ngrams_apart_and_stay_those_of_saved_tables():
    grams = set().union(*map(ngrams, TRAINING))
    assert len(set(map(key_of, grams))) == len(grams)
    assert [key_of(gram) for gram in [(0,), (None, 0), (1, 2, 3)]] == [4068589060, 3652569390, 2567789440]


def test_a_bucket_keeps_its_earliest_keys():
    slots = place(np.array([10, 3, 12, 14, 16, 18, 5], np.uint32), 2)
    assert slots.tolist() == [0, WAYS, 1, 2, 3, -1, WAYS + 1]


@pytest.mark.parametrize("several", [False, True])
def test_scales_follow_their_formula(several):
    having = np.random.default_rng(0).random((60, 3)) < [0.1, 0.3, 0.6] if several else np.arange(60) % 7 % 3
    _, params = initialized(having)
    having = having if several else np.eye(3, dtype=bool)[having]
    rows, share = rows_of(params), having.mean(0)
    grams = [gram for gram in set().union(*map(ngrams, TRAINING)) if key_of(gram) in rows]
    occurs = np.array([[gram in ngrams(sequence) for sequence in TRAINING] for gram in grams], float)
    texts = occurs.sum(1)
    own = (occurs @ having + 1.5 * share) / (texts[:, None] + 1.5)
    evidence, rarity = (own * np.log(own / share) - own + share).sum(1), (np.log(61 / (1 + texts)) + 1) ** 3
    squares = sum(part * x / np.average(x, weights=texts) for part, x in ((0.6, evidence), (0.4, rarity)))
    size = np.sqrt(squares) * [0.75 ** (len(gram) - 1) for gram in grams]
    assert len(grams) == len(rows) > 0.98 * len(set().union(*map(ngrams, TRAINING)))
    np.testing.assert_allclose(params["scale"][[rows[key_of(g)] for g in grams]], 255 * size / size.max(), atol=0.501)


@pytest.mark.parametrize("several", [False, True])
def test_held_out_examples_leave_no_trace(several):
    targets, rows = np.eye(3, dtype=bool)[np.arange(60) % 3] if several else np.arange(60) % 3, np.arange(10, 50)
    alone = initialized(targets[rows], sequences=TRAINING[10:50])[1]
    jax.tree.map(np.testing.assert_array_equal, initialized(targets, rows)[1], alone)


def test_a_full_table_keeps_the_frequent_ngrams():
    _, params = initialized(np.arange(60) % 3, max_rows=64)
    assert len(params["keys"]) == 64
    assert {key_of((word,)) for word in range(WORDS - 1)} <= set(rows_of(params))


def test_hundreds_of_classes_get_a_bounded_table():
    ids = Ragged.from_sequences(np.random.default_rng(0).integers(0, 5000, (1000, 60)))
    params = Ngram(vocab_size=5000, classes=500).initialize(ids, np.arange(1000) % 500, np.arange(1000))
    assert params["w"].shape[1] == 500
    assert params["w"].nbytes < 65 << 20


def test_a_large_corpus_is_sampled(monkeypatch):
    whole = set(rows_of(initialized(np.arange(60) % 3)[1]))
    monkeypatch.setattr(_ngram, "_MOST_TOKENS", 60)
    assert 60 < len(rows_of(initialized(np.arange(60) % 3)[1])) < len(whole) / 2


def test_texts_that_are_all_empty_give_an_empty_table():
    _, params = initialized(np.array([0, 1]), sequences=[[], []])
    assert not params["scale"].any()


def test_a_bad_id_is_an_error_or_nan_for_its_sequence_alone():
    module, params = initialized(np.arange(60) % 3)
    logits = jit(module.apply)({"params": params}, Ragged.from_sequences([[1], [2, WORDS], [], [-1]]))
    assert np.isnan(logits).all(1).tolist() == [False, True, False, True]


@pytest.fixture(scope="module")
def model(quick_compiles):
    return fnets.fit(Ngram(), fnets.data.sample(), epochs=2, valid_fraction=0, devices=1, progress=False)


def test_it_learns_the_sample(model):
    assert fnets.evaluate(model, fnets.data.sample("test")).accuracy > 0.85


def test_an_artifact_in_a_fresh_process_gives_each_text_its_own_result(model, tmp_path):
    texts = ["The plot was not good, not good.", "", "The acting was wonderful."]
    fnets.save(model, tmp_path / "m.fnets")
    program = "import sys, fnets; m = fnets.load(sys.argv[1]); [print(*m.probabilities([t])[0]) for t in sys.argv[2:]]"
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "m.fnets", *texts], text=True)
    assert_close(np.loadtxt(printed.splitlines()), model.probabilities(texts))


def test_a_few_dozen_examples_are_all_trained_on():
    data = fnets.data.sample()
    assert [Ngram().defaults(data[:count])["valid_fraction"] for count in (48, 2000)] == [0, 0.1]


def test_training_goes_on_from_a_model(model):
    again = fnets.fit(
        Ngram(dropout=0.2), fnets.data.sample()[:64], start_from=model, optimizer=optax.sgd(1), epochs=1,
        valid_fraction=0, progress=False,
    )  # fmt: skip
    np.testing.assert_array_equal(again.params["scale"], model.params["scale"])
    assert 0 < np.abs(again.params["w"] - model.params["w"]).max() < 0.1 * np.abs(model.params["w"]).max()


def test_a_table_of_another_order_is_refused(model):
    with pytest.raises(ValueError, match="its field 'order' is 3 there and 2 here"):
        fnets.fit(Ngram(order=2), fnets.data.sample()[:64], start_from=model)


def test_own_ids_with_several_labels_on_one_device_and_on_three():
    labels = [[name for word, name in ((1, "a"), (2, "b")) if word in sequence] for sequence in TRAINING]
    options = {"valid_fraction": 0, "class_weights": "balanced", "progress": False}
    one, three = (fnets.fit(Ngram(), (TRAINING, labels), devices=count, **options) for count in (1, 3))
    assert_close(three.params, one.params, 1e-4)
    assert one.predict(TRAINING) == labels
    with pytest.raises(ValueError, match="word id 11 in sequence 1 is outside the vocabulary of 11 ids"):
        one.predict([[1], [2, 11], *TRAINING[2:]])


@pytest.mark.filterwarnings("ignore:.*also occur in the training data")
def test_trec(public_data):
    model = fnets.fit(Ngram(), fnets.read(public_data / "trec/train.csv.gz"), progress=False)
    assert fnets.evaluate(model, fnets.read(public_data / "trec/test.csv.gz")).accuracy >= 0.89


def test_the_memory_for_a_long_text_does_not_grow_with_the_classes():
    module, tokens = Ngram(vocab_size=WORDS, classes=2000, max_rows=100), 1 << 20
    words = Ragged(np.zeros(tokens, np.int32), (offsets_of([tokens]),))
    compiled = jax.jit(module.apply).lower(jax.eval_shape(module.init, jax.random.key(0), words), words).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * tokens
