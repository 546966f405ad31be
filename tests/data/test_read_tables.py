"""CSV and TSV files, as people and programs write them."""

import bz2
import csv
import gzip
import io
import lzma
import zipfile

import pytest

from fnets.data import read

CLEAN = 'text,label\n"Fine, truly.",pos\n"Café ""noir""",neg\nNA,neg\n"Two\nlines",pos\n'
EXAMPLES = [("Fine, truly.", "pos"), ('Café "noir"', "neg"), ("NA", "neg"), ("Two\nlines", "pos")]


def written(rows, **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows(rows)
    return out.getvalue()


@pytest.fixture
def load(tmp_path):
    def load(content, name="train.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read(tmp_path / name, **options)

    return load


SAME = {
    "clean": CLEAN,
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-16 with no mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "crlf": written([("text", "label"), *EXAMPLES]),
    "cr": written([("text", "label"), *EXAMPLES], lineterminator="\r", quoting=csv.QUOTE_ALL),
    **{f"separator {s!r}": written([("text", "label"), *EXAMPLES], delimiter=s) for s in ";\t|"},
    "sep line": "sep=;\n" + written([("text", "label"), *EXAMPLES], delimiter=";"),
    "title": "Reviews, 2024\nExported by Ann,\n\n" + CLEAN,
    "header case": CLEAN.replace("text,label", " Text , LABEL "),
    "empty rows": CLEAN.replace("NA,", "\n,\n  \nNA,") + ",\n\n",
    "trailing separator": written([(*row, "") for row in [("text", "label"), *EXAMPLES]]),
    "index column": written([("", "Sentiment", "Review"), *((i, y, x) for i, (x, y) in enumerate(EXAMPLES))]),
    "one known name": written([("id", "Kritik", "label"), *((i, x, y) for i, (x, y) in enumerate(EXAMPLES))]),
    "space after separator": 'label, text\npos, "Fine, truly."\nneg, "Café ""noir"""\nneg, NA\npos, "Two\nlines"\n',
    "no header": written([(y, x) for x, y in EXAMPLES], delimiter="\t"),
}


@pytest.mark.parametrize("form", SAME)
def test_other_forms_give_the_clean_result(load, form):
    assert list(load(SAME[form])) == EXAMPLES


def test_cells_are_text(load):
    assert list(load("text,label\nnull,01\n007,1\n,NA\n")) == [("null", "01"), ("007", "1"), ("", "NA")]


def test_columns_by_name_or_number(load):
    table = "a,Long Name,c\nx,good,p\ny,bad,n\n"
    assert load(table, text="long_name", label="c")[1] == ("bad", "n")
    with pytest.raises(ValueError, match="whether line 1 .* is the header"):
        load(table, text=1, label=-1)
    assert len(load(table, text=1, label=-1, header=1)) == 2
    assert load("1,good,p\n2,fine,p\n", text="1", label="2")[0] == ("good", "p")


def test_several_text_columns_are_joined(load):
    assert load("a,b,c\nx,good,p\n,bad,n\n", text=["b", 0], label="c").texts == ["good x", "bad"]
    assert load("x,good,p\ny,fine,p\n", text=[0, 1], label=2).texts == ["x good", "y fine"]


def test_swapped_columns_are_refused(load):
    rows = [("text", "label"), ("a", "Hello"), *(("a", f"Hello, my parcel\nnumber {n} is late") for n in range(20))]
    with pytest.raises(ValueError, match="If the columns are swapped"):
        load(written(rows))


def test_a_code_page_is_named_by_line_and_can_be_given(load):
    content = ("text,label\n" + "plain,pos\n" * 3000 + "café,neg\n").encode("cp1252")
    with pytest.raises(ValueError, match="Line 3002 .* not UTF-8.*--encoding.*cp1252"):
        load(content)
    assert load(content, encoding="cp1252")[-1] == ("café", "neg")


def test_tsv_without_quoting_keeps_its_quotation_marks(load):
    texts = ['"Open and never closed', '"Jaws" is good', 'ends with one"', "plain"]
    assert load("text\tlabel\n" + "".join(f"{t}\ty\n" for t in texts), "a.tsv").texts == texts
    assert load("label\ttext\n" + "".join(f"y\t{t}\n" for t in texts), "a.tsv").texts == texts


def spreadsheet():
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")
    return out.getvalue()


REFUSED = {
    "is empty": "",
    "only a header": "text,label\n",
    "none of its 1 row has a label": "text,label\na,\n",
    "columns are: 'a', 'b', 'c'.*fnets.read.source, text=..., label=...": "a,b,c\n1,2,3\n",
    "holds the text.*'review', 'comment', 'label'": "review,comment,label\n1,2,3\n",
    "holds the label": "text,label,label\n1,2,3\n",
    "Line 3 .* has 3 cells": "text,label\na,pos\nb, and c,neg\n",
    "quotation mark in the row that starts on line 3": 'text,label\na,pos\n"b,neg\nc,pos\n',
    "spreadsheet.*format 'workbook'": spreadsheet(),
    "limit of 20,000 columns": "," * 30_000 + "x\n",
    "damaged or cut short": gzip.compress(CLEAN.encode())[:-12],
    "line 2 .* limit of 10,000,000": "text,label\n" + "a" * 10_000_001 + ",pos\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_cause(load, message):
    with pytest.raises(ValueError, match=message):
        load(REFUSED[message])


def test_wrong_options(load, tmp_path):
    with pytest.raises(FileNotFoundError, match="There is no file .*absent.csv"):
        read(tmp_path / "absent.csv")
    for options, message in [
        ({"label": "stars"}, "no column 'stars'.*'text', 'label'"),
        ({"text": "label", "label": "label"}, "both the text and the label"),
        ({"text": "txt", "label": "labl"}, r"Did you mean 'text'\?$"),
        ({"text": "text,label"}, "repeat --text"),
        ({"text": ["text", "text"]}, "none twice"),
        ({"text": []}, "at least one"),
        ({"encoding": "klingon"}, "not an encoding"),
        ({"format": "xml"}, "not a format"),
        ({"label_separator": ""}, "separator must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(CLEAN, **options)


def test_long_cells_leave_the_global_limit_alone(load):
    assert len(load("text,label\n" + "word " * 200_000 + ",pos\n").texts[0]) == 1_000_000
    assert csv.field_size_limit() == 131_072


REPORTED = {
    "c,\nd,\n": ("Skipped 2 rows with no label; the first is line 5", []),
    "text,label\n": ("header is repeated; the first is line 5", []),
    "c,POS\nd, pos\n": ("case or spacing.*'POS' as 'pos'.* 2 places; the first is line 5", ["pos", "pos"]),
}
AMBIGUOUS = {
    "c\n": "Line 5 .* has 1 cell",
    "Total,3\n": "line 5 .* row of totals",
    "c,['x']\n": "line 5 .* printed list",
    "c,pos.\n": "'pos.' in line 5 .* without that ending",
    "c,pos|neg\n": "line 5 .* give the label separator '[|]'",
    'c,"neg\nd"\n': "line break inside the label .* line 5",
}


@pytest.mark.parametrize("rows", AMBIGUOUS)
def test_a_row_that_could_be_two_things_is_refused(load, rows):
    with pytest.raises(ValueError, match=AMBIGUOUS[rows]):
        load("text,label\na,pos\na,pos\nb,neg\n" + rows)


@pytest.mark.parametrize("rows", REPORTED)
def test_each_oddity_is_reported_once(load, rows):
    message, labels = REPORTED[rows]
    with pytest.warns(UserWarning, match=message) as caught:
        data = load("text,label\na,pos\na,pos\nb,neg\n" + rows)
    assert len(caught) == 1
    assert data.labels[3:] == labels


def test_several_labels_in_a_cell(load):
    with pytest.warns(UserWarning, match="none of the labels; the first is line 4"):
        data = load("text,label\na,x | y\nb,x\nc,\n", label_separator="|")
    assert (data.task, data.labels) == ("multilabel", [["x", "y"], ["x"], []])


def test_places_count_lines_and_survive_slicing(load):
    data = load(CLEAN + "\nlast,pos\n")
    assert data[::-1][[0]].origin(0).startswith("line 8 of '")


def test_control_characters_stay_out_of_messages(load):
    with pytest.raises(ValueError) as caught:
        load("a\x1b[2J,b\x07,c\n1,2,3\n", "odd\x1b.csv")
    assert str(caught.value).isprintable()


def test_trec(public_data):
    data = read(public_data / "trec" / "train.csv.gz")
    assert repr(data) == "Dataset(5,452 examples, 6 labels, task='classify')"
