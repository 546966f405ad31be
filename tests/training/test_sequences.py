"""The tasks generate and transcribe, from reading to a loaded artifact."""

import json
import warnings

import jax
import numpy as np
import pytest
import sacrebleu

import fnets
from fnets import Ragged, _cli, models, tasks
from fnets._cli import commands
from fnets._core import real_arrays
from fnets.data import Tokenizer
from fnets.inference._probe import _most_examples_agree
from tests.export.specimens import MODULES, texts, untrained
from tests.support import assert_close
from tests.training.tiny import assert_same_weights

pytestmark = pytest.mark.usefixtures("standard_promotion")
SOUNDS = {"a": "a", "b": "A", "c": "<k> =s"}  # Case and markup are the tokens' own.
SMALL = models.Seq2Seq(architecture="transformer", width=32, depth=1, heads=2, dropout=0.0, beam=3, n_best=2)


def spoken(word):
    return " ".join(map(SOUNDS.get, word))


def words(count, seed=0):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list(SOUNDS), rng.integers(1, 5))) for _ in range(count)]


def fit(module, count, **options):
    options = {
        "inputs": "characters",
        "task": "generate",
        "valid_fraction": 0,
        "devices": 1,
        "progress": False,
    } | options
    return fnets.fit(module, [(word, spoken(word)) for word in words(count)], **options)


@pytest.fixture(scope="module")
def speller():
    return fit(SMALL, 640, epochs=20, batch_size=32, learning_rate=0.01)


@pytest.mark.slow
def test_it_learns_and_an_answer_is_its_own(speller):
    given = words(40, seed=1)
    assert speller.predict(given) == list(map(spoken, given))
    found = speller.n_best(["", *given])
    assert found[0] == [("", 0)] and all(len(own) == 2 and 0 > own[0][1] > own[1][1] for own in found[1:])
    for own, alone in zip(found[1:], speller.n_best(given[::-1] + ["b"] * 3)[-4::-1], strict=True):
        assert [text for text, _ in own] == [text for text, _ in alone]
        assert_close([score for _, score in own], [score for _, score in alone])
    assert speller.predict([]) == []
    with pytest.warns(UserWarning, match="characters are unknown to the model"):
        assert set(speller.predict(["aßa"])[0].split()) <= set(speller.task_spec.tokens)


def test_a_source_past_the_limit_is_an_error():
    model = untrained(MODULES["Seq2Seq"].clone(max_source_length=5), tasks.Generate("xyz"))
    with pytest.raises(ValueError, match="example 1 has 6 tokens, more than max_source_length=5"):
        model.module.apply({"params": model.params}, *model.encode(texts([5, 6])))


@pytest.mark.slow
def test_a_report_counts_edits_and_takes_unknown_tokens(speller):
    examples = [("abab", "a A a A"), ("ab", "a new"), ("", ""), ("ca", "a")]
    with warnings.catch_warnings(action="ignore"):
        report = fnets.evaluate(speller, examples)
    assert (report.accuracy, report.error_rate) == (0.5, 3 / 7) and 0 < report.bleu < 100
    assert [mistake[:3] for mistake in report.mistakes] == [("ca", "a", "<k> =s a"), ("ab", "a new", "a A")]
    assert "Worst mistakes" in repr(report) and "&lt;k&gt;" in report._repr_html_()
    assert json.loads(json.dumps(report.to_dict()))["error_rate"] == 3 / 7


@pytest.mark.slow
def test_an_answer_that_is_cut_off_is_reported_and_devices_change_nothing(speller):
    def with_limit(devices):
        parts = {"inputs": speller.inputs, "task": speller.task_spec, "devices": devices}
        return fnets.Model.from_module(speller.module.clone(max_length=3), speller.params, **parts)

    with pytest.warns(UserWarning, match="1 of 2 answers were cut off .* example 1"):
        assert with_limit(1).predict(["ab", "abab"]) == ["a A", "a A a"]
    many = speller.encode(words(700))
    one, two = (with_limit(devices).run(many) for devices in (1, 2))
    assert_close(one, two)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["transformer", "lstm"])
def test_the_search_scores_as_training_does(architecture):
    model = untrained(
        MODULES["Seq2Seq"].clone(architecture=architecture, depth=2, length_penalty=0.0), tasks.Generate("xyz")
    )
    (source,), apply = (
        model.encode(texts([3, 1, 20])),
        jax.jit(lambda *x: model.module.apply({"params": model.params}, *x)),
    )
    found = apply(source)
    whole = [
        [*own[1], *[0] * (not cut[1])] for own, cut in zip(found.tokens.to_list(), found.is_cut.to_list(), strict=True)
    ]
    targets = Ragged.from_sequences(whole)
    losses = fnets.ops.cross_entropy(apply(source, *model.task_spec.training_arguments(targets)), targets)
    assert_close([-sum(own) for own in losses.to_list()], [own[1] for own in found.scores.to_list()], 1e-4)


@pytest.mark.slow
def test_devices_and_checkpoints_change_nothing(tmp_path):
    def stop(_):
        raise KeyboardInterrupt

    options = {"epochs": 2, "batch_size": 7, "optimizer": fnets.optimizers.adagrad, "learning_rate": 1e-3}
    with pytest.raises(KeyboardInterrupt):
        fit(SMALL, 30, **options, checkpoints=tmp_path, on_epoch=stop)
    resumed = fit(SMALL, 30, **options, checkpoints=tmp_path)
    assert_same_weights(resumed, whole := fit(SMALL, 30, **options))
    losses = ([epoch["loss"] for epoch in model.history] for model in (whole, fit(SMALL, 30, **options, devices=3)))
    assert_close(*losses, 1e-4)


@pytest.mark.slow
def test_the_command_line(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(commands, "own_the_process", lambda: None)
    monkeypatch.setattr("fnets._cli.training.default_module", lambda data: SMALL)
    (tmp_path / "words.csv").write_text("source,target\n" + "".join(f"{w},{spoken(w)}\n" for w in words(640)))
    (tmp_path / "new.txt").write_text("cab\n\n")

    def run(command):
        assert not _cli.main(command.split())
        return capsys.readouterr().out.splitlines()

    run("train words.csv --task generate --input source:characters --label target -o m --n-best 3 --epochs 20")
    assert run("predict m new.txt") == ["<k> =s a A", ""]
    assert run("predict m new.txt --csv")[:2] == ["input text,text", "cab,<k> =s a A"]
    record = json.loads(run("predict m new.txt --json")[0])
    assert (record["text"], record["is_cut"], len(record["n_best"])) == ("<k> =s a A", False, 3)
    assert json.loads(run("evaluate m words.csv --json")[0])["error_rate"] < 0.01


def test_targets_are_read_as_they_are():
    rows = [("x", "Ab  ab"), ("y", ["NA", 1]), ("z", ""), ("w", None)]
    with pytest.warns(UserWarning) as said:
        data = fnets.read(rows, task="generate")
    assert data.labels == ["Ab  ab", "NA 1", ""] and "4 different target tokens" in repr(data) and len(said) == 2
    task = tasks.Generate.learn(data, subwords=False)
    assert task.targets(data).to_list() == [[1, 2, 0], [3, 4, 0], [0]]
    with pytest.raises(ValueError, match="The token 'new' at row 1 is not among the model's. Correct it"):
        task.conform(fnets.read([("x", "Ab"), ("y", "ab new")], task="generate"), training=True)
    with pytest.raises(ValueError, match="row 0 is .* a token is a string with no space"):
        fnets.read([("x", ["a b", 1])], task="transcribe")


def test_a_tokenizer_splits_the_targets_and_joins_the_answers():
    pieces = Tokenizer.from_words(["[UNK]", "un", "##do", "it"])
    task = tasks.Transcribe.learn(fnets.read([("x", "undo it")], task="generate"), tokenizer=pieces)
    again = tasks.make_task(tasks.Transcribe, [], json.loads(json.dumps(task.options)))
    assert again.encode(["undo it"]).to_list() == [[2, 3, 4]] and again.decode(task.encode(["undo it", ""])) == [
        "undo it",
        "",
    ]


@pytest.mark.parametrize(
    ("module", "task", "message"),
    [
        (None, "transcribe", "target at row 1 needs 3 frames.* its input has 2"),
        (models.TCN(), "generate", "takes 2 arguments in training, but TCN does not"),
        (SMALL, "classify", "Give it the task 'generate'"),
        (SMALL.clone(n_best=9), "generate", "a beam of 3 cannot give the 9 best"),
        (SMALL.clone(architecture="rnn"), "generate", "must be 'lstm' or 'transformer'"),
    ],
)
def test_a_mistake_is_named_before_training(module, task, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fnets.fit(module, [("abc", "a b"), ("aa", "a a")], inputs="characters", task=task, progress=False)


@pytest.mark.parametrize(("task", "net"), [("generate", models.Seq2Seq), ("transcribe", models.TCN)])
def test_the_task_chooses_the_net_for_frames(task, net):
    assert type(fnets.fitting.default_module(fnets.read([(np.ones((3, 2)), "a")], task=task))) is net


def test_under_coarse_rounding_a_probe_forgives_one_search_that_went_another_way():
    def answers(*tokens):
        return {"tokens": Ragged.from_sequences(tokens), "scores": np.float32([-len(own) for own in tokens])}

    expected = real_arrays(answers([1], [], [2, 2], [3]))
    assert _most_examples_agree(expected, answers([1], [], [2, 1, 1], [3]))
    assert not _most_examples_agree(expected, answers([1], [], [2, 1, 1], [2]))


def test_even_batches_hold_every_example_once_and_about_as_many_tokens():
    lengths = np.random.default_rng(0).integers(0, 100, 1003)
    data = Ragged.from_offsets(np.zeros(lengths.sum(), np.int32), np.cumsum([0, *lengths]))
    first, second = map(fnets.training.Batches(data, batch_size=20, even=True).plan, (0, 1))
    assert sorted(np.concatenate(first)) == list(range(1003)) and len(first[-1]) == 3
    assert np.ptp([lengths[which].sum() for which in first[:-1]]) < 50
    assert not {frozenset(which) for which in first} & {frozenset(which) for which in second}


def test_without_subwords_rare_words_share_a_token():
    data = fnets.read([("x", f"the end {n}") for n in range(1100)], task="generate")
    task = tasks.Generate.learn(data, subwords=False)
    assert task.tokens == ["the", "end", "<unk>"] and task.encode(["the 7"]).to_list() == [[1, 3]]


@pytest.mark.parametrize("kind", [tasks.Generate, tasks.Transcribe])
def test_any_text_comes_back_as_it_was_spelled(kind):
    targets = [f"{greeting}, {name}!" for greeting in ("Hello", "Grüß dich", "你好") for name in ("Ann", "Bo", "小明")]
    learned = kind.learn(fnets.read([("x", target) for target in targets * 3], task=kind))
    task = kind(**json.loads(json.dumps(learned.options)))
    texts = [*targets, "", " ", "  Two  spaces\tand\na LINE. ", "नमस्ते। e\u0301 😀 <0x41> <unk> ▁"]
    assert tasks.Transcribe(tokenizer=task.tokenizer).decode(task.encode(texts)) == texts
    assert task.encode(["Hello, 小明!"]).lengths.tolist() == [5 if kind is tasks.Generate else 10]


def test_targets_that_are_tokens_stay_so():
    phones = ["t͡ʃ", "a:", "@", "9y", "N"]
    targets = [" ".join(np.random.default_rng(seed).choice(phones, 4)) for seed in range(30)]
    assert set(tasks.Generate.learn(fnets.read([("x", x) for x in targets], task="generate")).tokens) == set(phones)


def test_no_piece_spells_out_what_one_target_says():
    secret = " ".join(f"zqxjkv{ending}" for ending in "abcdefgh")
    data = fnets.read([("x", "Just a quick, lazy, vexed jay.")] * 9 + [("y", secret)], task="generate")
    tokens = tasks.Generate.learn(data).tokens
    assert " quick" in tokens and not any("zq" in token for token in tokens)


def test_sources_keep_their_case_and_single_words_are_spelled():
    def tokens(pairs, text):
        return fnets.fitting.prepare(SMALL, pairs, "generate").examples.tokenizer.tokens(text)

    assert tokens([("from China", "a b"), ("from china", "b a")] * 8, " China \t china\n") == [" China", " china"]
    assert tokens([(f"word{number}", "a b") for number in range(30)], "word7") == list("word7")


def test_a_source_far_longer_than_those_of_training_is_marked():
    examples = fnets.fitting.prepare(SMALL, [("a b c", "x y"), ("b", "y x")] * 8, "generate").examples

    def backend(encoded):
        none = Ragged.from_sequences([[0.0]] * len(encoded[0]))
        return {"tokens": Ragged.from_sequences([[[1]]] * len(encoded[0])), "scores": none, "is_cut": none}

    model = fnets.runtime.HostModel(examples.inputs, backend, tasks.Generate(**examples.task.options))
    assert [record.get("beyond_training") for record in model.records(["a b c a", "a b c " * 30])] == [None, True]
    with pytest.warns(UserWarning, match="1 of 2 sources are over twice as long .* first example 1"):
        model.predict(["a", "a b c " * 30])


def test_the_targets_of_one_source_are_its_references():
    pairs = [("car", "das rote Auto."), ("car", "der rote Wagen."), ("house", "Ein Haus, hier."), ("house", "Ein Heim")]
    lists = [{"source": a, "references": [b, d]} for (a, b), (_, d) in zip(pairs[::2], pairs[1::2], strict=True)]
    data = fnets.read(pairs, task="generate")
    assert list(fnets.read(lists, text="source", task="generate")) == pairs
    task = tasks.Transcribe.learn(data)
    answers = ["der rote Wagen.", "Ein Haus, dort."]
    report = task.report(task.encode(np.repeat(answers, 2).tolist()), data)
    references = [data.labels[::2], data.labels[1::2]]
    assert (report.examples, report.accuracy, report.error_rate) == (2, 0.5, pytest.approx(1 / 6))
    assert report.bleu == pytest.approx(sacrebleu.corpus_bleu(answers, references).score)
    assert report.chrf == pytest.approx(sacrebleu.corpus_chrf(answers, references).score)
