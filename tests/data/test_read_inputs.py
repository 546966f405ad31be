"""Inputs that are kept apart, numbers as targets, and sequences of floats."""

import csv
import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fnets
from fnets import Ragged

KINDS = {"review": "text", "age": "number", "shop": "category"}
TABLE = {"review": ["Fine, really.", "", "Dull"], "age": [31.5, None, 7.0], "shop": [7, 12, None], "stars": [4.5, 1, 2]}
EXPECTED = {"review": ["Fine, really.", "", "Dull"], "age": [31.5, np.nan, 7], "shop": ["7", "12", ""]}
FRAMES = [[[0.5, 1.0], [2.0, 3.0]], [], [[4.0, -1.0]]]


def rows_of(table):
    return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]


def source(form, table, folder):
    path = folder / f"table.{form}"
    if form == "csv":
        with open(path, "w", newline="") as file:
            csv.writer(file, delimiter=";").writerows([list(map(str.upper, table)), *zip(*table.values(), strict=True)])
    elif form == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows_of(table))))
    elif form == "parquet":
        pq.write_table(pa.table(table), path)
    objects = {"dict": dict, "dicts": rows_of, "pandas": pd.DataFrame, "arrow": pa.table}
    objects["polars"] = lambda table: pl.DataFrame(table, strict=False)
    return objects[form](table) if form in objects else path


FORMS = ["csv", "jsonl", "parquet", "dict", "dicts", "pandas", "polars", "arrow"]


@pytest.mark.parametrize("form", FORMS)
def test_every_source_gives_the_same_inputs_and_targets(form, tmp_path):
    data = fnets.read(source(form, TABLE, tmp_path), inputs=KINDS, label="stars", task="regress")
    for one in (data, pickle.loads(pickle.dumps(data))):
        np.testing.assert_equal({name: list(column) for name, column in one.inputs.items()}, EXPECTED)
        assert (one.kinds, one.labels, one.task) == (KINDS, [4.5, 1, 2], "regress")
    assert data[0] == ({"review": "Fine, really.", "age": 31.5, "shop": "7"}, 4.5)


@pytest.mark.parametrize("form", FORMS)
def test_every_source_gives_the_same_frames(form, tmp_path):
    options = {"inputs": {"trace": "vectors"}} if form == "csv" else {}
    data = fnets.read(source(form, {"trace": FRAMES, "label": list("aba")}, tmp_path), **options)
    assert [x.tolist() for x in data.texts] == FRAMES and [x.shape[1] for x in data.texts] == [2] * 3


def test_arrays_and_raggeds_are_frames_and_a_label_for_each_frame_is_a_tag():
    arrays = [np.float64(frames).reshape(-1, 2) for frames in FRAMES]
    for given in (list(zip(arrays, "aba", strict=True)), (Ragged.from_sequences(arrays), list("aba"))):
        assert [x.tolist() for x in fnets.read(given).texts] == FRAMES
    assert fnets.read([(np.array([1.0, 2.0]), "a")]).texts[0].tolist() == [[1], [2]]
    assert fnets.read((arrays, [["up", "down"], [], ["up"]])).task == "tag"


def test_kinds_that_are_left_out_follow_from_the_cells(tmp_path):
    data = fnets.read(source("csv", TABLE, tmp_path), inputs=["review", "age"], label="stars")
    assert data.kinds == {"review": None, "age": "number"} and data.task == "classify"
    assert fnets.read([({"a": "x", "b": [0.5]}, "y")]).kinds == {"a": None, "b": "vectors"}


def test_several_targets_come_from_several_columns_or_a_list(tmp_path):
    with pytest.warns(UserWarning, match="Skipped 1 row with no label; the first is line 3"):
        data = fnets.read(source("csv", TABLE, tmp_path), text="review", label=["stars", "age"], task="regress")
    assert list(data) == [("Fine, really.", [4.5, 31.5]), ("Dull", [2, 7])]
    assert fnets.read([("a", [1, 1.0]), ("b", (2, 3))], task="regress").labels == [[1, 1], [2, 3]]


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (TABLE | {"age": [1, "old", 2]}, {"inputs": KINDS}, "input 'age' in row 1 is 'old', which is not a number"),
        (TABLE | {"age": ["1,5,0", 1, 2]}, {"inputs": KINDS}, "'1,5,0', which is not a number. Write it like 1234.5"),
        (TABLE | {"age": [1, "old", 2]}, {"inputs": ["review", "age"]}, "row 1 is 'old', but most of that column is"),
        (TABLE | {"age": [1, 2, np.inf]}, {"inputs": KINDS}, "row 2 is inf"),
        (TABLE | {"shop": [1, 2, [3]]}, {"inputs": KINDS}, "'shop' in row 2 is the list"),
        (TABLE, {"inputs": ["review", "agee"]}, "no column 'agee'.*Did you mean 'age'"),
        (TABLE, {"inputs": KINDS, "text": "review"}, "Give only one"),
        (TABLE, {"text": "review", "label": ["age", "stars"]}, "task='regress'"),
        ([("a", 1), ("b", "high")], {"task": "regress"}, "label in row 1 is 'high', which is not a number"),
        ([("a", [1, 2]), ("b", 3)], {"task": "regress"}, "1 target in row 1, but 2 in row 0"),
        ([("a", "x"), ("b", ["x", "y"])], {"task": "classify"}, "list of labels in row 1"),
        ([([[1.0, 2.0]], "a"), ([[1.0, 2.0], [3.0, np.nan]], "b")], {}, "row 1 has nan in frame 1, feature 1"),
        ([([[1.0, 2.0]], "a"), ([[1.0, 2.0, 3.0]], "b")], {}, "row 1 has frames of 3 numbers, but the width is 2"),
        ([([[1.0, 2.0], [3.0]], "a")], {}, "row 0 has frames of different widths"),
        ([([0.5], "a"), ([1, 2], "b")], {}, "row 1 is a list of ids.*the kind 'vectors'"),
        ([([0.5, 1.0], ["a"])], {"task": "tag"}, "row 0 has 2 frames but 1 tag"),
    ],
)
def test_mistakes_are_named_with_their_place(given, options, message):
    with pytest.raises(ValueError, match=message):
        fnets.read(given, **options)


def test_a_row_of_totals_is_refused():
    with pytest.raises(ValueError, match="row 2, looks like a row of totals"):
        fnets.read(TABLE | {"review": ["a", "b", "Total"]}, inputs=KINDS, task="regress")


def test_tags_belong_to_whichever_input_has_their_length():
    rows = [{"question": [1] * n, "words": [2, 3], "tags": ["O", "X"]} for n in (1, 3, 5)]
    options = {"inputs": {"question": "ids", "words": "ids"}, "label": "tags"}
    assert fnets.read(rows, **options).task == fnets.read(rows, task="tag", **options).task == "tag"
    with pytest.raises(ValueError, match="row 3 has 1 word but 2 tags"):
        fnets.read([*rows, {"question": [1, 1], "words": [2], "tags": ["O", "X"]}], task="tag", **options)
