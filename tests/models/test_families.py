"""Each family of encoders gives what Transformers gave in `record_families.py`."""

import json
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fnets
from fnets.models import Encoder
from tests.models import family_cases as cases
from tests.models.family_cases import KINDS, write
from tests.support import assert_close

pytestmark = [pytest.mark.filterwarnings("ignore:.*the encoder reads at")]

RECORDED = {name: np.array(x) for name, x in json.loads(Path(__file__).with_name("families.json").read_text()).items()}


def kinds(*quick):
    return [pytest.param(kind, marks=() if kind in quick else pytest.mark.slow) for kind in KINDS]


@pytest.mark.thinned
@pytest.mark.parametrize("kind", kinds("roberta", "mpnet", "modernbert"))
def test_hidden_states_on_mixed_lengths(kind, tmp_path):
    model = fnets.pretrained(write(tmp_path, kind))
    assert model.module.positions == cases.LIMIT
    run = jax.jit(lambda params, ids: model.module.apply({"params": params}, ids, method="hidden_states"))
    states = run(model.params, model.tokenizer.encode(cases.TEXTS))
    assert_close(
        np.asarray(states.values)[: int(states.lengths.sum()) : cases.STRIDE], RECORDED[f"{kind} states"], 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["roberta", "mpnet"])
def test_a_padding_token_in_a_text_takes_up_no_position(kind, tmp_path):
    model = fnets.pretrained(write(tmp_path, kind), devices=1)
    assert_close(model.embed(cases.SPELLED_PADDING), RECORDED[f"{kind} padding"], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds("bert", "xlm-roberta"))
def test_scores_of_pairs_that_are_cut_on_the_host_or_in_the_function(kind, tmp_path):
    logits = {"sbert_ce_default_activation_function": "torch.nn.Identity"}
    model = fnets.pretrained(write(tmp_path, kind, "Sequence", **logits), max_length=cases.PAIR_LIMIT)
    with pytest.warns(UserWarning, match="6 of 8 pairs have more than the 12 tokens.*first pair 2"):
        assert_close(np.array(model.predict(cases.PAIRS)), RECORDED[f"{kind} scores"][:, 0], 1e-4)
    uncut = tuple(model.tokenizer.encode(side) for side in zip(*cases.PAIRS, strict=True))
    assert_close(jax.jit(model.module.apply)({"params": model.params}, uncut), RECORDED[f"{kind} scores"], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", kinds("roberta"))
def test_logits_of_words(kind, tmp_path):
    model = fnets.pretrained(write(tmp_path, kind, "Token", labels=("z", "a", "m")))
    logits = jax.jit(model.module.apply)({"params": model.params}, model.tokenizer.encode([cases.SENTENCE]))
    assert_close(logits[0], RECORDED[f"{kind} tags"], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS[1:])
def test_every_family_learns_to_tag_and_is_exported(kind, tmp_path):
    data = [{"words": cases.SENTENCE, "tags": ["JJ", "NN", "DT", "RB"]}] * 4
    encoder = Encoder.from_pretrained(write(tmp_path, kind, num_hidden_layers=2), dropout=0.0)
    model = fnets.fit(encoder, data, epochs=40, learning_rate=0.02, devices=1, progress=False)
    fnets.save(model, tmp_path / "tagger.fnets", platforms=["cpu"])
    loaded = fnets.load(tmp_path / "tagger.fnets")
    assert loaded.predict([cases.SENTENCE, []]) == [data[0]["tags"], []]
    assert loaded.module.clone(source=None) == model.module.clone(source=None)
    assert model.tokenizer.tokens("good") == model.tokenizer.tokens("a good")[1:]


def test_newer_keys_of_modernbert_mean_what_the_older_do(tmp_path):
    older = Encoder.from_pretrained(write(tmp_path, "modernbert"))
    rope = {"full_attention": {"rope_theta": 500.0}, "sliding_attention": {"rope_theta": 20.0, "rope_type": "default"}}
    newer = {"layer_types": ["full_attention", "sliding_attention", "full_attention"], "rope_parameters": rope}
    unused = {"global_attn_every_n_layers": 9, "global_rope_theta": None, "local_rope_theta": None}
    assert Encoder.from_pretrained(write(tmp_path, "modernbert", **newer, **unused)) == older
    with pytest.raises(ValueError, match="has scaled rotary positions, which fnets does not support"):
        fnets.pretrained(write(tmp_path, "modernbert", rope_parameters={"full_attention": {"rope_type": "yarn"}}))


def test_a_bias_that_the_configuration_calls_for_must_be_there(tmp_path):
    with pytest.raises(ValueError, match="The weight 'layers.0.mlp.Wi.bias' is missing"):
        fnets.pretrained(write(tmp_path, "modernbert", mlp_bias=True))


def test_loading_holds_little_more_than_the_weights_and_draws_nothing(tmp_path, compilations):
    fnets.pretrained(write(tmp_path, "mpnet", vocab_size=1_000_000))
    halves = {name: w.astype(np.float16) for name, w in load_file(tmp_path / "model.safetensors").items()}
    save_file(halves, tmp_path / "model.safetensors")
    compilations.clear()
    tracemalloc.start()
    model = fnets.pretrained(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    words = model.params["encoder"]["words"]["w"]
    assert words.nbytes < peak < 1.2 * words.nbytes
    assert not compilations
    assert jax.device_put(words).unsafe_buffer_pointer() == words.ctypes.data
