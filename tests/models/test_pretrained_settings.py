"""A folder's settings give what Transformers and Sentence Transformers gave in `record_pretrained.py`, or an error."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import fnets
from fnets.models import Encoder
from tests.models import pretrained_cases as cases
from tests.models.pretrained_cases import BERT, MODEL, POOL, TOKENIZER, pool, prompt, steps, tokenizer_json, write
from tests.support import assert_close

pytestmark = [pytest.mark.filterwarnings("ignore:.*the encoder reads at")]

RECORDED = json.loads(Path(__file__).with_name("pretrained.json").read_text())
LEFT, PROMPTED = "a subfolder with an older file name, and truncation on the left", "a prompt that the mean leaves out"


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.EMBEDDERS)
def test_embeddings_are_those_of_sentence_transformers(name, tmp_path):
    model, expected = fnets.pretrained(write(tmp_path, cases.EMBEDDERS[name])), np.array(RECORDED[name])
    assert_close(model.embed(cases.TEXTS), expected)
    assert model.embed([]).shape == (0, expected.shape[1])


def test_the_traced_function_cuts_without_help_from_the_host(tmp_path):
    model = fnets.pretrained(write(tmp_path, cases.EMBEDDERS[LEFT]))
    assert_close(
        jax.jit(model.module.apply)({"params": model.params}, model.tokenizer.encode(cases.TEXTS)),
        np.array(RECORDED[LEFT]),
    )


def test_a_prompt_may_be_a_field_of_the_encoder(tmp_path):
    model = fnets.pretrained(write(tmp_path, {}))
    prompt_ids = model.tokenizer.encode(["Ann films "]).to_list()[0]
    module = model.module.clone(prompt_ids=prompt_ids, pool_start=1 + len(prompt_ids), truncate_dim=3)
    found = jax.jit(module.apply)({"params": model.params}, model.tokenizer.encode(cases.TEXTS))
    assert_close(found, np.array(RECORDED[PROMPTED]))


def assert_retrieves_as_recorded(model, name):
    query, *documents, similarities = RECORDED[name]
    assert_close(model.embed([cases.QUERY], prompt="query"), np.array([query]))
    assert_close(model.embed(iter(cases.TEXTS), prompt="document"), np.array(documents))
    ranked = model.rank(cases.QUERY, cases.TEXTS)
    assert_close(np.array([one.score for one in sorted(ranked)]), np.array(similarities))
    assert ranked[0].index == np.argmax(similarities)


@pytest.mark.slow
@pytest.mark.parametrize("name", cases.RETRIEVERS)
def test_rank_follows_the_prompts_and_the_similarity(name, tmp_path):
    assert_retrieves_as_recorded(fnets.pretrained(write(tmp_path, cases.RETRIEVERS[name])), name)


@pytest.mark.slow
def test_an_artifact_keeps_the_settings(tmp_path):
    name = "prompts that the mean leaves out, and Euclid's distance"
    files = cases.RETRIEVERS[name] | {BERT: {"do_lower_case": True}, TOKENIZER: {"do_lower_case": False}}
    model = fnets.pretrained(write(tmp_path / "model", files))
    fnets.save(model, tmp_path / "saved.fnets", platforms=["cpu"])
    loaded = fnets.load(tmp_path / "saved.fnets")
    assert_retrieves_as_recorded(loaded, name)
    assert loaded.module.clone(source=None) == model.module.clone(source=None)
    as_ids = loaded.embed(loaded.tokenizer.encode(cases.TEXTS), prompt="document")
    assert_close(as_ids, np.array(RECORDED[name][1:-1]))
    assert loaded.rank(cases.QUERY, []) == []
    with pytest.raises(ValueError, match="no prompt called 'passage'. Choose from 'query', 'document'"):
        loaded.embed(["a"], prompt="passage")

    pairs = [(cases.QUERY, cases.TEXTS[0]), ("bad", cases.TEXTS[2]), ("Ann", "a film"), ("a", "badly")]
    documents = [document for _, document in pairs]
    places = [[one.text for one in loaded.rank(query, documents)].index(right) + 1 for query, right in pairs]
    assert fnets.evaluate(loaded, pairs).mrr == pytest.approx(np.mean(1 / np.array(places)))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if "prompt" in name else pytest.mark.slow) for name in cases.CROSS_ENCODERS],
)
def test_scores_of_pairs_are_those_of_a_cross_encoder(name, tmp_path):
    model = fnets.pretrained(write(tmp_path, cases.CROSS_ENCODERS[name]))
    assert_close(model.scores(cases.PAIRS).reshape(len(cases.PAIRS), -1), np.array(RECORDED[name]))
    assert [record["input_is_cut"] for record in model.records(cases.PAIRS)] == [False, False, True]


def test_a_missing_pooling_file_is_not_taken_for_the_mean(tmp_path):
    with pytest.raises(FileNotFoundError, match=f"lacks {POOL}, which says how it pools"):
        fnets.pretrained(write(tmp_path, {POOL: None}))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({POOL: pool(pooling_mode="max")}, "the pooling 'max'"),
        ({"modules.json": steps("Transformer", "Pooling", "Dense")}, "the step 'Dense'"),
    ],
)
def test_training_to_match_drops_no_published_step_unasked(files, message, tmp_path):
    write(tmp_path, files)
    data = fnets.read([("a", "good"), ("bad", "film")], task="match")
    with pytest.raises(ValueError, match=f"{message}.*pooling='mean'"):
        fnets.fit(Encoder.from_pretrained(tmp_path), data)
    assert fnets.fitting.prepare(Encoder.from_pretrained(tmp_path, pooling="first"), data).recipe.net.pooling == "first"


@pytest.mark.parametrize("name", cases.TOKENIZERS)
def test_ids_are_those_of_sentence_transformers(name, tmp_path):
    model = fnets.pretrained(write(tmp_path, cases.TOKENIZERS[name]))
    ids = fnets.data.Tokenizer.from_json(model.tokenizer.to_json()).encode(cases.ODD_TEXTS).to_list()
    assert [[model.module.cls_id, *text[:10], model.module.sep_id] for text in ids] == RECORDED[name]


@pytest.mark.thinned
@pytest.mark.parametrize("name", cases.CLASSIFIERS)
def test_heads_give_what_transformers_gives(name, tmp_path):
    model = fnets.pretrained(write(tmp_path, cases.CLASSIFIERS[name]))
    if model.task == "tag":
        found = jax.jit(model.module.apply)({"params": model.params}, model.tokenizer.encode([cases.SENTENCE]))[0]
    else:
        found = model.probabilities(cases.TEXTS)
    assert_close(found, np.array(RECORDED[name]))


def test_max_length_wins_up_to_the_positions(tmp_path):
    write(tmp_path, {BERT: {"max_seq_length": 6}, MODEL: prompt("a good ")})
    assert fnets.pretrained(tmp_path, max_length=12).module.max_length == 12
    with pytest.raises(ValueError, match="to this encoder's 12 positions"):
        fnets.pretrained(tmp_path, max_length=13)
    with pytest.raises(ValueError, match="prompt leaves a text none of the 4 tokens"):
        fnets.pretrained(tmp_path, max_length=4)
    assert fnets.pretrained(write(tmp_path, {BERT: {"max_seq_length": 99}})).module.max_length is None


def test_a_new_head_takes_only_the_encoder_s_place_from_sentence_transformers(tmp_path):
    plain = Encoder.from_pretrained(
        write(tmp_path / "plain", {"modules.json": None, TOKENIZER: {"do_lower_case": False}})
    )
    files = {
        "modules.json": steps("Transformer", "Pooling", "Dense", encoder="0_BERT"),
        f"0_BERT/{BERT}": {"max_seq_length": 6, "do_lower_case": True},
        f"0_BERT/{TOKENIZER}": {"do_lower_case": False, "model_max_length": 6, "truncation_side": "left"},
        MODEL: prompt("a ") | {"truncate_dim": 3},
    }
    encoder = Encoder.from_pretrained(write(tmp_path / "full", files))
    assert encoder.clone(source=plain.source) == plain
    assert fnets.recipes.recipe_for(encoder).tokenizer() == fnets.recipes.recipe_for(plain).tokenizer()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({MODEL: {"similarity_fn_name": "maxsim"}}, f"similarity_fn_name 'maxsim' in its {MODEL}"),
        ({MODEL: {"prompts": ["a "]}}, "needs a JSON dict of texts as its 'prompts'"),
        ({BERT: {"query_length": 5}}, f"the query_length 5 in its {BERT}"),
        (cases.CROSS_ENCODER | {"modules.json": steps("Transformer", "Pooling")}, "Pooling' as step 1"),
        (
            cases.CROSS_ENCODER | {MODEL: {"model_type": "CrossEncoder", "activation_fn": "torch.nn.Tanh"}},
            f"activation 'torch.nn.Tanh' after its score in its {MODEL}",
        ),
        ({MODEL: prompt("a ") | {"default_prompt_name": "other"}}, "default_prompt_name 'other', but no prompt"),
        ({MODEL: {"model_type": "SparseEncoder"}}, f"model_type 'SparseEncoder' in its {MODEL}"),
        ({MODEL: {"truncate_dim": 0}}, f"truncate_dim 0 in its {MODEL}"),
        ({BERT: {"max_seq_length": "all"}}, "'all' as the max_seq_length"),
        ({BERT: {"transformer_task": "fill-mask"}}, f"transformer_task 'fill-mask' in its {BERT}"),
        ({BERT: {"processing_kwargs": {"text": {"max_length": 4}}}}, "the processing_kwargs"),
        ({BERT: {"tokenizer_name_or_path": "other"}}, "the tokenizer_name_or_path 'other'"),
        ({BERT: {"model_kwargs": {"variant": "fp16"}}}, "the model argument 'variant'"),
        ({BERT: {"config_kwargs": {"is_decoder": True}}}, "causal attention"),
        ({BERT: {"tokenizer_args": [1]}}, "needs a JSON dict as its 'tokenizer_args'"),
        ({POOL: pool(pooling_mode=["mean", "max"])}, f"pooling 'mean and max' in its {POOL}"),
        ({"modules.json": steps("Transformer", "Pooling", "Dense")}, "Dense' as step 2 in its modules.json"),
        ({"modules.json": steps("Transformer", "Normalize", "Pooling")}, "Normalize' as step 1"),
        ({"modules.json": steps("Transformer", package="custom")}, "'custom.Transformer' as step 0"),
        (
            {"modules.json": cases.NORMALIZED, "2_Normalize/config.json": {"module_input_name": "token_embeddings"}},
            "module_input_name 'token_embeddings' in its 2_Normalize/config.json",
        ),
        ({"adapter_config.json": {"peft_type": "LORA"}}, "adapter_config.json.*merge_and_unload"),
        ({"config.json": {"is_causal": True}}, "causal attention"),
        ({"config.json": {"auto_map": {"AutoModel": "own.Model"}}}, "'auto_map' in its config.json"),
        ({"tokenizer.json": tokenizer_json(template=("[CLS]", "A"))}, "a post_processor other than"),
        ({"tokenizer.json": tokenizer_json(template=("[PAD]", "A", "[SEP]"))}, "a post_processor other than"),
        ({"tokenizer.json": tokenizer_json(post_processor=None), TOKENIZER: cases.PLAIN}, "a post_processor other"),
        ({TOKENIZER: {"tokenizer_class": "BertweetTokenizer"}}, "'BertweetTokenizer' without a tokenizer.json"),
        ({TOKENIZER: {"tokenizer_class": "BertTokenizerLegacy", "never_split": ["a.b"]}}, "never_split"),
        ({TOKENIZER: {"truncation_side": "both"}}, "truncation_side must be 'right' or 'left'"),
        ({"added_tokens.json": {"zebra": 15}}, "disagree on the id of"),
    ],
)
def test_a_setting_that_cannot_be_applied_is_named(files, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        fnets.pretrained(write(tmp_path, files))
