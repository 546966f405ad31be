"""What annotation tools export, and the other layouts of tags and labels."""

import csv
import io
import json

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fnets.data import read, read_like, read_texts
from fnets.runtime import Columns
from fnets.tasks import Multilabel

TEXTS = ["Bo Dahl left Lund.", "It rained"]
TAGGED = [(["Bo", "Dahl", "left", "Lund", "."], ["B-PER", "I-PER", "O", "B-LOC", "O"]), (["It", "rained"], ["O", "O"])]
TRIPLES = [[0, 7, "PER"], [13, 17, "LOC"]]
OBJECTS = [{"start": start, "end": end, "label": kind} for start, end, kind in TRIPLES]
STUDIO = [{"start": a, "end": b, "text": TEXTS[0][a:b], "labels": [kind]} for a, b, kind in TRIPLES]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(*rows):
    csv.writer(out := io.StringIO()).writerows(rows)
    return out.getvalue()


def both(key, spans, **more):
    return lines({"text": TEXTS[0], key: spans, **more}, {"text": TEXTS[1], key: [], **more})


def task(text, *results, **annotation):
    return {"id": 1, "data": {"text": text, "source": "web"}, "annotations": [{"result": list(results), **annotation}]}


def choice(*names, control="mood"):
    return {"from_name": control, "type": "choices", "value": {"choices": list(names)}}


SPANS = {
    "doccano.jsonl": both("label", TRIPLES, id=1, Comments=[]),
    "doccano with relations.jsonl": both(
        "entities", [{"id": 0, "start_offset": a, "end_offset": b, "label": x} for a, b, x in TRIPLES], relations=[]
    ),
    "prodigy.jsonl": lines(
        {"text": TEXTS[0], "tokens": [{"text": "Bo"}], "spans": OBJECTS, "answer": "accept", "_task_hash": 1},
        {"text": TEXTS[1], "tokens": [{"text": "It"}], "answer": "accept", "_task_hash": 2},
    ),
    "spacy docs.jsonl": both("ents", OBJECTS, tokens=[{"id": 0, "start": 0, "end": 2}], sents=[]),
    "spacy pairs.json": json.dumps([[TEXTS[0], {"entities": TRIPLES}], [TEXTS[1], {"entities": []}]]),
    "label studio.json": json.dumps(
        [task(TEXTS[0], *({"from_name": "ner", "value": x} for x in STUDIO), {"type": "relation"}), task(TEXTS[1])],
        indent=1,
    ),
    "label studio min.json": json.dumps([{"text": TEXTS[0], "label": STUDIO}, {"text": TEXTS[1]}]),
    "label studio.csv": table(["id", "label", "text"], [1, json.dumps(STUDIO), TEXTS[0]], [2, "", TEXTS[1]]),
    "printed by pandas.csv": table(["text", "entities"], [TEXTS[0], list(map(tuple, TRIPLES))], [TEXTS[1], []]),
}


@pytest.mark.parametrize("name", SPANS)
def test_spans_become_words_and_tags(file, name):
    data = read(file(name, SPANS[name]))
    assert (data.task, list(data)) == ("tag", TAGGED)
    assert list(read_texts(file(name, SPANS[name]))) == TEXTS


def test_spans_in_a_data_frame_and_after_rows_without_any(tmp_path):
    pd.DataFrame({"text": TEXTS[::-1], "spans": [[], OBJECTS]}).to_parquet(path := tmp_path / "a.parquet")
    assert list(read(path)) == list(read(pd.read_parquet(path))) == TAGGED[::-1]


@pytest.mark.parametrize(
    ("text", "spans", "message", "expected"),
    [
        ("anti-Lund talk", [[5, 9, "LOC"]], "Split words", "anti-/O Lund/B-LOC talk/O"),
        ("Lund Bank", [[0, 4, "LOC"], [0, 9, "ORG"]], "overlap a longer", "Lund/B-ORG Bank/I-ORG"),
        ("😀 Lund", [{"start": 3, "end": 7, "text": "Lund", "label": "LOC"}], "Moved", "😀/O Lund/B-LOC"),
        ("a b", [[1, 2, "X"]], "hold no word", "a/O b/O"),
        ("a b", [{"start": 0, "end": 1, "label": "X", "answer": "reject"}], "not accepted", "a/O b/O"),
    ],
)
def test_a_span_that_is_changed_is_counted(text, spans, message, expected):
    with pytest.warns(UserWarning, match=f"{message}.* 1 row; the first is row 0"):
        words, tags = read([(text, spans)], overlaps="longest")[0]
    assert " ".join(map("/".join, zip(words, tags, strict=True))) == expected


@pytest.mark.parametrize(
    ("example", "message"),
    [
        (("short", [[0, 9, "X"]]), "the text has 5 characters"),
        (("short", [[3, 1, "X"]]), "a start and then an end"),
        (("short", [{"start": 0, "end": 1}]), "lacks a type"),
        (("short", [{"start": 0, "end": 1, "label": "X", "text": "z"}]), "its text does not hold"),
        ((["a", "b"], [[0, 1, "X"]]), "may count words or characters"),
        (("short", "pos"), "rows above have lists of spans"),
    ],
)
def test_bad_spans_are_refused_with_their_row(example, message):
    with pytest.raises(ValueError, match=f"row 1 .*{message}"):
        read([(TEXTS[0], TRIPLES), example])


def test_random_spans_keep_their_text():
    rng = np.random.default_rng(0)
    for _ in range(200):
        text = "".join(rng.choice(list("ab é-.北 "), 30))
        cuts = np.sort(rng.choice(31, 6, replace=False)).reshape(3, 2).tolist()
        with pytest.warns(UserWarning):  # The first row splits a word.
            words, tags = read([("ab", [[0, 1, "X"]]), (text, [[*cut, f"T{n}"] for n, cut in enumerate(cuts)])])[1]
        assert "".join(words) == text.replace(" ", "")
        for n, (start, end) in enumerate(cuts):
            own = [word for word, tag in zip(words, tags, strict=True) if tag[2:] == f"T{n}"]
            assert "".join(own) == text[start:end].replace(" ", "")


def test_label_studio_takes_the_annotation_that_counts(file):
    disputed = task("c", choice("pos"))
    disputed["annotations"].append({"result": [choice("neg")]})
    settled = {**disputed, "annotations": [*disputed["annotations"], {"result": [choice("neg")], "ground_truth": True}]}
    outvoted = {**disputed, "annotations": [*disputed["annotations"], {"result": [choice("neg")]}]}
    tasks = [task("a", choice("pos")), task("b", choice("pos"), was_cancelled=True), outvoted, settled]
    with pytest.warns(UserWarning, match="Skipped 1 row with no annotation; the first is row 1"):
        assert read(file("a.json", json.dumps(tasks))).labels == ["pos", "neg", "neg"]
    with pytest.raises(ValueError, match="task in row 1 disagree, and none has a majority.*ground truth"):
        read([settled, disputed])
    votes = [[1, n, n, "a", label] for n, label in enumerate(["pos", "neg", "neg"])] + [[2, 1, 3, "b", "pos"]]
    flat = table(["id", "annotator", "annotation_id", "text", "label"], *votes)
    assert list(read(file("a.csv", flat))) == [("a", "neg"), ("b", "pos")]
    two = [task("a", choice("pos"), choice("x", "y", control="topic"))]
    assert read(two, label="topic").labels == [["x", "y"]]
    with pytest.raises(ValueError, match="several controls: 'mood', 'topic'"):
        read(two)
    several = table(["text", "label"], ["a", json.dumps({"choices": ["x", "y"]})], ["b", "x"])
    assert read(file("a.csv", several)).labels == [["x", "y"], ["x"]]


def test_prodigy_gives_what_was_accepted():
    tasks = [{"text": text, "label": "X", "answer": text} for text in ("accept", "reject", "ignore")]
    with pytest.warns(UserWarning, match="Skipped 2 rows whose answer is not 'accept'; the first is row 1"):
        assert list(read(tasks)) == [("accept", "X")]
    assert read(tasks, label="answer").labels == ["accept", "reject", "ignore"]
    chosen = {"text": "a", "options": [], "accept": ["X"], "answer": "accept"}
    assert read([chosen]).labels == ["X"]
    assert read([{**chosen, "accept": x, "config": {"choice_style": "multiple"}} for x in (["X"], [])])[1] == ("a", [])
    with pytest.warns(UserWarning, match="Skipped 2 rows whose answer is not 'accept'"):
        assert list(read(pd.DataFrame(tasks).assign(_task_hash=0))) == [("accept", "X")]


def test_cats():
    exclusive = [("a", {"cats": {"x": 1.0, "y": 0.0}}), ("b", {"cats": {"x": False, "y": True}})]
    assert read(exclusive).labels == ["x", "y"]
    soft = read({"text": ["a", "b"], "cats": [{"x": 1, "y": 0.9}, {"x": 0}]})
    assert soft.labels == [["x", "y"], []]
    np.testing.assert_equal(soft.soft_labels, [{"x": 1, "y": 0.9}, {"y": np.nan}])
    with pytest.raises(ValueError, match="never say that a label does not apply"):
        read([("a", {"cats": {"x": 1}}), ("b", {"cats": {"y": 1}})], task="multilabel")


def test_a_label_that_cats_leave_open_counts_nowhere():
    data = read([("a", {"cats": {"x": 1, "y": 1}}), ("b", {"cats": {"x": 0}}), ("c", {"cats": {"x": 1, "y": 0}})])
    multilabel = Multilabel.learn(data)
    gradient = jax.grad(lambda logits: multilabel.loss(logits, multilabel.targets(data)).sum())(np.zeros((3, 2), "f"))
    assert np.sign(gradient).tolist() == [[-1, -1], [1, 0], [-1, 1]]
    scores = [np.float32([[0.9, 0.8], [0.1, open_score], [0.7, 0.2]]) for open_score in (0.01, 0.99)]
    low, high = (multilabel.report(own, data) for own in scores)
    assert (low.f1, high.f1, low.loss) == (1, 1, high.loss)
    assert multilabel.calibrate(scores[0], data) == multilabel.calibrate(scores[1], data)


def test_offsets_count_as_their_tool_counts_or_the_reader_asks():
    def person(start, end, tool, **options):
        words, tags = read([{"text": "😀😀😀😀 Ada and Bob", "label": [[start, end, "PER"]], **tool}], **options)[0]
        return words[tags.index("B-PER")]

    doccano = {"Comments": []}
    assert person(9, 12, doccano) == person(9, 12, {}, offsets="utf-16") == "Ada"
    assert person(9, 12, {}) == person(9, 12, doccano, offsets="characters") == "and"
    with pytest.raises(ValueError, match="row 0 has an emoji.*count characters.*offsets="):
        person(5, 8, doccano)
    with pytest.raises(ValueError, match="count utf-16"):
        person(17, 20, {})


def test_an_empty_list_of_doccano_is_asked_about(file):
    rows = ({"text": text, "label": label, "Comments": []} for text, label in [("a", ["x"]), ("b", ["y"]), ("c", [])])
    path = file("a.jsonl", lines(*rows))
    with pytest.raises(ValueError, match="line 3 .* is empty.*task='classify'.*task='multilabel'"):
        read(path)
    assert read(path, task="multilabel").labels == [["x"], ["y"], []]
    with pytest.warns(UserWarning, match="Skipped 1 row with no label"):
        assert read(path, task="classify").labels == ["x", "y"]


def test_prodigys_single_decisions_become_one_sentence():
    tasks = [{"_view_id": "ner", "answer": "accept", "text": TEXTS[0], "spans": [span]} for span in OBJECTS]
    assert list(read(tasks)) == [(TAGGED[0][0], ["B-PER", "I-PER", "-100", "B-LOC", "-100"])]


def test_the_case_of_a_spans_type_counts():
    assert read([(["5", "MB", "Mb"], ["O", "B-MB", "B-Mb"])]).labels == [["O", "B-MB", "B-Mb"]]


@pytest.mark.parametrize(
    ("name", "content", "message", "options", "labels"),
    [
        ("a.csv", "text,label\na,x|y\nb,y|z\n", "label_separator=", {"label_separator": "|"}, ["x", "y"]),
        ("a.conll", "B-X Bo\nO ran\n\nO it\n", "text=1, label=0", {"text": 1, "label": 0}, ["B-X", "O"]),
        (
            "a.tsv",
            "text_a\tlabel\nBo\x02ran\tB-X\x02O\n",
            "label_separator=",
            {"task": "tag", "label_separator": "\x02"},
            ["B-X", "O"],
        ),
        (
            "a.jsonl",
            lines({"tokens": ["a", "b"], "tags": [1, 0]}),
            "label_names=",
            {"label_names": list("OX")},
            ["X", "O"],
        ),
        ("a.jsonl", lines({"text": "a b", "label": [[0, 1, "X"], [0, 3, "Y"]]}), "overlaps='longest'", None, None),
    ],
)
def test_labels_that_could_be_two_things_name_their_option(file, name, content, message, options, labels):
    with pytest.raises(ValueError, match=message):
        read(file(name, content))
    if options is not None:
        assert read(file(name, content), **options).labels[0] == labels


def test_a_word_on_each_row(file):
    path = file("a.csv", "Sentence #,Word,POS,Tag\nSentence: 1,NA,N,B-X\n,ran,V,O\nSentence: 2,It,P,O\n")
    with pytest.raises(ValueError, match="single words.*sentence='Sentence #'"):
        read(path)
    data = read(path, sentence="Sentence #")
    assert list(data) == [(["NA", "ran"], ["B-X", "O"]), (["It"], ["O"])] and data.origin(1).startswith("line 4")
    assert list(read_texts(path, sentence=0)) == [["NA", "ran"], ["It"]]
    with pytest.raises(ValueError, match="row 0.*keep_default_na"):
        read(pd.read_csv(path), sentence=0)


def test_a_column_for_each_label(file):
    path = file("a.csv", "id,comment,rude,spam\n1,a,1,TRUE\n2,b,,yes\n3,c,0,0.0\n")
    data = read(path, label=["rude", "spam"])
    assert (data.task, list(data)) == ("multilabel", [("a", ["rude", "spam"]), ("b", ["spam"]), ("c", [])])
    assert read(path, label=["rude", "spam"], label_names=["R", "S"]).labels[1] == ["S"]
    assert read({"text": ["a"], "x": [0], "y": [1]}, label=["x", "y"], task="classify").labels == ["y"]
    with pytest.raises(ValueError, match="'id' has '2' in line 3.*task='regress'"):
        read(path, label=["id", "spam"])


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["a b", "B-X O"], {"task": "tag"}, (["a", "b"], ["B-X", "O"])),
        (["['a', \"it's\"]", "['B-X', 'O']"], {"task": "tag"}, (["a", "it's"], ["B-X", "O"])),
        (["['a' ',']", "[1 0]"], {"task": "tag", "label_names": ["O", "B-X"]}, (["a", ","], ["B-X", "O"])),
        (["a", "['x', 'y']"], {"task": "multilabel"}, ("a", ["x", "y"])),
        (["a", "[1, 0, 1]"], {"label_names": list("xyz")}, ("a", ["x", "z"])),
        (["a", "2,0"], {"label_names": list("xyz"), "label_separator": ","}, ("a", ["z", "x"])),
        (["a", "2"], {"label_names": list("xyz")}, ("a", "z")),
    ],
)
def test_an_option_decodes_a_cell(file, cells, options, expected):
    assert read(file("a.csv", table(["text", "label"], cells)), **options)[0] == expected


def test_a_model_reads_cells_as_it_was_trained_on_them():
    assert read_like(Columns(model_task="tag"), [("a b", "X O")])[0] == (["a", "b"], ["X", "O"])
    assert read_like(Columns(model_task="classify"), [("a", ["x"])]).labels == ["x"]
    assert read_like(Columns(model_labels=("us", "US")), [("a", "us"), ("b", "US")]).labels == ["us", "US"]


def test_parquet_gives_the_names_of_its_classes(tmp_path):
    names = {"names": ["O", "B-X"], "_type": "ClassLabel"}
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": names, "tags": {"feature": names}}}})}
    columns = {"text": ["a", "b"], "label": [1, -1], "words": [["a", "b"], ["c"]], "tags": [[1, -100], [0]]}
    pq.write_table(pa.table(columns, metadata=metadata), path := tmp_path / "a.parquet")
    assert read(path, label="tags", text="words").labels == [["B-X", "-100"], ["O"]]
    with pytest.warns(UserWarning, match="Skipped 1 row with no label"):
        assert list(read(path, text="text")) == [("a", "B-X")]
    assert read_like(Columns(model_labels=("0", "1")), path, text="text").labels == ["1", "-1"]
    with pytest.raises(ValueError, match="row 0 .* names are for the numbers 0 to 0"):
        read(path, text="text", label_names=["one"])


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("# id = 1\n1\tBo\tB-X\t-\n2\tran\tO\t-\n", {}, "Bo/B-X ran/O"),
        ("# text: a b\n# no tag\n#rain O\n# O\nb B-X\n", {}, "#rain/O #/O b/B-X"),
        ("# id 7\tdomain=en\na _ _ B-X\n", {}, "a/B-X"),
        ("北\tB-X\n \tO\n\u3000\tO\n", {}, "北/B-X  /O \u3000/O"),
        ("北 B-X\n  O\n", {}, "北/B-X  /O"),
        ("1\t10 000\t_\tNUM\tCD" + "\t_" * 5 + "\n1.1\tx" + "\t_" * 8, {"label": "XPOS"}, "10 000/CD"),
        ("# global.columns = ID FORM NE\n1-2\tdu\t_\n1\tde\tO\n2\tle\tB-X\n", {"label": "NE"}, "de/O le/B-X"),
    ],
)
def test_conll_by_its_conventions(file, content, options, expected):
    [(words, tags)] = read(file("a.conll", content), **options)
    assert " ".join(map("/".join, zip(words, tags, strict=True))) == expected


FRAME = pd.DataFrame({"text": ["a", "b", "c"], "label": ["x", "y", "x"]})


@pytest.mark.parametrize("indent", [0, 1])
@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "values"])
def test_json_as_pandas_writes_it(file, orient, indent):
    assert list(read(file("a.json", FRAME.to_json(orient=orient, indent=indent)))) == list(read(FRAME))


def test_json_with_splits_names_them(file):
    with pytest.raises(ValueError, match="keys 'train', 'test'"):
        read(file("a.json", json.dumps({"train": [["a", "x"]], "test": []}, indent=1)))


def test_tables_of_one_column_are_columns():
    assert list(read((FRAME[["text"]], FRAME[["label"]]))) == list(read(FRAME))
    with pytest.raises(TypeError, match="a table of 'text', 'label'"):
        read((FRAME, FRAME["label"]))
