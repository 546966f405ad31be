"""The same examples give the same result, whatever holds them and whatever stands beside them."""

import json
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from fnets import inputs, tasks
from fnets._examples.dataset import input_hashes, with_numbers, with_tokens
from fnets.data import read, stream_examples, stream_rows
from fnets.runtime import INPUTS, Columns

NAMES = ["a", "b", "c"]
TAGGED = (["Ada", "left"], ["B-PER", "O"])


@pytest.mark.filterwarnings("ignore:.* row ")
@pytest.mark.parametrize("odd", [("z", None), ("z", " "), ("z", np.nan), (None, [0, 1, 0]), ("z", [])])
@pytest.mark.parametrize("count", [1, 150])
def test_flags_beside_blank_cells(odd, count):
    rows = [odd] * count + [("x", [1, 0, 0]), ("y", "[0, 1, 1]")]
    assert read(rows, label_names=NAMES).labels[-2:] == [["a"], ["b", "c"]]


def test_flags_are_told_from_tags_and_numbers():
    for task in ("multilabel", None):
        assert read([([5, 6], [1, 0, 0]), ([7], [0, 1, 1])], label_names=NAMES, task=task).labels[1] == ["b", "c"]
    assert read([("x", "1|0|1")], label_names=NAMES, label_separator="|").labels == [["a", "c"]]
    assert read([([5, 6, 7], [1, 0, 0])], label_names=NAMES).labels == [["b", "a", "a"]]
    assert read([("x", [2, -1]), ("y", [0, 1])], label_names=NAMES).labels == [["c"], ["a", "b"]]
    with pytest.raises(ValueError, match="row 1 .* 3 flags"):
        read([("x", [1, 0, 0]), ("y", [1, 0])], label_names=NAMES)


def test_keys_of_one_row_stay_apart():
    rows = [{"text": "x", "label": "pos", "label_": 1}, {"Text": "y", "label": "neg", "label_": 0}]
    assert list(read(rows, label="label")) == [("x", "pos"), ("y", "neg")]
    with pytest.raises(ValueError, match="Cannot tell which column .* holds the label"):
        read(rows)
    rows = [{"text": "x", "C": 1, "C#": 0}, {"text": "y", "C": 1, "C#": 1}]
    assert read(rows, label=["C", "C#"]).labels == [["C"], ["C", "C#"]]
    with pytest.warns(UserWarning, match="1 row with no label"):
        assert read([rows[0], {"text": "y", "C#": 0}], label="C").labels == ["1"]


def test_lists_keep_their_repeats_for_other_tasks():
    data = read([("x", list("cat")), ("y", list("hello"))])[1:]
    assert data.labels == [list("helo")]
    assert with_tokens(data).labels == with_tokens(pickle.loads(pickle.dumps(data))).labels == ["h e l l o"]
    assert with_numbers(read([("x", [2.5, 2.5, 1])])).labels == [[2.5, 2.5, 1]]


def test_tags_beside_a_raw_text():
    row = {"text": "Ada left", "labels": TAGGED[1]}
    with pytest.raises(ValueError, match="task='tag'"):
        read([row | {"tokens": TAGGED[0]}])
    assert read([row | {"text": "Ada left", "tokens": ["A", "l"]}], task="tag").texts == [["A", "l"]]
    assert read([row], task="tag")[0] == TAGGED


@pytest.mark.parametrize("tags", ["B-PER O", "['B-PER', 'O']"])
@pytest.mark.parametrize(
    "words", ["['Ada', 'left']", "['Ada' 'left']", "('Ada', 'left')", "[np.str_('Ada'), np.str_('left')]"]
)
def test_printed_words(file, words, tags):
    path = file("a.csv", f'tokens,tags\n"{words}","{tags}"\n')
    assert read(path, task="tag")[0] == read(path, task="tag", inputs={"tokens": "words"})[0] == TAGGED
    assert [words for words, _ in stream_rows(Columns(model_task="tag"), path)[1]] == [TAGGED[0]]


def test_brackets_may_be_words_and_tags():
    assert list(read([("[ 1 ]", "O O O"), ("( )", "( )")], task="tag").texts) == [["[", "1", "]"], ["(", ")"]]
    assert read([("x", "(a, b)")], task="multilabel").labels == [["(a, b)"]]


@pytest.mark.parametrize("printed", ["[np.str_('a'), np.str_('b)')]", "('a', 'b)')", "{'a', 'b)'}", "['a' 'b)']"])
def test_printed_labels(printed):
    assert read([("x", printed), ("y", "('b)',)")], task="multilabel").labels == [["a", "b)"], ["b)"]]
    with pytest.raises(ValueError, match="is a printed list|is JSON"):
        read([("x", printed)])


def test_printed_numbers():
    table = {"a": ["[np.int64(1), np.int64(20)]", "[ 1 20]"], "b": ["[[1. 2.]\n [3. 4.]]"] * 2, "label": ["x", "y"]}
    data = read(table, inputs={"a": "ids", "b": "vectors"})
    assert data.inputs["a"] == [[1, 20]] * 2
    assert data.inputs["b"] == [[[1, 2], [3, 4]]] * 2


def test_folders_of_tables(file):
    for folder in ("splits/train", "splits/test", "classes/spam", "classes/ham"):
        root = file(f"{folder}/a.csv", "text,label\nx,a\n").parents[2]
    with pytest.raises(ValueError, match="holds tables: 'a.csv'. Give one file"):
        read(root / "splits")
    with pytest.raises(ValueError, match="if each file is one text, the format 'folder'"):
        read(root / "classes")
    assert read(root / "classes", format="folder").labels == ["ham", "spam"]
    with pytest.raises(ValueError, match="is a folder.*format, text and label cannot apply"):
        read(file("texts/pos/a.txt", "x").parents[1], format="csv", label="label")


def test_an_arrow_table_has_the_class_names_of_its_file():
    about = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["neg", "pos"]}}}})}
    with pytest.warns(UserWarning, match="1 row with no label"):
        assert read(pa.table({"text": list("xyz"), "label": [0, 1, -1]}, metadata=about)).labels == ["neg", "pos"]


ROWS = [{"text": "x", "label": "a"}, {"text": "y", "label": "b"}]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (json.loads(pd.DataFrame(ROWS).to_json(orient="table")), [("x", "a"), ("y", "b")]),
        ({"data": ROWS}, [("x", "a"), ("y", "b")]),
        ({"text": ["x z", "y"], "label": ["a", "b"]}, [("x z", "a"), ("y", "b")]),
        ({"text": TAGGED[0], "label": TAGGED[1]}, [TAGGED]),
        ({"tokens": ["a", "b"], "tags": ["X", "Y"]}, [(["a", "b"], ["X", "Y"])]),
        ({"id": [1], "tokens": [TAGGED[0]], "tags": [TAGGED[1]]}, [TAGGED]),
    ],
)
def test_indentation_plays_no_part(file, document, expected, indent):
    text = json.dumps(document, indent=indent)
    assert list(read(file("a.json", text))) == list(read(file("b.json", text.replace("[", "[\n", 1)))) == expected


def test_lists_of_single_words_may_be_columns_or_a_sentence(file):
    path = file("a.json", json.dumps({"text": ["x", "y"], "label": ["a", "b"]}))
    with pytest.raises(ValueError, match="If they are columns.*--format json"):
        read(path)
    assert read(path, format="json").labels == ["a", "b"]
    assert read(path, format="jsonl").labels == [["a", "b"]]


def test_scores_that_are_strings_or_missing():
    assert read([("a", "b", "0.8"), ("c", "d", "1")], task="match").labels == [0.8, 1]
    assert read([(("a", "b"), "0.8")], task="match").labels == [0.8]
    assert list(read([("a", "b", None)], task="match")) == [({"text_a": "a", "text_b": "b"}, None)]
    assert read([("a", "b", "c"), ("d", "e", "1984")], task="match").inputs["text_c"] == ["c", "1984"]
    assert read([("a", "1")], task="match").label_form == "none"


def test_an_example_may_have_more_texts_than_the_alphabet_has_letters():
    rows = [tuple(f"text {column} of row {row}" for column in range(28)) for row in range(2)]
    data = read(rows, task="match")
    assert list(data.inputs)[24:] == ["text_y", "text_z", "text_27", "text_28"]
    assert [tuple(texts.values()) for texts in data.texts] == rows


def test_spacy_with_both_entities_and_cats():
    rows = [("x y", {"entities": [], "cats": {"a": 1, "b": 0}}), ("z", {"entities": [], "cats": {"a": 0, "b": 1}})]
    assert read(rows).labels == ["a", "b"]
    rows[1][1]["entities"].append((0, 1, "PER"))
    assert read(rows, task="classify").labels == ["a", "b"]
    with pytest.raises(ValueError, match="both 'entities' and 'cats'.*task='tag'"):
        read(rows)
    assert read(rows, task="tag").labels == [["O", "O"], ["B-PER"]]


def test_whole_numbers_that_pandas_wrote_as_floats(file):
    path = file("a.csv", "shop,label\n7.0,1.0\n1.10,0.0\n")
    assert list(read(path, inputs={"shop": "category"}, label_names=NAMES)) == [("7", "b"), ("1.10", "a")]


@pytest.mark.parametrize("header", ["word\tpos", "FORM\tUPOS", "token\tchunk_tag"])
def test_the_header_of_conll(file, header):
    assert read(file("a.conll", f"{header}\nAda\tB-PER\nleft\tO\n"))[0] == TAGGED


def test_a_stream_gives_each_warning_once():
    rows = [{"body": "x", "other": 1, "label": label} for label in ("a", None, "b", None)]
    with pytest.warns(UserWarning, match="stream") as caught:
        assert len(list(stream_examples(rows))) == 2
    assert [str(warning.message).split()[0] for warning in caught] == ["Skipping"]
    with pytest.raises(ValueError, match="trained on 'review', which the stream lacks.*text="):
        list(stream_examples(rows, Columns(("review",), "label")))
    assert len(list(stream_examples([("x", "a|b"), ("y", "")], label_separator="|"))) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "regres"}, "Did you mean 'regress'"),
        ({"inputs": {"text": "numeric"}}, "Did you mean 'number'"),
        ({"task": "generate", "label_names": NAMES}, "label_names cannot apply to the task 'generate'"),
    ],
)
def test_options_that_cannot_apply(options, message):
    with pytest.raises(ValueError, match=message):
        read(ROWS, **options)


def test_a_dataset_is_not_read_again():
    data = read(ROWS)
    assert read(data, text="text", task="classify") is data
    with pytest.raises(ValueError, match="label_names cannot apply to a Dataset"):
        read(data, label_names=NAMES)


@pytest.fixture
def derive():
    yield lambda base: type("Derived", (base,), {"name": "derived"})
    tasks.TASKS.pop("derived", None)
    INPUTS.pop("derived", None)


def test_a_subclass_is_read_like_its_parent(derive):
    for task in (derive(tasks.Regress), "derived"):
        data = read([("x", "1.5")], task=task)
        assert (data.task, data.labels) == ("derived", [1.5])
    assert read([("a", "b")], task=derive(tasks.Match)).label_form == "none"
    table = {"a": ["7.0"], "label": ["x"]}
    assert read(table, inputs={"a": derive(inputs.Number)}).texts == [7]
    data = read(table, inputs={"a": derive(inputs.Category)})
    assert (data.kinds, data.texts, input_hashes(data)) == ({"a": "derived"}, ["7"], None)
