"""The options of `generate` and `log_likelihood`, and that no answer depends on its batch mates."""

import collections

import jax
import numpy as np
import pytest

from fnets import Ragged
from fnets.inference._language import sizes, writing
from fnets.inference._language.decoder import Decoder
from tests.export.specimens import built_in, texts
from tests.language import cases


def prompts_of(lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(cases.WORDS, length)) for length in lengths]


def first_tokens(model, prompts, **options):
    found = model.with_generation(max_tokens=1, **options).scores(prompts)["tokens"].to_list()
    return [own[0][0] if own[0] else model.inputs["ids"].end_ids[0] for own in found]


def plain_log_probabilities(model, ids):
    """Of the token after each, by the whole net in one pass."""
    logits = model.module.apply({"params": model.params}, Ragged.from_sequences([ids]))
    return np.asarray(jax.nn.log_softmax(logits.values[: len(ids)]))


@pytest.mark.thinned
@pytest.mark.parametrize("options", [{}, {"beam": 3}, {"temperature": 1.5, "top_p": 0.9}], ids=str)
@pytest.mark.parametrize("kind", ["gpt2", "t5", "mistral"])
def test_an_answer_is_the_same_alone_and_in_lanes_that_are_used_again(model_of, monkeypatch, kind, options):
    monkeypatch.setattr(sizes, "_LANES", (1, 4))
    model = model_of(kind).with_generation(max_tokens=9, **options)
    prompts = prompts_of([0, 70, 3, 1, 20, 0, 5, 64, 2, 9, 7, 4, 30])
    together = model.records(prompts, seed=range(len(prompts)))
    alone = [model.records([prompt], seed=[seed])[0] for seed, prompt in enumerate(prompts)]
    assert [(own["text"], own["finish_reason"]) for own in together] == [
        (own["text"], own["finish_reason"]) for own in alone
    ]
    assert len({own["text"] for own in alone}) > 3


def test_prompts_wait_where_the_cache_is_full(model_of, monkeypatch):
    model = model_of("gpt2").with_generation(max_tokens=5)
    prompts = prompts_of([70, 3, 20])
    expected = model.generate(prompts)
    monkeypatch.setattr(writing, "_CACHE_BYTES", 1)
    assert model.generate(prompts) == expected


def test_one_seed_gives_each_prompt_its_own_and_none_draws_anew(model_of):
    model = model_of("gpt2").with_generation(max_tokens=12, temperature=3, top_k=0)
    found = model.generate(["a film"] * 4, seed=7)
    assert len(set(found)) == 4
    assert model.generate(["a film"] * 2, seed=7) == found[:2]
    assert len(set(model.generate(["a film"] * 4, seed=[7] * 4))) == 1
    assert model.generate(["a film"] * 4) != model.generate(["a film"] * 4)


@pytest.mark.parametrize("options", [{"temperature": 2}, {"top_k": 3}, {"temperature": 2, "top_p": 0.4}], ids=str)
def test_tokens_are_drawn_by_their_probabilities(model_of, options):
    model = model_of("gpt2")
    shares = np.exp(plain_log_probabilities(model, model.encode(["a film"])[0].to_list()[0])[-1], dtype=float)
    shares **= 1 / options.get("temperature", 1)
    order = np.argsort(-shares)
    before = np.cumsum(shares[order]) - shares[order]
    shares[order[before >= options.get("top_p", 1) * shares.sum()]] = 0
    shares[order[options.get("top_k", len(order)) :]] = 0
    counts = np.bincount(first_tokens(model, ["a film"] * 1000, seed=0, **options), minlength=len(shares))
    assert not counts[shares == 0].any()
    np.testing.assert_allclose(counts / 1000, shares / shares.sum(), atol=0.045)


def test_a_record_says_why_its_answer_stopped(model_of, changed):
    model = model_of("gpt2").with_generation(max_tokens=12, temperature=3, seed=[1])
    (whole,) = model.records(["a film"])
    assert whole["finish_reason"] == "length"
    stop = whole["text"][5:8]
    (stopped,) = model.records(["a film"], stop=["absent", stop])
    assert (stopped["text"], stopped["finish_reason"]) == (whole["text"].partition(stop)[0], "stop")
    (first,) = first_tokens(model_of("gpt2"), ["a film"])
    (ended,) = changed("gpt2", generation={"eos_token_id": first}).records(["a film"])
    assert (ended["text"], ended["finish_reason"]) == ("", "end")
    assert model.generate(["a film"], max_tokens=0) == [""]
    assert model.generate([], seed=0) == []


def test_a_prompt_past_the_context_is_named_and_an_answer_ends_with_the_context(model_of):
    model = model_of("gpt2")
    full = "a" + " a" * (cases.CONTEXT - 1)
    with pytest.raises(ValueError, match=r"Prompt 1 \(from 0\) has 201 tokens, but the model's context holds 200"):
        model.generate(["a", f"{full} a"])
    with pytest.raises(ValueError, match=r"Prompt 0 \(from 0\) has, with its continuation, 201 tokens"):
        model.log_likelihood([full], [" a a"])
    with pytest.warns(UserWarning, match="the model's context, first that of prompt 0"):
        assert len(model.scores([full])["tokens"].to_list()[0][0]) == 1


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("a film", {}, "list"),
        (cases.CHAT, {}, r"For one conversation, pass \[messages\]"),
        ([[{"content": "a"}]], {}, r"Prompt 0 \(from 0\) has no role in its message 0"),
        ([Ragged.from_sequences([[1]]), "a"], {}, "neither a text nor a list of messages"),
        (Ragged.from_sequences([[1], [cases.ROWS]]), {}, r"Prompt 1 \(from 0\) has an id outside the model's"),
        (["a"], {"beam": 2, "top_k": 5}, "Leave out one or the other"),
        (["a"], {"top_p": 0}, "top_p must be a number above 0"),
        (["a"], {"temperature": float("nan")}, "temperature must be a number from 0 up"),
        (["a"], {"stop": ""}, "stop must be a string that is not empty"),
        (["a"], {"seed": [1, 2]}, "There are 2 seeds for 1 prompts"),
    ],
)
def test_mistakes_are_named(model_of, prompts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model_of("gpt2").generate(prompts, **options)


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize("kind", ["gpt2", "mistral"])
def test_scoring_with_shared_beginnings_equals_a_pass_for_each_pair(model_of, kind):
    model = model_of(kind)
    prompts = ["a good film", "", "a good film", "a good", "bad " * 70 + "film"]
    continuations = [[" . a", " . a bad", " .", ""], ["a"], [" . a"], [" film . good"], []]
    found = model.log_likelihood(prompts, continuations, end=True)
    pairs = model.inputs["ids"].continued(prompts, continuations, str, end=True)
    for sums, (prompt, own) in zip(found, pairs, strict=True):
        expected = []
        for ids in own:
            logs = plain_log_probabilities(model, np.resize([*prompt, *ids], 12))
            expected.append(logs[len(prompt) - 1 + np.arange(len(ids)), ids].sum())
        np.testing.assert_allclose(sums, expected, rtol=2e-5)
    assert model.log_likelihood(["a", "a"], ["", " film"])[0] == 0


def test_a_prompt_with_several_continuations_is_read_once(model_of, monkeypatch):
    rows = collections.Counter()
    read = Decoder.read

    def counted(decoder, layout, *arguments, **options):
        rows["read"] += len(layout.ids)
        return read(decoder, layout, *arguments, **options)

    monkeypatch.setattr(Decoder, "read", counted)
    model_of("gpt2").log_likelihood(prompts_of([100]), [[f" {word} film" for word in cases.WORDS]])
    assert 100 < rows["read"] < 200


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*max_")
def test_seq2seq_takes_the_same_call():
    model = built_in("Seq2Seq")
    sources = texts([3, 0, 9, 1])
    assert model.generate(sources) == model.predict(sources) == model.generate(sources, beam=2)
    assert model.generate(sources, top_k=1) == model.generate(sources, beam=1)
    assert max(len(text.split()) for text in model.generate(sources, max_tokens=2)) <= 2
    drawn = model.generate(sources, temperature=5, seed=[0, 1, 2, 3])
    assert drawn == [model.generate([source], temperature=5, seed=[n])[0] for n, source in enumerate(sources)]
    assert any("01" in text for text in drawn)
    stopped = model.generate(sources, temperature=5, seed=[0, 1, 2, 3], stop="01")
    assert [text.strip() for text in stopped] == [text.partition("01")[0].strip() for text in drawn]
