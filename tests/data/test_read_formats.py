"""The formats other than CSV, and reading texts without labels."""

import gzip
import io
import json
import os

import pytest

from fnets.data import read, read_texts

CONLL = "-DOCSTART- -X- O\n\nZoë NNP B-PER\nran VBD O\n# # O\n\n\nRome NNP B-LOC\n"
SENTENCES = [(["Zoë", "ran", "#"], ["B-PER", "O", "O"]), (["Rome"], ["B-LOC"])]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize("name", ["a.jsonl", "a.JSON.gz", "a.txt"])
def test_json_lines(file, name):
    data = read(file(name, lines({"text": "a", "label": 1}) + "\n" + lines({"Label": 0.0, "Text": 7})))
    assert list(data) == [("a", "1"), ("7", "0")]
    assert data.origin(1).startswith("line 3")


def test_a_json_array(file):
    assert list(read(file("a.json", json.dumps([{"text": "a", "label": "x"}], indent=2)))) == [("a", "x")]


def test_doubtful_readings_are_refused(file):
    with pytest.raises(ValueError, match="could be one sentence with tags.*task='tag'"):
        read(file("a.jsonl", lines({"text": ["A fine film.", "Dull."], "label": ["pos", "neg"]})))
    with pytest.raises(ValueError, match="Every text .* is empty"):
        read(file("a.csv", "text,label\n,pos\n,neg\n"))


def test_json_lines_of_words_and_tags(file):
    data = read(file("a.jsonl", lines(*({"text": "raw", "tokens": w, "ner_tags": t} for w, t in SENTENCES))))
    assert (data.task, list(data)) == ("tag", SENTENCES)


@pytest.mark.parametrize(
    "line, message",
    [
        ('{"text": "a",', "Line 2 .* not valid JSON"),
        ("[" * 5000 + "1" + "]" * 5000, "line 2|Line 2"),
        ('{"label": "x"}', "no 'text' in line 2"),
        ('{"text": "\\ud800", "label": "x"}', "line 2 .* lone surrogate"),
        ('{"text": "a", "label": {"x": 1}}', "label in line 2 .* dict"),
        ("3", "Expected a dict, as in the rows above, in line 2"),
    ],
    ids=range(6),
)
def test_bad_json_lines(file, line, message):
    with pytest.raises(ValueError, match=message):
        read(file("a.jsonl", lines({"text": "a", "label": "x"}) + line))


def test_fasttext(file):
    single = read(file("a.txt", "__label__x one, two\n\nthree __label__y\n"))
    assert (single.task, list(single)) == ("classify", [("one, two", "x"), ("three", "y")])
    several = read(file("a.train", "__label__x __label__y one\n__label__y\n"))
    assert (several.task, list(several)) == ("multilabel", [("one", ["x", "y"]), ("", ["y"])])


@pytest.mark.parametrize(
    "name, content", [("a.txt.gz", CONLL), ("a.tsv", CONLL.replace(" ", "\t")), ("a.iob", "word pos tag\n" + CONLL)]
)
def test_conll(file, name, content):
    data = read(file(name, content))
    assert (data.task, list(data)) == ("tag", SENTENCES)


def test_conll_columns(file):
    assert read(file("a.txt", CONLL), label=1).labels[0] == ["NNP", "VBD", "#"]
    with pytest.raises(ValueError, match="tag in column 3"):
        read(file("a.txt", CONLL), label=3)
    with pytest.raises(ValueError, match="Line 9 .* 2 columns, but the lines above have 3"):
        read(file("a.txt", CONLL + "fell VBD\n"))


def test_conllu(file):
    rows = [("1-2", "du", "_", "_"), ("1", "de", "de", "ADP"), ("2", "le", "le", "DET")]
    content = "# text = du\n" + "".join("\t".join([*row, *"______"]) + "\n" for row in rows)
    assert list(read(file("a.conllu", content))) == [(["de", "le"], ["ADP", "DET"])]


def test_conll_2000(public_data):
    data = read(public_data / "conll2000" / "test.txt.gz")
    assert (data.task, len(data), sum(map(len, data.labels))) == ("tag", 2012, 47377)


def test_a_folder_for_each_class(file, tmp_path):
    for name in ["pos/1.txt", "pos/2.txt", "neg/1.txt", "unsup/1.txt", "neg/.DS_Store", "urls_pos.txt"]:
        file(f"imdb/train/{name}", f"in\n{name}\n")
    data = read(tmp_path / "imdb" / "train")
    assert list(data) == [("in\nneg/1.txt", "neg"), ("in\npos/1.txt", "pos"), ("in\npos/2.txt", "pos")]
    assert data.origin(2).endswith("2.txt'")
    with pytest.raises(ValueError, match="perhaps .*train'"):
        read(tmp_path / "imdb")
    with pytest.raises(ValueError, match="no folder for each class"):
        read(tmp_path / "imdb" / "train" / "pos")


def test_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "a.parquet"
    parquet.write_table(arrow.table({"n": [1, 2], "text": ["a", ""], "labels": [["x", "y"], []]}), path)
    assert list(read(path)) == [("a", ["x", "y"]), ("", [])]
    assert list(read_texts(path)) == ["a", ""]
    assert list(read_texts(path, text=["text", "n"])) == ["a 1", "2"]
    parquet.write_to_dataset(parquet.read_table(path), tmp_path / "parts", partition_cols=["n"])
    for folder in ("parts", "parts/n=1"):
        with pytest.raises(ValueError, match="a folder of Parquet files.*read_table"):
            read(tmp_path / folder)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="not a whole Parquet file"):
        read(path)


@pytest.mark.parametrize(
    "name, content, texts",
    [
        ("a.txt", 'a, "b\r\n\nc\x0bd\u2028e\n\n', ['a, "b', "", "c\x0bd\u2028e", ""]),
        ("a.txt", "good film\nbad film\n\nfine film\n", ["good film", "bad film", "", "fine film"]),
        ("a.txt", "text\tlabel\na\tx\n", ["a"]),
        ("a.txt", "__label__x a\nb\n__label__y c\n", ["a", "b", "c"]),
        ("a.txt", CONLL, [words for words, _ in SENTENCES]),
        ("a.txt", "", []),
        ("a.conll", "a\nb\n\nc\n", [["a", "b"], ["c"]]),
        ("a.csv", 'text\na\n\n""\nb\n\n', ["a", "", "", "b"]),
        (
            "a.csv",
            'text\nHello, you\n"Hi; all, too"\nBye, 1,000\nx, y\n',
            ["Hello, you", "Hi; all, too", "Bye, 1,000", "x, y"],
        ),
        ("a.csv", "Export\nid,text\n1,a\n2,b\n", ["a", "b"]),
        ("a.txt", "Hello, message\nreview\n", ["Hello, message", "review"]),
        ("a.csv.gz", "id,text,label\n1,a,\n\n2,,x\n", ["a", ""]),
        ("a.jsonl", lines({"words": ["a", "b"]}, {"words": []}), [["a", "b"], []]),
        ("a.jsonl", lines("a", ""), ["a", ""]),
    ],
)
def test_one_text_for_each_input(file, name, content, texts):
    assert list(read_texts(file(name, content))) == texts


def test_one_column_keeps_its_header_and_its_commas(file):
    texts = ["Hello team, I paid twice", "Hi, it is late", "Thanks"]
    path = file("a.csv", "\n".join(["Description (customer)", *texts]))
    assert list(read_texts(path, text="Description (customer)")) == texts
    for options in ({}, {"text": 0}):
        with pytest.raises(ValueError, match="whether line 1 .* header=1"):
            list(read_texts(path, **options))
        assert list(read_texts(path, header=1, **options)) == texts
    with pytest.raises(ValueError, match="whether line 2 .*--format lines"):
        list(read_texts(file("a.csv", "Description\nHello, message\nHi, refund please\n")))
    with pytest.raises(ValueError, match="has 2 cells.*--format lines"):
        list(read_texts(file("a.csv", "text\nfine,pos\ndull,neg\n")))


@pytest.mark.parametrize(
    "content, format", [("id;text\n1;a\n", "csv"), ("Title\nn\tbody\n", "tsv"), ('{"text": "a"}\n{}\n', "jsonl")]
)
def test_a_table_is_not_read_as_lines_unasked(content, format):
    with pytest.raises(ValueError, match=f"--format {format}"):
        list(read_texts(io.BytesIO(content.encode())))
    assert len(list(read_texts(io.BytesIO(content.encode()), format="lines"))) == 2


def test_a_folder_of_texts_needs_no_classes(file, tmp_path):
    file("new/b.txt", "two\nlines\n"), file("new/a.txt", "one"), file("tables/a.csv", "text\na\n")
    assert list(read_texts(tmp_path / "new")) == ["one", "two\nlines"]
    with pytest.raises(ValueError, match="holds tables"):
        list(read_texts(tmp_path / "tables"))
    file("new/more/scan.pdf", "%PDF-1.4")
    with pytest.raises(ValueError, match="scan.pdf' is not a text file. Move it out"):
        read(tmp_path / "new")
    file("new/more/scan.pdf", "three")
    with pytest.warns(UserWarning, match="not the files beside them: 'a.txt'"):
        assert list(read_texts(tmp_path / "new")) == ["three"]


def test_a_stream_can_be_a_table_and_stays_open():
    stream = io.BytesIO(gzip.compress(b"n,what\n1,a\n"))
    assert list(read_texts(stream, text="what")) == ["a"]
    assert not stream.closed
    with pytest.raises(TypeError, match="must give bytes"):
        list(read_texts(io.StringIO("a\n")))


@pytest.mark.timeout(10)
def test_a_line_is_given_before_the_next_arrives():
    source, sink = os.pipe()
    with open(source, "rb") as reader, open(sink, "wb", buffering=0) as writer:
        texts = read_texts(reader)
        for text in ["a", "b"]:
            writer.write(f"{text}\n".encode())
            assert next(texts) == text
