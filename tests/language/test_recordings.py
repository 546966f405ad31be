"""Each family gives what Transformers gave for the same tiny folder."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

from fnets import Ragged
from tests.language import cases

RECORDED = json.loads(Path(__file__).with_name("recordings.json").read_text())
each_kind = pytest.mark.parametrize("kind", cases.KINDS)


@each_kind
def test_texts_and_conversations_get_the_same_ids(model_of, kind):
    (ids,) = model_of(kind).encode([*cases.PROMPTS, cases.CHAT])
    assert ids.to_list() == [*RECORDED[f"{kind} ids"], RECORDED[f"{kind} chat"]]


@pytest.mark.thinned("llama", "flan")
@each_kind
def test_the_logits_agree(model_of, kind):
    model = model_of(kind)
    recorded = RECORDED[f"{kind} ids"]
    ids = Ragged.from_sequences(recorded)
    if model.module.encoder_depth:
        ids = (ids, Ragged.from_sequences([*recorded[1:], recorded[0]]))
    logits = jax.jit(model.module.apply)({"params": model.params}, ids)
    found = np.asarray(logits.values)[: sum(map(len, recorded)) : cases.STRIDE]
    expected = np.array(RECORDED[f"{kind} logits"])
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * np.ptp(expected))


@pytest.mark.thinned("gpt2", "llama", "t5")
@each_kind
def test_the_likelihoods_agree(model_of, kind):
    found = model_of(kind).log_likelihood(cases.PROMPTS, [cases.CONTINUATIONS] * len(cases.PROMPTS))
    np.testing.assert_allclose(found, RECORDED[f"{kind} likelihoods"], rtol=2e-5)


@pytest.mark.thinned("gpt2-greedy", "llama-greedy", "t5-greedy", "gpt2-beam", "gpt2-penalty")
@pytest.mark.parametrize(("kind", "name"), [(kind, name) for name, own in cases.SETTINGS.items() for kind in own[1]])
def test_the_same_tokens_are_written(changed, kind, name):
    model = changed(kind, generation=cases.SETTINGS[name][0]).with_generation(max_tokens=cases.NEW_TOKENS)
    tokens = [hypotheses[0] for hypotheses in model.scores(cases.PROMPTS)["tokens"].to_list()]
    assert list(map(list, zip(tokens, model.generate(cases.PROMPTS), strict=True))) == RECORDED[f"{kind} {name}"]
