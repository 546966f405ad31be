"""What `fit` learns from pairs, conversations and plain texts, with and without adapters."""

import json
import zipfile

import jax
import numpy as np
import optax
import pytest

import fnets
from fnets.models import Encoder, LanguageModel
from fnets.runtime import unpack_arrays
from tests.language import cases
from tests.models import pretrained_cases
from tests.support import assert_close

pytestmark = [pytest.mark.usefixtures("standard_promotion"), pytest.mark.filterwarnings("ignore:.*an empty label")]

PAIRS = [("a good film", " good ."), ("", "a film"), ("a bad film . " * 9, "bad"), ("user", ""), ("bad", " bad film")]
ANSWERED = [*cases.CHAT, {"role": "assistant", "content": "good film"}]
QUIET = {"valid_fraction": 0, "progress": False}


def net_of(folder):
    return LanguageModel.from_pretrained(folder, dropout=0.0)


def stretches_of(model, data):
    """The texts of each example, of which every second is learned."""
    targets = model.task_spec.targets(model.task_spec.conform(data)).to_list()
    vocabulary = model.tokenizer.vocabulary
    return [["".join(vocabulary[id] for id in ids).replace("Ġ", " ") for ids in own] for own in targets]


def test_the_loss_is_on_targets_on_the_assistants_turns_or_on_whole_texts(model_of):
    model = model_of("gpt2")
    assert stretches_of(model, fnets.read(PAIRS[:2], task="generate")) == [
        ["a good film", " good .</s>"],
        ["<s>", "a film</s>"],
    ]
    assert stretches_of(model, fnets.read(["a film"], task="generate")) == [["<s>", "a film</s>"]]
    (turns,) = stretches_of(model, fnets.read([ANSWERED], task="generate"))
    assert [text.strip() for text in turns[1::2]] == ["bad .</s>", "good film</s>"]


def test_a_given_batch_size_is_not_multiplied_by_the_default_accumulation(folder_of, monkeypatch):
    monkeypatch.setattr("fnets.recipes._language._TOKENS_AT_ONCE", 1)

    def sizes(**options):
        settings = fnets.fitting.prepare(net_of(folder_of("llama")), PAIRS, **options).settings
        return settings.batch_size, settings.accumulate

    assert sizes() == (1, 8)
    assert sizes(batch_size=4) == (4, 1)
    assert sizes(batch_size=4, accumulate=2) == (4, 2)


@pytest.mark.thinned
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_the_training_loss_is_that_of_log_likelihood(folder_of, model_of, kind):
    tuned = fnets.fit(net_of(folder_of(kind)), PAIRS, epochs=1, batch_size=5, devices=1, **QUIET)
    total = sum(model_of(kind).log_likelihood(*zip(*PAIRS, strict=True), end=True))
    examples = tuned.task_spec.targets(fnets.read(PAIRS, task="generate")).to_list()
    assert tuned.history[0]["loss"] == pytest.approx(-total / sum(len(own[1]) for own in examples), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "lora"), [("gpt2", None), ("flan", 2)])
def test_three_devices_and_batches_in_parts_give_what_one_gives(folder_of, kind, lora):
    def tuned(**options):
        options |= {"epochs": 2, "optimizer": optax.sgd(0.1), "lora": lora, "even_batches": False}
        return fnets.fit(net_of(folder_of(kind)), PAIRS[:4], **options, **QUIET).params

    expected = tuned(batch_size=4, accumulate=1, devices=1)
    assert_close(tuned(batch_size=4, accumulate=1, devices=3), expected)
    assert_close(tuned(batch_size=2, accumulate=2, devices=1), expected)


@pytest.mark.slow
def test_it_learns_its_pairs_and_goes_on_from_an_artifact(folder_of, tmp_path):
    pairs = [("good", " a good film ."), ("bad", " bad .")] * 4
    tuned = fnets.fit(net_of(folder_of("qwen3")), pairs, epochs=60, learning_rate=0.02, **QUIET)
    assert tuned.generate(["good", "bad"]) == [" a good film .", " bad ."]
    with pytest.warns(UserWarning, match="also occur in the training data"):
        assert fnets.evaluate(tuned, pairs).accuracy == 1
    fnets.save(tuned, tmp_path / "m.fnets", platforms=["cpu"])
    loaded = fnets.load(tmp_path / "m.fnets")
    further = fnets.fit(loaded.module, pairs, start_from=loaded, epochs=1, mixed_precision=True, **QUIET)
    assert further.history[0]["loss"] < 0.2


class Stopped(Exception):
    pass


def stop(model):
    if len(model.history) == 2:
        raise Stopped


@pytest.mark.slow
def test_a_checkpoint_holds_only_the_adapters_and_the_model_has_them_merged(folder_of, model_of, tmp_path):
    def tuned(**options):
        return fnets.fit(net_of(folder_of("llama")), PAIRS, lora=2, epochs=3, learning_rate=0.01, **options, **QUIET)

    with pytest.raises(Stopped):
        tuned(checkpoints=tmp_path, on_epoch=stop)
    published = model_of("llama").params
    with zipfile.ZipFile(next(filter(zipfile.is_zipfile, tmp_path.iterdir()))) as checkpoint:
        stored = unpack_arrays(checkpoint.read("params.safetensors"))
    assert {name.rpartition(".")[2] for name in stored} == {"lora_down", "lora_up"}
    model = tuned(checkpoints=tmp_path)
    assert_close(model.params, tuned().params)
    changes = jax.tree.map(np.subtract, model.params, published)
    assert not changes["words"]["w"].any()
    assert np.linalg.matrix_rank(changes["decoder"]["blocks"]["fc2"]["w"], tol=1e-5).tolist() == [2, 2]
    before, after = (own.log_likelihood(*zip(*PAIRS, strict=True)) for own in (model_of("llama"), model))
    assert sum(after) > sum(before)


@pytest.mark.slow
def test_an_encoder_takes_adapters_too(tmp_path):
    folder = pretrained_cases.write(tmp_path, {})
    examples = [("a good film", "pos"), ("a bad film", "neg")] * 4
    model = fnets.fit(Encoder.from_pretrained(folder), examples, lora=1, epochs=3, learning_rate=0.01, **QUIET)
    published = dict(jax.tree.leaves_with_path(fnets.pretrained(folder).params))
    found = dict(jax.tree.leaves_with_path(model.params))
    changes = [np.subtract(found[path], weights) for path, weights in published.items()]
    ranks = {int(np.max(np.linalg.matrix_rank(change, tol=1e-5))) for change in changes}
    assert ranks == {0, 1}
    assert "lora" not in str(list(found))


@pytest.mark.parametrize(
    ("kind", "data", "options", "message"),
    [
        ("gpt2", [("a", "b"), ("a " * 300, "b")], {}, "The example at .*1.* tokens, but the model's context holds 200"),
        ("gpt2", [cases.CHAT[:1]], {}, "has no answer with the role 'assistant'"),
        ("t5", ["a film"], {}, "learns from pairs"),
        ("gpt2", PAIRS, {"task": "classify"}, "tuned for task='generate'"),
        ("gpt2", PAIRS, {"lora": 99}, "lora=99 is more than the rank"),
    ],
)
def test_mistakes_are_named(folder_of, kind, data, options, message):
    with pytest.raises(ValueError, match=message):
        fnets.fit(net_of(folder_of(kind)), data, **options, **QUIET)


def test_a_net_without_published_weights_takes_no_adapters():
    with pytest.raises(ValueError, match="lora"):
        fnets.fit(fnets.models.BOW(), [("a", "x"), ("b", "y")], lora=2, **QUIET)


def test_files_of_conversations_pairs_and_texts_are_read(tmp_path):
    (tmp_path / "chat.jsonl").write_text(json.dumps({"id": 1, "messages": ANSWERED}) + "\n")
    assert list(fnets.read(tmp_path / "chat.jsonl", task="generate")) == [(ANSWERED, None)]
    (tmp_path / "pairs.csv").write_text('Prompt;Completion\n"a film\n"; good .\n')
    assert list(fnets.read(tmp_path / "pairs.csv", task="generate")) == [("a film\n", " good .")]
    (tmp_path / "texts.txt").write_text("a film, good\n\nbad, a film\n")
    assert list(fnets.read(tmp_path / "texts.txt", task="generate").texts) == ["a film, good", "bad, a film"]


@pytest.mark.parametrize("header", ["instruction,input,output", "instruction,context,response", "System,Prompt,Answer"])
def test_a_part_of_the_prompt_is_never_left_out_in_silence(tmp_path, header):
    (tmp_path / "pairs.csv").write_text(f"{header}\na,b,c\n")
    with pytest.raises(ValueError, match="looks like part of the prompt"):
        fnets.read(tmp_path / "pairs.csv", task="generate")
