"""The built-in nets as plain Linen modules: their fields, their defaults, and odd inputs."""

import json
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnets
from fnets import Ragged, models
from fnets.inference._built_in import build_module, describe_module
from fnets.models._pretrained.files import ModelFiles
from fnets.models._pretrained.windows import by_word, cover
from fnets.models._tcn import shape_and_level
from fnets.tasks import Match
from tests.models.family_cases import write

ENCODER = models.Encoder(vocab_size=9, width=4, depth=1, heads=2, hidden=4, cls_id=1, sep_id=2, positions=16)
IDS = Ragged.from_sequences([[3, 4]])


def shapes(module, *inputs):
    return jax.eval_shape(module.init_with_output, jax.random.key(0), *inputs)


def test_a_pair_must_keep_its_order():
    encoder, pair = ENCODER.clone(separators=1), {"premise": IDS, "hypothesis": IDS}
    assert shapes(encoder, OrderedDict(pair))[0].shape == (1, 4)
    with pytest.raises(TypeError, match="reads pairs, as a tuple"):
        shapes(encoder, pair)


def test_a_word_with_no_pieces_gets_zeros():
    @jax.jit
    def first_states(ids):
        windows = cover(ids, 8)
        return by_word(Ragged(jnp.arange(windows.capacity, dtype=jnp.float32), (windows.offsets,)), ids, windows)

    assert first_states(Ragged.from_sequences([[[4], []], [[], [7]]], levels=2)).to_list() == [[1, 0], [0, 4]]


def test_an_encoders_tuples_survive_json():
    encoder = ENCODER.clone(prompt_ids=(5, 6), window=2, window_layers=[0])
    again = build_module(json.loads(json.dumps(describe_module(encoder))))
    assert again == encoder and (again.prompt_ids, again.window_layers) == ((5, 6), (0,))


@pytest.mark.parametrize(
    ("field", "value"),
    [("truncate_dim", -3), ("activation", "gelu_new"), ("pooler", "tan"), ("window_layers", "0"), ("prompt_ids", [-1])],
)
def test_an_encoder_names_a_bad_field(field, value):
    with pytest.raises(ValueError, match=f"{field}'? must be"):
        ENCODER.clone(**{field: value})


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_flat_frames_and_padding_give_no_nan(dtype):
    def total(values):
        features, level = shape_and_level(Ragged(values, (np.array([0, 2, 2, 4], np.int32),)), "TCN")
        assert features.dtype == level.dtype == dtype
        return features.values.sum() + level.sum()

    value, gradient = jax.jit(jax.value_and_grad(total))(np.array([[1], [1], [0], [2], [np.nan]], dtype))
    assert np.isfinite(value) and np.isfinite(gradient).all()


@pytest.mark.parametrize("kind", [models.TCN, models.CNN, models.Tabular])
def test_frames_must_be_vectors(kind):
    with pytest.raises(ValueError, match=f"{kind.__name__}: .* holds single numbers. Add a last axis"):
        shapes(kind(classes=2), Ragged.from_sequences([[1.0, 2.0], [3.0]]))


def test_a_bad_size_is_not_the_default():
    with pytest.raises(ValueError, match="'filters' must be a whole number"):
        shapes(models.TCN(vocab_size=9, classes=2, filters=0), IDS)
    for rows in (-5, 2.5):
        with pytest.raises(ValueError, match="'max_rows' must be a whole number"):
            fnets.fit(models.Ngram(max_rows=rows), [([1], "a"), ([2], "b")], min_count=1, progress=False)


def test_seq2seq_needs_a_max_length_only_to_search():
    module = models.Seq2Seq(vocab_size=9, classes=9, depth=1)
    logits, variables = shapes(module, IDS, IDS)
    assert logits.row_shape == (9,)
    with pytest.raises(ValueError, match="Set the field 'max_length'"):
        jax.eval_shape(module.apply, variables, IDS)


@pytest.mark.parametrize(("module", "task"), [(models.Seq2Seq(), "generate"), (models.TCN(), "transcribe")])
def test_tabular_is_not_advised_for_targets_that_are_sequences(module, task):
    data = fnets.read([{"a": "x y", "b": "z w", "y": "p q"}], inputs=["a", "b"], label="y", task=task)
    with pytest.raises(ValueError, match="have 2 inputs. Give one input"):
        fnets.fitting.prepare(module, data)


def test_a_pooling_that_was_given_outranks_the_published_one(tmp_path, monkeypatch):
    monkeypatch.setattr(ModelFiles, "pooling", lambda _: "first")
    encoder, data = models.Encoder.from_pretrained(write(tmp_path, "bert")), fnets.read([("a", "x")])
    poolings = [
        fnets.recipes.recipe_for(one).adapted(data, Match()).pooling
        for one in (encoder.clone(dropout=0.0), encoder.clone(pooling="mean"))
    ]
    assert poolings == ["first", "mean"]
