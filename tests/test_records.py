"""What a prediction says besides its answer, and that NaN never becomes an answer."""

import io
import json
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import fnets
from fnets import Model, Ragged, inputs, ops, tasks
from fnets._commands.predicting import write_predictions
from fnets.data import RowLayout, Tokenizer

TOKENIZER = Tokenizer.from_words(["good", "bad", "poison", "huge"])
TABLE = np.float32([[0, 1, 2], [2, 1, 0], [np.nan] * 3, [np.inf] * 3, [0, 0, 0]])
TEXTS = ["good", "", "bad poison"]


def each_token(table, ids):
    return ops.embedding(ids, table)


def summed(table, ids):
    return ops.sequence_pool(each_token(table, ids), "sum")


def model_of(task, function=summed, **options):
    return Model.from_module(function, TABLE, inputs=inputs.Text(TOKENIZER, **options), task=task, devices=1)


def written(model, texts):
    out = io.StringIO()
    write_predictions(model, [(text, None) for text in texts], RowLayout(), out, "json", prompt=False)
    return [json.loads(line, parse_constant=pytest.fail) for line in out.getvalue().splitlines()]


def test_records_mark_every_cut_and_guess_and_predict_warns():
    model = model_of(tasks.Classify("abc"), max_length=2)
    texts = ["good", "bad bad good", "zebra", ""]
    for _ in range(2):
        records = model.records(iter(texts))
        assert [record["input_is_cut"] for record in records] == [False, True, False, False]
        assert [record.get("input_is_unknown") for record in records] == [None, None, True, None]
    with pytest.warns(UserWarning) as caught:
        assert [record["label"] for record in records] == model.predict(texts)
    assert [warning.filename for warning in caught] == [__file__] * 2
    with pytest.warns(UserWarning) as caught:
        assert written(model, texts) == records
    assert len(caught) == 2
    assert model.records([]) == []
    assert model.records(TOKENIZER.encode(texts)) == records
    with pytest.warns(UserWarning, match="only a part of it is explained"):
        model.explain("bad bad good")
    with pytest.raises(TypeError, match=r"pass \[text\]"):
        model.records("good")


def test_an_example_of_several_inputs_is_a_guess_if_all_are_unknown():
    both = dict.fromkeys(["title", "body"], inputs.Text(TOKENIZER))
    model = Model.from_module(lambda w, x: summed(w, x["body"]), TABLE, inputs=both, task=tasks.Classify("abc"))
    table = {"title": ["zebra", "zebra"], "body": ["good", "yak"]}
    assert [record.get("input_is_unknown") for record in model.records(table)] == [None, True]
    with pytest.warns(UserWarning, match="In 1 of 2 examples, the model knows none of the inputs, first in example 1"):
        model.predict(table)
    with pytest.raises(ValueError, match="'title' has 2, 'body' has 1"):
        model.records(table | {"body": ["good"]})


def test_nan_is_no_label():
    model = model_of(tasks.Classify("abc"))
    for call in (model.predict, model.probabilities, model.records, lambda texts: model.top_k(texts, 1)):
        with pytest.raises(ValueError, match=r"NaN or infinity for example 2 \(from 0\)") as caught:
            call(TEXTS)
    assert pickle.loads(pickle.dumps(caught.value)).args == caught.value.args
    with pytest.raises(ValueError, match=r"^The model gave NaN or infinity for example 4096 "):
        written(model, ["good"] * 4096 + ["poison"])
    with pytest.raises(ValueError, match="for the text 'bad poison'"):
        model.explain("bad poison")
    labelled = [("good", "a"), ("poison", "b")]
    with pytest.raises(ValueError, match="for the example at row 1"):
        fnets.evaluate(model, labelled)
    with pytest.raises(ValueError, match="for the example at row 1"):
        model.with_threshold("f1", labelled)


def test_infinity_is_no_number_and_no_vector():
    with pytest.raises(ValueError, match="for example 1 "):
        model_of(tasks.Regress([0, 0, 0])).predict(["good", "huge"])
    model = model_of(tasks.Embed(3))
    with pytest.raises(ValueError, match="for example 1 "):
        model.embed(["good", "huge"])
    with pytest.raises(ValueError, match="for passage 2 "):
        model.rank("good", TEXTS)
    with pytest.raises(ValueError, match="for the query"):
        model.rank("poison", ["good"])
    with pytest.raises(ValueError, match="for the example at row 1"):
        fnets.evaluate(model, [("good", "bad"), ("bad", "poison")])
    assert model.embed(["good"], prompt="query").tolist() == model.embed(["good"]).tolist()
    with pytest.raises(ValueError, match="no prompt called 'title'"):
        model.embed(["good"], prompt="title")


@pytest.mark.parametrize(("task", "answer"), [(tasks.Tag("abc"), ["b"]), (tasks.Transcribe("bc"), "b")], ids=str)
def test_a_program_that_chooses_refuses_nan_and_takes_a_forbidden_class(task, answer):
    def without_the_last_class(table, ids):
        return each_token(table, ids).map(lambda rows: rows.at[:, 2].set(-jnp.inf))

    model = model_of(task, without_the_last_class)
    assert model.predict(["good"]) == [answer]
    for text in ("poison", "huge"):
        with pytest.raises(ValueError, match="NaN or infinity for example 2 "):
            model.predict(["good", "", f"bad {text}"])


def test_nan_in_a_crf_is_refused():
    moves = np.full((5, 3), np.nan, np.float32)
    with pytest.raises(ValueError, match="NaN or infinity for example 1 "):
        tasks.Tag("abc").finish((Ragged.from_sequences([TABLE[:0], TABLE[:2]]), moves), 1.0)


def own_task(finish, **attributes):
    return type("Own", (tasks.Task,), {"finish": lambda self, outputs, temperature: finish(outputs), **attributes})()


@pytest.mark.parametrize(
    ("finish", "function"), [(jnp.exp, summed), (lambda x: x.argmax(1), summed), (lambda x: {"x": x}, each_token)]
)
def test_a_task_of_the_user_s_gets_no_nan_from_its_module(finish, function):
    with pytest.raises(ValueError, match="for example 2 .*allows_nan"):
        model_of(own_task(finish), function).scores(TEXTS)


def test_a_task_of_the_user_s_may_mean_nan_or_infinity():
    deliberate = model_of(own_task(lambda x: jnp.log(x - 1)))
    assert written(deliberate, ["good"])[0]["value"] == [None, None, 0]
    assert model_of(own_task(jnp.nan_to_num)).predict(["poison"]) == [[0, 0, 0]]
    assert np.isnan(model_of(own_task(jnp.exp, allows_nan=True)).predict(["poison"])).all()
