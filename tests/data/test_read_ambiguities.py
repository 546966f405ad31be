"""Options for what the reader guesses, the errors that name them, and that no row is lost in silence."""

import csv
import io
import json
import warnings

import numpy as np
import pytest

from fnets.data import read, read_texts

PAIRED = [(("a b", "c d"), "x")]
AS_CLASSES = {"task": "classify"}
# By the error's message: the source, and options that each settle it.
AMBIGUOUS = {
    "count upwards.*text=": ({"tokens": [["1", "2", "3"]], "tags": [["A", "B", "A"]]}, {"text": "tokens"}),
    "both lists of numbers.*task=": ([([5, 6], [7, 8, 9])], {"task": "generate"}),
    "exactly one label.*task='classify'": ([("a", ["x"]), ("b", ["y"])], AS_CLASSES, {"task": "multilabel"}),
    "label separator '#'": ([("a", "x#y"), ("b", "x")], {"label_separator": "#"}, AS_CLASSES),
    "printed list.*label_names=": ([("a", "[1, 0]"), ("b", "[1, 1]")], {"label_names": ["x", "y"]}, AS_CLASSES),
    "is JSON": ([("a", "x"), ("b", '{"why": "x"}')], AS_CLASSES),
    "as many words.*task='tag'": ([("a b", "B-X O")], {"task": "tag"}, AS_CLASSES),
    "12 different numbers.*task='regress'": ([("a", n / 4) for n in range(12)], {"task": "regress"}, AS_CLASSES),
    "second text.*inputs=": (
        {"text": ["a"], "text_pair": ["b"], "label": ["x"]},
        {"inputs": ["text", "text_pair"]},
        {"text": "text"},
    ),
    "several texts.*inputs=": (PAIRED, {"inputs": ["first", "second"]}),
    "without that ending.*merge_labels=False": ([("a", "1"), ("b", "1.0")], {"merge_labels": False}),
    "row of totals.*task='classify'": ([("a", "1"), ("Total", "2")], AS_CLASSES),
}


@pytest.mark.parametrize("message", AMBIGUOUS)
def test_what_could_be_two_things_is_an_error_that_names_the_option(message):
    source, *settling = AMBIGUOUS[message]
    with pytest.raises(ValueError, match=message):
        read(source)
    assert all(len(read(source, **options)) for options in settling)


def test_merged_labels_are_reported():
    source = [("a", "US"), ("b", "us")]
    with pytest.warns(UserWarning, match="case or spacing.*merge_labels=False"):
        assert len(set(read(source).labels)) == 1
    assert read(source, merge_labels=False).labels == ["US", "us"]


@pytest.mark.parametrize(
    "source",
    [
        [("a", "C#"), ("b", "C")],
        [("very good", "five stars"), ("quite bad", "one star")],
        [("a", n / 2) for n in range(11)],
        [(["in", "1", "2", "days"], ["O", "B-X", "I-X", "O"])],
        {"doc_id": [1, 2], "text": ["a fine film", "dull"], "label": ["x", "y"]},
        [(["split", "already", "here"], "x")],
    ],
)
def test_clean_examples_get_no_warning(source):
    assert len(read(source))


def test_the_public_sets_get_no_warning(public_data):
    paths = [public_data / name for name in ("banking77/test.csv.gz", "germeval/test.csv.gz", "conll2000/test.txt.gz")]
    assert all(len(read(path)) > 2000 for path in paths)


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        (
            "x;a, b, c\ny;'d; e, f'\nx;g, h, i\n",
            {"separator": ";", "quoting": "'", "label": 0},
            ["a, b, c", "d; e, f", "g, h, i"],
        ),
        ('text\tlabel\n"a"\tx\n5" b\ty\n', {"separator": "tab", "quoting": "none"}, ['"a"', '5" b']),
        ("a,x,1\nb,y,2\n", {"header": False, "text": 0, "label": 1}, ["a", "b"]),
        ("text,label\nb,y\n", {"header": False, "text": 0, "label": 1}, ["text", "b"]),
        ("p,x\na,x\nb,x\n", {"header": True, "text": 0, "label": 1}, ["a", "b"]),
        ("text,label\nsubtitle\np:q\na:x\n", {"header": 3, "separator": ":", "text": "p"}, ["a"]),
        ("word,kind\na,x\nquestion,topic\nb,x\n", {}, ["a", "question", "b"]),
        ("__label__x,a b\n__label__y,__label__x, c\n", {"format": "fasttext", "separator": ","}, ["a b", "c"]),
    ],
)
def test_options_settle_a_table(file, content, options, expected):
    assert read(file("a.csv", content), **options).texts == expected


@pytest.mark.parametrize(
    ("name", "content", "options", "message", "settling"),
    [
        ("a.tsv", 'text\tlabel\n"a ""b"""\tx\n5" b\ty\n', {}, "Line 2 .* marks.*quoting=", {"quoting": "none"}),
        ("a.csv", "a,x,1\nb,y,2\n", {"text": 0, "label": 1}, "whether line 1 .*header=False", {"header": False}),
        ("a.txt", "__label__x,a b\n__label__y,c d\n", {}, "holds ','.*separator=','", {"separator": " "}),
        ("a.conll", "a B-X 0.9\nb O 0.8\n\nc O 0.7\n", {}, "column 1 has tags of spans.*label=", {"label": 1}),
    ],
)
def test_a_layout_that_could_be_two_things_is_an_error(file, name, content, options, message, settling):
    with pytest.raises(ValueError, match=message):
        read(file(name, content), **options)
    assert len(read(file(name, content), **options, **settling)) == 2


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("p,q,,\nx,a,,\ny,b,c,\n", {"text": "q", "label": "p"}, "columns with no name.*line 3"),
        ("a,x\ntext,label\nb,y\n", {}, "Skipped the lines above line 2"),
    ],
)
def test_what_is_left_out_is_reported(file, content, options, message):
    with pytest.warns(UserWarning, match=message):
        read(file("a.csv", content), **options)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.csv", {}, "header=False.*numbers from 0"),
        ("a.csv", {"header": False}, "columns have numbers from 0"),
        ("a.csv", {"header": 9}, "no header on line 9"),
        ("a.csv", {"header": 0}, "header must be"),
        ("a.csv", {"separator": "\n"}, "must be a string such as"),
        ("a.csv", {"quoting": "minimal"}, "quoting must be"),
        ("a.csv", {"label_names": "ab"}, "label_names must list"),
        ("a.jsonl", {"separator": ";"}, "separator cannot apply to jsonl"),
    ],
)
def test_refusals_name_an_option(file, name, options, message):
    with pytest.raises(ValueError, match=message):
        read(file(name, "3,a,b\n4,c,d\n3,e,f\n"), **options)


def test_texts_take_the_same_options():
    assert list(read_texts(io.BytesIO(b"1;'a;b'\n"), separator=";", quoting="'", header=False, text=1)) == ["a;b"]


def test_one_bad_byte_is_shown_where_it_is(file):
    with pytest.raises(ValueError, match="Line 2 .* byte 0xE5 after 'ab'. The text before it is sound"):
        read(file("a.conll", "北 O\nab".encode() + b"\xe5 O\n"))


WORDS = ["text", "label", "question", "topic", "a", "b c", "NA", "#", "1", "", '"', "x,y", "x;y", "x\ty", "x\ny", "é"]


@pytest.mark.thinned
@pytest.mark.parametrize("seed", range(8))
def test_no_row_is_dropped_or_changed_in_silence(file, seed):
    """Cells look like headers and separators. With every option a reading is exact; without, it may object."""
    rng = np.random.default_rng(seed)
    for _ in range(60):
        rows = [
            (" ".join(rng.choice(WORDS, rng.integers(1, 3))), f"l{rng.integers(2)}") for _ in range(rng.integers(2, 9))
        ]
        if rng.random() < 0.3:
            rows.insert(rng.integers(1, len(rows)), ("question", "topic"))
        separator, header = str(rng.choice(list(",;\t|"))), [[], ["text", "label"], ["p", "q"]][rng.integers(3)]
        csv.writer(out := io.StringIO(), delimiter=separator).writerows([header, *rows] if header else rows)
        path, explicit = file("a.csv", out.getvalue()), {"separator": separator, "quoting": '"', "text": 0, "label": 1}
        as_json = file("a.jsonl", "\n".join(json.dumps({"text": text, "label": label}) for text, label in rows))
        for source, options in ((path, explicit | {"header": bool(header)}), (as_json, {}), (path, {})):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                try:
                    found = list(read(source, **options))
                except ValueError:
                    found = None
            is_guess = source == path and not options
            # A first row whose label never recurs, and whose text is a column's name, is a header to any reader.
            is_header = not header and rows[0][0].strip() in WORDS[:4] and all(x != rows[0][1] for _, x in rows[1:])
            assert found == rows or (is_guess and (found is None or caught or is_header)), out.getvalue()
