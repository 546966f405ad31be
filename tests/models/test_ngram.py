import itertools
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets import Ragged
from fnets.data import Tokenizer
from fnets.models import Ngram
from fnets.ops._kernels import ngrams as kernel
from fnets.ops._kernels.ngrams import WAYS, _without_repeats, character_keys, ngram_keys, place
from fnets.recipes import NgramRecipe
from fnets.recipes._ngram import counting, table
from tests.support import assert_close, offsets_of, random_like, with_gradients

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


def letter_grams(word):
    marked = f"<{word}>"
    return {marked[start : start + n] for n in range(2, 6) for start in range(len(marked) - n + 1)}


def key_of_letters(gram):
    word = gram.strip("<>")
    keys = character_keys(np.array([ord(word[0]), *(-ord(c) for c in word[1:])], np.int32), np)
    return int(keys[2 * (len(gram) - 2) + gram.endswith(">")][-1])


def rows_of(params):
    return {key: row for key, row in zip(params["keys"].tolist(), params["rows"].tolist(), strict=True) if row}


def first_table(module, ids, targets, rows, tokenizer=None):
    examples = types.SimpleNamespace(task=None, ids=ids, targets=targets, rows=rows, tokenizer=tokenizer, min_count=1)
    return NgramRecipe(module).initialize(None, examples)


def initialized(targets, rows=None, sequences=TRAINING, **fields):
    classes = targets.shape[1] if targets.ndim == 2 else int(targets.max()) + 1
    module, ids = Ngram(vocab_size=WORDS, classes=classes, **fields), Ragged.from_sequences(sequences)
    rows = np.arange(len(sequences)) if rows is None else rows
    return module, first_table(module, ids, targets, rows)


def twin_features(params, keys_of_texts):
    x, known = np.zeros((len(keys_of_texts), len(params["w"])), np.float32), "keys" in params and rows_of(params)
    for vector, keys in zip(x, keys_of_texts, strict=True):
        for key in keys:
            if not known:
                vector[1 + key % (len(vector) - 1)] = 1
            elif row := known.get(key):
                vector[row] = params["scale"][row]
        vector /= np.linalg.norm(vector) or 1
    return x


def assert_agrees_with_twin(module, params, sequences, x):
    rng, classes = np.random.default_rng(0), module.classes
    weights = {n: rng.normal(size=params[n].shape).astype(np.float32) for n in ("w", "b", "common") if n in params}

    def twin(weights):
        w = weights["w"]
        if "columns" in params:
            w = jnp.einsum("rk,rkc->rc", w, np.eye(classes + 1, dtype=np.float32)[params["columns"], :-1])
            w = w.at[: len(weights["common"])].set(weights["common"])
        logits = x @ w + 0.05 * weights["b"][None]
        return jnp.concatenate([-logits, logits], 1) / 2 if classes == 2 else logits

    def with_gradients(function):
        return jax.jit(lambda w, *rest: (function(w, *rest), jax.grad(lambda w: jnp.sin(function(w, *rest)).sum())(w)))

    padding = [module.vocab_size - 1, 3, -7, 9999, 1] * 4
    words = Ragged(np.array([*itertools.chain(*sequences), *padding], np.int32), (offsets_of(map(len, sequences)),))
    found = with_gradients(lambda weights, words: module.apply({"params": params | weights}, words))(weights, words)
    assert_close(found, with_gradients(twin)(weights))


@pytest.fixture
def sparse_table(monkeypatch):
    """What a large table with many classes is."""
    monkeypatch.setattr(table, "_MOST_DENSE_WEIGHTS", 0)
    monkeypatch.setattr(table, "_MOST_COMMON_ROWS", 8)


@pytest.mark.twin
@pytest.mark.parametrize(("classes", "learned"), [(2, True), (3, False), (16, True), (40, True)])
def test_values_and_gradients_are_the_twins_whatever_the_padding(classes, learned, monkeypatch, sparse_table):
    monkeypatch.setattr(kernel, "_BLOCK_TOKENS", 16)
    module, params = initialized(np.arange(60) % classes, max_rows=None if learned else 50)
    params = params if learned else jax.eval_shape(module.init, jax.random.key(0), Ragged.from_sequences(BATCH))
    params = params if learned else params["params"]
    assert ("columns" in params) == (classes == 40)
    assert_agrees_with_twin(module, params, BATCH, twin_features(params, [map(key_of, ngrams(x)) for x in BATCH]))


def test_known_and_spelled_words_give_the_ngrams_of_their_characters():
    training = ["a cat sat", "cats scatter", "a tasty stew", "tt at a cat", "", "test a set"]
    texts = ["a cat cat", "", "scats a tastes", "aaaaaaaaaaaaat", "t", "sat tests", "ca"]
    tokenizer = Tokenizer.learn(training, spelling=True)
    module = Ngram(vocab_size=tokenizer.vocab_size, classes=3)
    params = first_table(module, tokenizer.encode(training), np.arange(6) % 3, np.arange(6), tokenizer)
    ids = {word: id for id, word in enumerate(tokenizer.vocabulary)}
    words = [map(key_of, ngrams([ids.get(word, 999) for word in text.split()])) for text in texts]
    seen = set().union(*map(letter_grams, " ".join(training).split()))
    letters = [map(key_of_letters, seen & set().union(*map(letter_grams, text.split()))) for text in texts]
    assert len({key_of_letters(gram) for gram in seen} & set(rows_of(params))) == len(seen)
    x = twin_features(params, words) * 0.55**0.5 + twin_features(params, letters) * 0.45**0.5
    assert_agrees_with_twin(module, params, tokenizer.encode(texts).to_list(), x)


def test_a_rare_row_has_weights_for_its_commonest_labels(sparse_table):
    labels = np.random.default_rng(0).integers(0, 40, 60)
    _, params = initialized(labels)
    for gram in set().union(*map(ngrams, TRAINING)):
        if (row := rows_of(params)[key_of(gram)]) >= len(params["common"]):
            counts = np.bincount(labels[[gram in ngrams(sequence) for sequence in TRAINING]], minlength=40)
            own = params["columns"][row][params["columns"][row] >= 0]
            assert len(set(own)) == len(own)
            assert sorted(counts[own]) == sorted(counts[counts > 0])[-table.OWN_CLASSES :]


def test_repeats_are_removed_exactly():
    rng = np.random.default_rng(0)
    rows, owner = rng.integers(0, 300, 20_000, np.int32), np.sort(rng.integers(0, 90, 20_000, np.int32))
    firsts = np.unique(owner * 300 + rows, return_index=True)[1]
    expected = np.zeros_like(rows)
    expected[firsts] = rows[firsts]
    np.testing.assert_array_equal(jax.jit(lambda *x: _without_repeats(*x, 90))(rows, owner), expected)


def test_keys_tell_ngrams_apart_and_stay_those_of_saved_tables():
    grams = set().union(*map(ngrams, TRAINING))
    assert len(set(map(key_of, grams))) == len(grams)
    assert [key_of(gram) for gram in [(0,), (None, 0), (1, 2, 3)]] == [4068589060, 3652569390, 2567789440]
    assert [key_of_letters(gram) for gram in ("<a", "ab>", "abcde")] == [2321839809, 126335478, 3158172736]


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
    texts, counts = occurs.sum(1), occurs @ having
    imbalance = (share @ share) / share.sum() * np.mean(1 / share)
    prior, luck = 4 * imbalance, 0.75 * (counts > 0)
    own = (counts - luck + (prior + luck.sum(1, keepdims=True) / share.sum()) * share) / (texts[:, None] + prior)
    evidence, rarity = (own * np.log(own / share) - own + share).sum(1), (np.log(61 / (1 + texts)) + 1) ** 2
    parts = ((0.4 / imbalance, evidence), (1 - 0.4 / imbalance, rarity))
    squares = sum(part * x / np.average(x, weights=texts) for part, x in parts)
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
    assert len(params["w"]) == 1 + 64
    assert {key_of((word,)) for word in range(WORDS - 1)} <= set(rows_of(params))


def test_thousands_of_classes_keep_their_keywords_in_a_small_table():
    labels, common = np.arange(4000) % 2000, np.random.default_rng(0).integers(2000, 5000, (4000, 30))
    ids = Ragged.from_sequences(np.column_stack([labels, common]))
    params = first_table(Ngram(vocab_size=5000, classes=2000), ids, labels, np.arange(4000))
    assert sum(x.nbytes for x in params.values()) < 50 << 20
    assert {key_of((word,)) for word in range(2000)} <= set(rows_of(params))


def test_a_large_corpus_is_sampled(monkeypatch):
    whole = set(rows_of(initialized(np.arange(60) % 3)[1]))
    monkeypatch.setattr(counting, "_MOST_TOKENS", 60)
    assert 60 < len(rows_of(initialized(np.arange(60) % 3)[1])) < len(whole) / 2


def test_texts_that_are_all_empty_give_an_empty_table():
    _, params = initialized(np.array([0, 1]), sequences=[[], []])
    assert not params["scale"].any()


def test_a_bad_id_is_an_error_or_nan_for_its_sequence_alone():
    module, params = initialized(np.arange(60) % 3)
    logits = jax.jit(module.apply)({"params": params}, Ragged.from_sequences([[1], [2, WORDS], [], [-1]]))
    assert np.isnan(logits).all(1).tolist() == [False, True, False, True]


@pytest.fixture(scope="module")
def model():
    return fnets.fit(Ngram(), fnets.data.sample(), epochs=2, valid_fraction=0, devices=1, progress=False)


@pytest.mark.slow
def test_it_learns_the_sample(model):
    assert fnets.evaluate(model, fnets.data.sample("test")).accuracy > 0.85


@pytest.mark.slow
def test_an_artifact_in_a_fresh_process_gives_each_text_its_own_result(model, tmp_path):
    texts = ["The plot was not good, not good.", "", "The acting was wonderful."]
    fnets.save(model, tmp_path / "m.fnets", platforms=["cpu"])
    program = "import sys, fnets; m = fnets.load(sys.argv[1]); [print(*m.probabilities([t])[0]) for t in sys.argv[2:]]"
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "m.fnets", *texts], text=True)
    assert_close(np.loadtxt(printed.splitlines()), model.probabilities(texts))


def test_a_few_dozen_examples_are_all_trained_on():
    data = fnets.data.sample()
    assert [NgramRecipe(Ngram()).defaults(data[:count], None)["valid_fraction"] for count in (48, 2000)] == [0, 0.05]


@pytest.mark.slow
def test_training_goes_on_from_a_model(model):
    again = fnets.fit(
        Ngram(dropout=0.2), fnets.data.sample()[:64], start_from=model, optimizer=optax.sgd(0.3), epochs=1,
        valid_fraction=0, progress=False,
    )  # fmt: skip
    np.testing.assert_array_equal(again.params["scale"], model.params["scale"])
    assert 0 < np.abs(again.params["w"] - model.params["w"]).max() < 0.1 * np.abs(model.params["w"]).max()


def test_a_table_of_another_order_is_refused(model):
    with pytest.raises(ValueError, match="its field 'order' is 3 there and 2 here"):
        fnets.fit(Ngram(order=2), fnets.data.sample()[:64], start_from=model)


def test_a_misspelt_word_is_read_by_its_characters(model):
    assert model.predict(["The plot was wonderfull.", "The plot was dulll."]) == ["pos", "neg"]


@pytest.mark.slow
def test_a_word_does_not_run_on_into_the_next_sequence(model):
    letters = np.asarray(model.params["letters"])
    word, rest = model.tokenizer.encode(["wonderfull"]).values.tolist(), np.flatnonzero(letters < 0)[:4].tolist()
    apart, together = (
        model.module.apply({"params": model.params}, fnets.Ragged.from_sequences(batch))
        for batch in ([word, [], rest][::-1], [word, [], rest])
    )
    assert_close(together, apart[::-1])


def test_characters_need_a_tokenizer_that_spells():
    with pytest.raises(ValueError, match="needs texts, and a tokenizer from"):
        fnets.fit(Ngram(characters=True), (TRAINING, np.arange(60) % 3))


@pytest.mark.slow
def test_a_sparse_table_learns_on_one_device_and_on_three_and_is_saved(sparse_table, tmp_path):
    data = [(f"the k{n % 20} of w{n % 7}", f"c{n % 20}") for n in range(60)]
    one, three = (fnets.fit(Ngram(), data, devices=count, epochs=2, progress=False) for count in (1, 3))
    assert_close(three.params, one.params, 1e-4)
    fnets.save(one, tmp_path / "m.fnets", platforms=["cpu"])
    texts, loaded = ["k7", "", "the k13 of wok"], fnets.load(tmp_path / "m.fnets")
    assert "columns" in loaded.params and loaded.predict(texts[::2]) == ["c7", "c13"]
    assert_close(loaded.probabilities(texts), one.probabilities(texts))


@pytest.mark.slow
def test_own_ids_with_several_labels_on_one_device_and_on_three():
    labels = [[name for word, name in ((1, "a"), (2, "b")) if word in sequence] for sequence in TRAINING]
    options = {"valid_fraction": 0, "class_weights": "balanced", "progress": False}
    one, three = (fnets.fit(Ngram(), (TRAINING, labels), devices=count, **options) for count in (1, 3))
    assert_close(three.params, one.params, 1e-4)
    assert one.predict(TRAINING) == labels
    with pytest.raises(ValueError, match="word id 11 in sequence 1 is outside the vocabulary of 11 ids"):
        one.predict([[1], [2, 11], *TRAINING[2:]])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*also occur in the training data")
def test_trec(public_data):
    model = fnets.fit(Ngram(), fnets.read(public_data / "trec/train.csv.gz"), progress=False)
    assert fnets.evaluate(model, fnets.read(public_data / "trec/test.csv.gz")).accuracy >= 0.882  # The linear peer.


@pytest.mark.parametrize(("rare", "rate"), [(100, 1.2), (20, 1.2), (5, 0.6)])
def test_the_steps_are_smaller_where_one_label_has_nearly_all_examples(rare, rate):
    data = fnets.read([("a", "rare")] * rare + [("b", "usual")] * (200 - rare))
    assert NgramRecipe(Ngram(hinge=True)).defaults(data, None)["learning_rate"] == pytest.approx(rate)


def test_the_memory_for_a_long_text_does_not_grow_with_the_classes():
    module, tokens = Ngram(vocab_size=WORDS, classes=2000, max_rows=100), 1 << 20
    words = Ragged(np.zeros(tokens, np.int32), (offsets_of([tokens]),))
    compiled = jax.jit(module.apply).lower(jax.eval_shape(module.init, jax.random.key(0), words), words).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 200 * tokens


def with_random_weights(params):
    return params | random_like({name: params[name] for name in ("w", "b", "common") if name in params})


def spelled_case():
    texts = [*fnets.data.sample("train").texts[:40], "unheard-of zzz naïve naïve"]
    tokenizer = Tokenizer.learn(texts[:30], spelling=True)
    module, ids = Ngram(vocab_size=tokenizer.vocab_size, classes=3), tokenizer.encode(texts)
    params = first_table(module, ids, np.arange(41) % 3, np.arange(30), tokenizer)
    continued = tokenizer.vocabulary.index("##e")  # Given as ids, a text may start in the middle of a word.
    return module, params, Ragged.from_sequences([*ids.to_list()[25:], [], [continued, 0, continued], [continued]])


def many_classes_case(monkeypatch):
    monkeypatch.setattr(table, "_MOST_DENSE_WEIGHTS", 0)
    monkeypatch.setattr(table, "_MOST_COMMON_ROWS", 4)
    module, params = initialized(np.arange(60) % 20)
    assert "columns" in params
    return module, params, Ragged.from_sequences(BATCH)


FOUND_CASES = {
    "words": lambda _: (*initialized(np.arange(60) % 2), Ragged.from_sequences(BATCH)),
    "only empty texts": lambda _: (*initialized(np.arange(60) % 3), Ragged.from_sequences([[], []])),
    "characters": lambda _: spelled_case(),
    "many classes": many_classes_case,
}


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize("case", FOUND_CASES)
def test_ngrams_that_the_host_finds_give_what_the_program_gives(monkeypatch, case):
    monkeypatch.setattr(counting, "_BLOCK", 16)
    module, params, ids = FOUND_CASES[case](monkeypatch)
    params = with_random_weights(params)
    weights = {name: x for name, x in params.items() if x.dtype == np.float32}
    run = with_gradients(lambda weights, x: module.apply({"params": params | weights}, x))
    assert_close(run(weights, NgramRecipe(module).precompute(params, ids)), run(weights, ids))


def test_only_a_plain_ngram_with_known_ids_gets_its_ngrams_from_the_host():
    class Own(Ngram):
        pass

    module, params = initialized(np.arange(60) % 2)
    assert NgramRecipe(Own(vocab_size=WORDS, classes=2)).precompute(params, Ragged.from_sequences(BATCH)) is None
    for id in (-1, WORDS):
        assert NgramRecipe(module).precompute(params, Ragged.from_sequences([[id]])) is None


@pytest.mark.slow
def test_fit_learns_the_same_from_ngrams_that_the_host_has_found(monkeypatch):
    data = fnets.data.sample("train")[:300]
    assert fnets.fitting.prepare(Ngram(), data).batches.data["inputs"].row_shape == (2,)
    fast = fnets.fit(Ngram(), data, epochs=2, progress=False)
    monkeypatch.setattr(NgramRecipe, "precompute", lambda *_: None)
    plain = fnets.fit(Ngram(), data, epochs=2, progress=False)
    assert_close(fast.params, plain.params, 1e-4)
    assert fast.history[-1]["valid_loss"] == pytest.approx(plain.history[-1]["valid_loss"], 1e-4)
