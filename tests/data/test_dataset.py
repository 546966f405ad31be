"""Data that is in memory already, and the Dataset that all sources become."""

import tracemalloc

import numpy as np
import pytest

from fnets._examples.dataset import fingerprint
from fnets.data import read, sample

COLUMNS = {"text": ["a", "", "é"], "label": [1, 0, 1]}
EXAMPLES = [("a", "1"), ("", "0"), ("é", "1")]

SOURCES = {
    "dict": lambda: COLUMNS,
    "two lists": lambda: tuple(COLUMNS.values()),
    "two arrays": lambda: tuple(map(np.array, COLUMNS.values())),
    "generator": lambda: (pair for pair in EXAMPLES),
    "dicts": lambda: [{"review": x, "stars": y} for x, y in EXAMPLES],
    "pandas": lambda: pytest.importorskip("pandas").DataFrame(COLUMNS, index=[5, 3, 9]).astype({"label": "category"}),
    "polars": lambda: pytest.importorskip("polars").DataFrame(COLUMNS),
    "lazy polars": lambda: pytest.importorskip("polars").LazyFrame(COLUMNS),
    "arrow": lambda: pytest.importorskip("pyarrow").table(COLUMNS),
}


@pytest.mark.parametrize("source", SOURCES)
def test_sources_agree(source):
    data = read(SOURCES[source]())
    assert list(data) == EXAMPLES
    assert fingerprint(data) == fingerprint(read(EXAMPLES))
    assert read(data) is data


@pytest.mark.parametrize("source", ["dict", "dicts", "pandas", "arrow"])
def test_several_text_columns_are_joined(source):
    columns = {"a": ["x", None], "y": ["p", "q"], "b": [1, 2]}
    data = {
        "dict": lambda: columns,
        "dicts": lambda: [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)],
        "pandas": lambda: pytest.importorskip("pandas").DataFrame(columns),
        "arrow": lambda: pytest.importorskip("pyarrow").table(columns),
    }[source]()
    assert list(read(data, text=["b", "a"], label="y")) == [("1 x", "p"), ("2", "q")]


def test_only_strings_in_columns_of_one_length_are_joined():
    with pytest.raises(ValueError, match="row 0 has a list"):
        read({"a": [[1]], "b": ["x"], "label": ["p"]}, text=["a", "b"])
    with pytest.raises(ValueError, match="'a' ends after 1 row"):
        read({"a": ["x"], "b": ["x", "y"], "label": ["p", "q"]}, text=["a", "b"])


def test_a_notebook_shows_counts_by_label_and_the_first_texts():
    page = read([("<i>", "x"), *[("b", "y")] * 17])._repr_html_()
    assert page.index(">17<") < page.index(">1<") and "&lt;i&gt;" in page and page.count(">b<") == 4


def test_gaps_in_a_data_frame_are_reported():
    frame = pytest.importorskip("pandas").DataFrame({"text": ["a", None, "c"], "label": [1, 2, None]})
    with pytest.warns(UserWarning) as caught:
        assert list(read(frame)) == [("a", "1"), ("", "2")]
    assert [str(warning.message) for warning in caught] == [
        "Read 1 row whose text is missing as an empty text; the first is row 1.",
        "Skipped 1 row with no label; the first is row 2.",
    ]


def test_hugging_face_class_labels_give_their_names():
    hf = pytest.importorskip("datasets")
    names = hf.ClassLabel(names=["O", "B-PER"])
    texts = hf.Dataset.from_dict(COLUMNS, hf.Features({"text": hf.Value("string"), "label": names}))
    assert read(texts.select([1, 0]).with_format("numpy")).labels == ["O", "B-PER"]
    assert read(texts.to_iterable_dataset()).labels == ["B-PER", "O", "B-PER"]
    features = hf.Features({"tokens": hf.List(hf.Value("string")), "ner_tags": hf.List(names)})
    tagged = hf.Dataset.from_dict({"tokens": [["Ann", "ran"]], "ner_tags": [[1, 0]]}, features)
    assert read(tagged)[0] == (["Ann", "ran"], ["B-PER", "O"])
    with pytest.raises(ValueError, match="splits 'train'"):
        read(hf.DatasetDict(train=texts))


@pytest.mark.parametrize(
    "examples, task, has_ids, first",
    [
        ([([], "x"), (np.array([3, 4]), "y")], "classify", True, ([], "x")),
        ([([3, 4], ["x", "y"]), ([5], ["x"])], "tag", True, ([3, 4], ["x", "y"])),
        ([([3, 4], ["x"]), ([5], ["x", "y"])], "multilabel", True, ([3, 4], ["x"])),
        ([(["a", "b"], "x")], "classify", False, ("a b", "x")),
        ([("a", "x"), ("b", {"x", "y"})], "multilabel", False, ("a", ["x"])),
        ((("a", "x"), ("b", "y")), "classify", False, ("a", "x")),
    ],
)
def test_the_task_follows_from_the_data(examples, task, has_ids, first):
    data = read(examples)
    assert (data.task, data.has_ids, data[0]) == (task, has_ids, first)


@pytest.mark.parametrize(
    "source, message",
    [
        ([], "no examples"),
        (["ab", "cd"], "text with its label in row 0"),
        ((["a", "b", "c"], ["x"]), "'label' ends after 1 row"),
        ([("a", "x"), ([1], "x")], "row 1 is a list of ids"),
        ([([1, -1], "x")], "holds -1"),
        ([([-1], "x")], "holds -1"),
        ([(["a", None], ["x", "y"])], "None among its words"),
        ([(["a", "b"], ["x"])], "2 words but 1 tag"),
        ([("a", [0, 1, 0]), ("b", [1, 1, 0])], "yes-or-no flags"),
        ([("a", "\udc80")], "label in row 0 holds a lone surrogate"),
        ({"text": "a", "label": "x"}, "must be a list"),
        (None, "type NoneType"),
    ],
)
def test_refusals(source, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(source)


def test_choosing_examples():
    data = read(EXAMPLES)
    assert data[np.int64(-1)] == ("é", "1")
    assert list(data[1:]) == EXAMPLES[1:]
    assert data[np.array([True, False, True])].texts == ["a", "é"]
    assert data[[2, 0]].origin(0) == "row 2"
    assert len(data[[]]) == 0
    assert np.asarray(data.labels).tolist() == ["1", "0", "1"]
    with pytest.raises(IndexError, match="3 examples"):
        data[3]
    with pytest.raises(TypeError, match=r"\.texts and \.labels"):
        data["text"]


def test_the_fingerprint_sees_content_order_and_boundaries():
    sources = [
        [("ab", "x"), ("c", "y")],
        [("a", "x"), ("bc", "y")],
        [("c", "y"), ("ab", "x")],
        [("ab", "y"), ("c", "y")],
    ]
    assert len({fingerprint(read(source)) for source in sources}) == len(sources)
    assert fingerprint(read(sources[0])[::-1]) == fingerprint(read(sources[2]))


def test_many_texts_stay_off_the_heap():
    tracemalloc.start()
    try:
        data = read((f"{i:<50000}", "x") for i in range(1000))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 15_000_000
    assert [int(text) for text in data.texts] == list(range(1000))


def test_the_sample_is_fixed_balanced_and_split_cleanly():
    train, test = sample(), sample("test")
    assert (len(train), len(test)) == (2000, 400)
    assert not set(train.texts) & set(test.texts)
    assert 900 < train.labels.count("pos") < 1100
    assert fingerprint(test).startswith("b2952fb87594")
    with pytest.raises(ValueError, match="'train' and 'test'"):
        sample("valid")
