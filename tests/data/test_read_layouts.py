"""Series, parallel texts, workbooks, nested columns, lists of texts, and lines that are simply split."""

import csv
import datetime
import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fnets._cli.parser import make_parser
from fnets._examples import columns_of
from fnets.data import read, read_like, read_texts

SERIES = [([[1.5, 10], [2, 20], [3, 30]], "good"), ([[4, 40]], "bad")]
TS = "# Made up\n@problemName x\n@timeStamps false\n@classLabel true good bad\n@data\n"


def listed(data):
    return [(frames.tolist(), label) for frames, label in data]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "run,a,b,label\nx,1.5,10,good\ny,4,40,bad\nx,2,20,good\nx,3,30,good\n", {"series": "run"}),
        ("a.csv", "run;Step;a;b;label\nx;10;3;30;\ny;0;4;40;bad\nx;9;2;20;good\nx;1;1,5;10;\n", {"series": "run"}),
        (
            "a.csv",
            "run,date,b,note,a,label\n1,2 May 2020,20,,2,good\n1,1 May 2020,10,,1.5,good\n1,1 June 2020,30,,3,good\n"
            "2,1 May 2020,40,z,4,bad\n",
            {"series": "run", "inputs": ["a", "b"]},
        ),
        (
            "a.csv",
            "run,time,a,b,label\nx,23:59,1.5,10,good\nx,00:00,2,20,GOOD\nx,00:01,3,30,good\ny,10:00,4,40,bad\n",
            {"series": "run"},
        ),
        ("a.ts", TS + "1.5,2,3:10,20,30:good\r\n\r\n4,?,NaN:40,?,?:bad\r\n", {}),
        ("a.TS.gz", TS.upper() + "(0,1.5),(1,2),(2,3):(0,10),(1,20),(2,30):good\n(2020-01-01 10:00,4):(0,40):bad", {}),
    ],
)
def test_series_with_channels(file, name, content, options):
    path = file(name, content)
    data = read(path, **options)
    assert listed(data) == listed(read_like(columns_of(data), path)) == SERIES


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("1\t0.5\t2\tNaN\n2\t3\t4\t5\n", {"header": False, "label": 0}),
        ("1,0.5,2\n2,3,4,5\n", {"header": False, "label": 0}),
        ("  1  5.0e-01  2\n  2  3  4  5\n", {"header": False, "label": 0, "separator": " "}),
        ("---\n\n1,0.5,2\n2,3,4,5\n", {"header": False, "label": 0}),
        ("id;t1;t2;t3;class\n7;0,5;2;;1\n8;3;4;5;2\n", {}),
    ],
)
def test_a_series_on_each_row(file, content, options):
    path = file("a.txt", content)
    assert listed(read(path, series=True, **options)) == [([[0.5], [2]], "1"), ([[3], [4], [5]], "2")]
    assert [len(frames) for frames in read_texts(path, series=True, **options)] == [2, 3]


def test_the_labels_of_series(file):
    frame = pd.DataFrame({"run": [1, 1, 2], "a": [1, 2, 3], "label": ["x", "y", "y"]})
    assert read(frame, series="run", task="tag").labels == [["x", "y"], ["y"]]
    assert read(file("a.ts", "@targetLabel true\n@data\n1,2:0.5\n3:7\n")).labels == [0.5, 7]
    with pytest.raises(ValueError, match="'x' in row 0, and 'y' in row 1.*task='tag'"):
        read(frame, series="run")
    with pytest.raises(ValueError, match="holds the label.*--no-label"):
        list(read_texts(file("a.csv", "1,2,3\n"), series=True, header=False))


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv", "run,a,label\nx,1,good\nx,,good\n", {"series": "run"}, "missing in line 3"),
        ("a.csv", "run,a,label\nx,1,good\n,2,good\n", {"series": "run"}, "No series is named in line 3"),
        ("a.ts", TS + "1,?,3:good\n", {}, "line 6 .* has nan in frame 1"),
        ("a.ts", TS + "1,2:3:good\n", {}, "line 6 .* different lengths: 2, 1"),
        ("a.ts", "const x = 1\n", {}, "Line 1 .* before '@data'"),
        ("a.csv", "path,sentence\na.wav,turn on\n", {"task": "transcribe"}, "which the label.*--text and --label"),
        ("a.csv", "text,label\na,b\n", {"sheet": 0}, "sheet cannot apply to csv"),
        ("a.txt", "__label__a b\n", {"text": "review"}, "no named columns for text="),
        ("a.xlsx", "text,label\n", {}, "cannot be read as a workbook"),
    ],
)
def test_refusals_name_the_cause(file, name, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(file(name, content), **options)


def test_the_options_of_a_file_do_not_apply_to_a_list():
    with pytest.raises(ValueError, match="encoding cannot apply to data in memory"):
        read([("a", "b")], encoding="cp1252")


def test_channels_before_steps_are_asked_about():
    cases = np.ones((4, 1, 60))
    with pytest.raises(ValueError, match=r"1 frame of 60 numbers.*\[cases, steps, channels\].*inputs="):
        read((cases, list("abab")))
    assert read((cases.transpose(0, 2, 1), list("abab"))).texts[0].shape == (60, 1)
    assert read((cases, list("abab")), inputs={"x": "vectors"}).texts[0].shape == (1, 60)


def test_parallel_texts_keep_their_places(file):
    source = file("a.en", '\ufeff"A" b\r\n\r\nc\u2028d\r\n\r\n')
    assert list(read((source, file("a.nl.gz", "x\ny\nz")), task="generate")) == [
        ('"A" b', "x"),
        ("", "y"),
        ("c\u2028d", "z"),
    ]
    with pytest.raises(ValueError, match=r"b\.nl' has no line 3, but '.*a\.en' does"):
        read((source, file("b.nl", "x\ny\n")), task="generate")
    with pytest.raises(ValueError, match="looks like a table"):
        read((source, file("a.csv", "x\n")), task="generate")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a.en a.nl -o m --test b.en b.nl", (("a.en", "a.nl"), ("b.en", "b.nl"))),
        ("--test b.csv a.csv -o m", ("a.csv", "b.csv")),
        ("-o m a.csv", ("a.csv", None)),
    ],
)
def test_the_command_line_takes_one_file_or_two(line, expected):
    options = make_parser().parse_args(["train", *line.split()])
    assert (options.file, options.test) == expected


def test_a_sheet_is_read_as_its_csv_is(tmp_path, file):
    rows = [["Sales"], [], ["day", "price", "note", "label"]]
    rows += [[datetime.date(2024, 2, 1), 12.345, "a\nb", 1], [], [datetime.date(2024, 3, 1), 950, "", 2]]
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for row in rows:
        sheet.append([None, *row])
    book.save(path := tmp_path / "a.xlsx")
    csv.writer(text := io.StringIO()).writerows(rows)
    expected = list(read(file("a.csv", text.getvalue()), inputs="all", decimal="."))
    assert list(read(path, inputs="all")) == list(read(path, inputs="all", sheet="data")) == expected
    assert read(path, inputs="all", sheet=1).origin(1).startswith("row 6 of the sheet 'Data'")
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(ValueError, match="has the sheets 'Data', 'Data Copy'. Name one with sheet="):
        read(path, inputs="all")
    sheet["XFD1000000"] = 1
    book.save(path)
    with pytest.raises(ValueError, match="reaches to the cell XFD1000000, past the limit"):
        read(path, inputs="all", sheet="Data")


def test_nested_columns(tmp_path):
    frame = pd.DataFrame({"translation": [{"en": "a cat", "sv": "en katt"}, {"en": "no", "sv": "nej"}]})
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "a.parquet")
    for source in (frame, tmp_path / "a.jsonl", tmp_path / "a.parquet"):
        data = read(source, text="translation.en", label="translation.sv", task="generate")
        assert list(data) == list(read_like(columns_of(data), source)) == [("a cat", "en katt"), ("no", "nej")]
    with pytest.raises(ValueError, match="no 'de' in row 0, whose keys are: 'en', 'sv'"):
        read(frame, text="translation.de", label="translation.sv")


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('"quote  K W\nzo Z OW1 X\n', {"header": False, "separator": " "}, [('"quote', "K W"), ("zo", "Z OW1 X")]),
        ("a B C\nd E F\n", {"header": False, "separator": " ", "task": "generate"}, [("a", "B C"), ("d", "E F")]),
        (
            "so good x\nno y\n",
            {"header": False, "separator": " ", "text": 0, "label": -1},
            [("so good", "x"), ("no", "y")],
        ),
        ('label text\nx a "b" c\ny d\n', {"separator": " "}, [('a "b" c', "x"), ("d", "y")]),
        ('"text" "label"\n"a b" "x"\n', {"separator": " "}, [("a b", "x")]),
        ('1::"A" b:c::x\n', {"header": False, "separator": "::", "text": 1, "label": 2}, [('"A" b:c', "x")]),
        ('text\tlabel\n"a\tx\nb"\ty\n"c"\tz\n', {}, [('"a', "x"), ('b"', "y"), ('"c"', "z")]),
        ('label\ttext\nx\t"a\ny\tb"\n', {}, [('"a', "x"), ('b"', "y")]),
        ('label\ttext\nx\t"a\nb ""c"""\ny\t"d"\n', {}, [('a\nb "c"', "x"), ("d", "y")]),
    ],
)
def test_marks_are_text_where_they_are_no_quoting(file, content, options, expected):
    assert list(read(file("a.txt", content), **options)) == expected


def test_lists_of_positives_and_negatives():
    rows = [{"query": "q", "pos": ["p 1", "p 2"], "neg": ["n 1", "n 2"]}, {"query": "r", "pos": ["p"], "neg": ["n"]}]
    rows.append({"query": "s", "pos": "p", "neg": []})
    assert [list(texts.values()) for texts in read(rows, task="match").texts] == [
        ["q", "p 1", "n 1", "n 2"],
        ["q", "p 2", "n 1", "n 2"],
        ["r", "p", "n", "n"],
        ["s", "p", "p", "p"],
    ]
