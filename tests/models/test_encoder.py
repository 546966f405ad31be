import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import fnets
from fnets import Ragged
from fnets._cli import parser, training
from fnets.models import Encoder
from tests.models.bert_folder import LAYERS, WIDTH, Folder, softmax
from tests.support import assert_close

TEXTS = ["A good film.", "", "badly", "Ann films a bad zebra"]


def hidden_states(model, ids):
    return jax.jit(lambda params, ids: model.module.apply({"params": params}, ids, method="hidden_states"))(
        model.params, Ragged.from_sequences(ids)
    )


@pytest.mark.parametrize("kind", LAYERS)
def test_a_fine_tuned_classifier_gives_what_its_twin_gives_for_each_text_alone(kind, tmp_path):
    folder = Folder(tmp_path, kind, "Sequence", labels=("z", "a", "m"), depth=2 if kind == "bert" else 1)
    model = fnets.pretrained(tmp_path)
    ids = [[7, 4, 6, 12], [], [5, 11], [9, 6, 10, 7, 5, 1]]
    assert model.tokenizer.encode(TEXTS).to_list() == ids
    pooled = folder.dense(np.array([folder.states(text)[0] for text in ids]), folder.pooler)
    expected = softmax(folder.dense(np.tanh(pooled) if kind == "bert" else np.maximum(pooled, 0), "classifier"))
    assert_close(model.probabilities(TEXTS), expected)
    assert model.predict(TEXTS) == ["zam"[number] for number in expected.argmax(1)]


def test_a_long_text_is_cut_inside_the_function_too(tmp_path):
    folder, ids = Folder(tmp_path), [[4, 5, 6, 7, 8, 9, 10, 11, 12], [], [5]]
    states = hidden_states(fnets.pretrained(tmp_path, max_length=6), ids)
    assert_close(list(states), [folder.states(text[:4]) for text in ids])


@pytest.mark.slow
def test_the_loop_that_skips_padding_gives_the_results_and_gradients_of_training_mode(tmp_path):
    Folder(tmp_path, hidden_dropout_prob=0.0)
    model, rng = fnets.pretrained(tmp_path), np.random.default_rng(0)
    ids = Ragged.from_sequences([rng.integers(4, 13, n) for n in rng.integers(0, 7, 70)])
    ids = Ragged(np.pad(ids.values, (0, 600)), ids.offsets)

    def embed(bias, train):
        encoder = model.params["encoder"]
        params = {"encoder": encoder | {"norm": encoder["norm"] | {"b": bias}}}
        return model.module.apply({"params": params}, ids, train=train)

    def both(bias, train):
        return embed(bias, train), jax.grad(lambda bias: jnp.sin(embed(bias, train)).mean())(bias)

    bias = model.params["encoder"]["norm"]["b"]
    assert_close(*jax.jit(lambda bias: (both(bias, False), both(bias, True)))(bias))


def test_a_long_sentence_is_read_in_equal_windows_and_a_word_is_its_first_piece(tmp_path):
    folder = Folder(tmp_path, head="Token", labels=("O", "B-X", "I-X"))
    model = fnets.pretrained(tmp_path)
    long = [[4, 11], [5], [6, 10, 11], [7], [9, 10], [4], [5, 11], [12]]
    pieces = [id for word in long for id in word]
    windows = np.vstack([folder.states(part)[1:-1] for part in (pieces[:5], pieces[5:9], pieces[9:])])
    states = hidden_states(model, [[[6, 10], [7]], [], long, [[5]]])
    expected = [folder.states([6, 10, 7])[[1, 3]], np.zeros((0, WIDTH)), windows[[0, 2, 3, 6, 7, 9, 10, 12]]]
    assert_close(list(states), [*expected, folder.states([5])[1:2]])


@pytest.mark.slow
def test_a_pretrained_tagger_may_start_a_span_with_i(tmp_path):
    folder = Folder(tmp_path, head="Token", labels=("O", "B-X", "I-X"))
    tensors = load_file(tmp_path / "model.safetensors")
    save_file(tensors | {"classifier.bias": np.float32([0, 0, 100])}, folder.path / "model.safetensors")
    assert fnets.pretrained(tmp_path).spans(["Ann films"]) == [[("X", 0, 9, "Ann films")]]
    assert fnets.pretrained(tmp_path).predict(["Ann films"]) == [["I-X", "I-X"]]


@pytest.mark.slow
def test_embeddings_follow_sentence_transformers_and_survive_export(tmp_path):
    folder = Folder(tmp_path / "private-place")
    steps = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    folder.write("modules.json", [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in steps.items()])
    folder.write("1_Pooling/config.json", {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    assert fnets.pretrained(folder.path).module.pooling == "first"
    folder.write("1_Pooling/config.json", {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True})
    model, texts = fnets.pretrained(folder.path), ["a bad film " * 9, *TEXTS]
    means = np.array([folder.states(ids[:6]).mean(0) for ids in model.tokenizer.encode(texts).to_list()])
    fnets.save(model, tmp_path / "embedder.fnets", platforms=["cpu"])
    folder.path.rename(tmp_path / "gone")
    loaded = fnets.load(tmp_path / "embedder.fnets")
    with pytest.warns(UserWarning, match="1 of 5 texts have more than the 8 tokens.*first text 0"):
        assert_close(loaded.embed(texts), means / np.linalg.norm(means, axis=1, keepdims=True))
    assert loaded.embed([]).shape == (0, WIDTH)
    assert str(tmp_path) not in loaded.module.source
    with pytest.raises(TypeError, match="Call embed"):
        loaded.predict(TEXTS)


SETTINGS = {"epochs": 60, "learning_rate": 0.02, "valid_fraction": 0, "devices": 1, "progress": False}


@pytest.mark.slow
def test_fine_tuning_for_tags_starts_from_the_weights_and_moves_them(tmp_path):
    folder, data = Folder(tmp_path, "distilbert"), [{"words": ["Ann", "films", "badly"], "tags": ["NN", "VB", "RB"]}]
    model = fnets.fit(Encoder.from_pretrained(tmp_path, crf=False), data * 4, **SETTINGS)
    assert model.predict(["Ann films badly"]) == [["NN", "VB", "RB"]]
    moved = np.abs(model.params["encoder"]["words"]["w"] - folder.w["embeddings.word_embeddings.weight"]).max(1)
    assert np.flatnonzero(moved).tolist() == [2, 3, 5, 6, 9, 10, 11]
    with_crf, ids = Encoder.from_pretrained(tmp_path, classes=3), Ragged.from_sequences([[[4]]])
    (logits, w), _ = jax.eval_shape(with_crf.init_with_output, jax.random.key(0), ids)
    assert (logits.levels, logits.row_shape, w.shape) == (1, (3,), (5, 3))


@pytest.mark.slow
def test_training_only_the_head_leaves_the_encoder_alone(tmp_path):
    Folder(tmp_path)
    options = parser.make_parser().parse_args(
        ["train", "-", "-o-", f"--model={tmp_path}", "--head-only", "--dropout=0"]
    )
    data = [("good", "pos"), ("a bad film", "neg"), ("", "pos")] * 4
    model = fnets.fit(training._module(options.model, options), data, **SETTINGS | {"learning_rate": 0.1})
    assert_close(model.params["encoder"], fnets.pretrained(tmp_path).params["encoder"], 0)
    assert model.history[-1]["accuracy"] == 1


def test_a_fine_tuned_head_goes_on_only_in_its_own_module(tmp_path):
    Folder(tmp_path, head="Sequence")
    start, data = fnets.pretrained(tmp_path), [("good", "pos"), ("a bad film", "neg")]
    with pytest.raises(ValueError, match="its field 'pooling' is 'first' there and 'mean' here"):
        fnets.fit(Encoder.from_pretrained(tmp_path, pooling="mean"), data, start_from=start)
    module = start.module.clone(head_only=True, dropout=0.0)
    further = fnets.fit(module, data, start_from=start, frozen="head.pooler", **SETTINGS | {"epochs": 1})
    assert_close(further.params["encoder"], start.params["encoder"], 0)
    assert not np.array_equal(further.params["head"]["fc"]["w"], start.params["head"]["fc"]["w"])


def test_old_names_shards_and_half_precision_load(tmp_path):
    Folder(tmp_path)
    expected, tensors = fnets.pretrained(tmp_path).params, load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    names = [name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for name in tensors]
    pairs = list(zip(names, tensors.values(), strict=True))
    for file, part, dtype in (("a", pairs[::2], np.float16), ("b", pairs[1::2], jnp.bfloat16)):
        save_file({name: w.astype(dtype) for name, w in part}, tmp_path / file)
    index = {"weight_map": {name: "ab"[number % 2] for number, name in enumerate(names)}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_close(fnets.pretrained(tmp_path).params, expected, 1e-2)


def test_the_tokenizer_s_configuration_decides_the_case(tmp_path):
    Folder(tmp_path).write("tokenizer_config.json", {"do_lower_case": False})
    assert fnets.recipes.recipe_for(Encoder.from_pretrained(tmp_path)).tokenizer().tokens("Anns [SEP] ann") == [
        "Ann",
        "##s",
        "[SEP]",
        "ann",
    ]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "deberta-v2"}, "the architecture 'deberta-v2'.*Choose a BERT, DistilBERT, RoBERTa"),
        ({"position_embedding_type": "relative_key"}, "positions of the kind 'relative_key'"),
        ({"hidden_act": "mish"}, "the activation 'mish'"),
        ({"hidden_size": None}, "whole number above 0 as its 'hidden_size'"),
        ({"num_hidden_layers": 2}, "'encoder.layer.1.attention.self.key.bias' is missing"),
        ({"intermediate_size": 5}, r"has shape \[12\], but its configuration calls for \[5\]"),
        ({"vocab_size": 5}, "has 13 ids, but its embedding only 5 rows"),
        ({"head": "Sequence", "labels": ["x"], "sbert_ce_default_activation_function": "nn.Tanh"}, "'nn.Tanh' after"),
    ],
)
def test_a_model_that_does_not_suit_is_named(config, message, tmp_path):
    Folder(tmp_path, **config)
    with pytest.raises(ValueError, match=message):
        fnets.pretrained(tmp_path)


@pytest.mark.parametrize(
    ("file", "absent", "damaged"),
    [
        ("config.json", "has no config.json", "config.json of .* is damaged"),
        ("model.safetensors", "only as safetensors", "model.safetensors of .* is damaged"),
        ("vocab.txt", "neither a tokenizer.json nor a vocab.txt", "unknown token"),
    ],
)
def test_a_damaged_or_missing_file_is_named(file, absent, damaged, tmp_path):
    Folder(tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:9])
    with pytest.raises(ValueError, match=damaged):
        fnets.pretrained(tmp_path)
    (tmp_path / file).unlink()
    with pytest.raises(FileNotFoundError, match=absent):
        fnets.pretrained(tmp_path)


def test_wrong_arguments_are_named(tmp_path):
    Folder(tmp_path)
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        fnets.pretrained(str(tmp_path / "absent"))
    with pytest.raises(ValueError, match="is a file"):
        fnets.pretrained(tmp_path / "config.json")
    with pytest.raises(ValueError, match="from 3 to this encoder's 8 positions"):
        Encoder.from_pretrained(tmp_path, max_length=9)
