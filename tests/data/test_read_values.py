"""Numbers and dates as people write them, and the kind of a column that has none."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from fnets._examples import columns_of
from fnets.data import read, stream_rows
from fnets.inputs import Date, Number
from fnets.runtime import Notation, NumberReader


def column(cells, name="x", **options):
    return read({name: cells, "other": range(len(cells)), "label": ["a"] * len(cells)}, inputs="all", **options)


def values(cells, **options):
    return list(column(cells, **options).inputs["x"])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["149,78", "3", "1.234,5"], [149.78, 3, 1234.5]),
        (["12.500", "950", "1,5"], [12500, 950, 1.5]),
        (["12.500", "950", "0.841"], [12.5, 950, 0.841]),
        (["12.500", "1.250"], [12.5, 1.25]),
        (["$573.27", "-$1,200", "($5.00)", "7"], [573.27, -1200, -5, 7]),
        (["1 234,50 €", "1\u00a0000 €"], [1234.5, 1000]),
        (["63.7%", "5 %"], [63.7, 5]),
        (["573.3 kg", "?", "2kg"], [573.3, np.nan, 2]),
        (["1'234.5", "\u22122", "1e-3", "１２"], [1234.5, -2, 0.001, 12]),
        (["1,23,456", "1,000"], [123456, 1000]),
        ([12.345, 950, decimal.Decimal("1.250"), None], [12.345, 950, 1.25, np.nan]),
    ],
    ids=str,
)
def test_numbers_are_read_by_their_whole_column(cells, expected):
    np.testing.assert_array_equal(values(cells), expected)
    filled = [(str(row), cell) for row, cell in enumerate(cells) if not np.isnan(expected[row])]
    assert read(filled, task="regress").labels == [number for number in expected if not np.isnan(number)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["2024-02-01", "2024/2/3", "", "1.3.2024"], ["2024-02-01", "2024-02-03", "", "2024-03-01"]),
        (["01/02/2024", "25/02/24 1:05 PM"], ["2024-02-01", "2024-02-25 13:05:00"]),
        (["01/02/2024", "2/25/2024 12:00 am"], ["2024-01-02", "2024-02-25"]),
        (["Thu, 1 February 2024", "Sept. 3rd, 1999", "05-Mar-70"], ["2024-02-01", "1999-09-03", "1970-03-05"]),
        (["2024-02-01T06:00:00.5+01:00"], ["2024-02-01T06:00:00.5+01:00"]),
        (["1:45 PM", "", datetime.time(6)], ["13:45:00", "", "06:00:00"]),
        (np.array(["2024-02-01T06", "NaT"], "datetime64[ns]"), ["2024-02-01 06:00:00", ""]),
        ([datetime.date(2024, 2, 1)], ["2024-02-01"]),
    ],
    ids=str,
)
def test_dates_are_read_by_their_whole_column(cells, expected):
    assert (column(cells).kinds["x"], values(cells)) == ("date", expected)


@pytest.mark.parametrize(
    ("cells", "message", "options", "first"),
    [
        (["12.500", "950"], "row 0 is '12.500', which could be 12.5 or 12500.0.*decimal=", {"decimal": ","}, 12500),
        (["1,234", "5,678"], "decimal=", {"decimal": "."}, 1234),
        (["01/02/2024", "03/04/2024"], "day_first=", {"day_first": True}, "2024-02-01"),
        (["1.5", "2,5"], "row 1 is '2,5', which does not fit '1.5'", None, None),
        (["13/01/2024", "01/13/2024"], "does not fit '13/01/2024'", None, None),
        (["500 g", "2 kg"], "row 1 is '2 kg', but the column's unit is 'g'", None, None),
        (["2024-02-01", "2024-02-30", "2024-03-01"], "row 1 .* most of that column is dates", None, None),
    ],
    ids=str,
)
def test_what_a_column_does_not_settle_is_an_error(cells, message, options, first):
    with pytest.raises(ValueError, match=message):
        column(cells)
    if options is not None:
        assert values(cells, **options)[0] == first


def test_plain_columns_are_read_at_once_as_they_are_cell_by_cell():
    rng = np.random.default_rng(0)
    cells = ["1.250", "0.125", "950", "", "1234.567", "2.5", "-3.000", "1e3", "nan", " 7 ", "1_0", "inf", ".500", "+4."]
    shortcuts = 0
    for _ in range(300):
        texts = rng.choice(cells, rng.integers(1, 4)).tolist()
        at_once = NumberReader(Notation()).read_plain(texts)
        if at_once is not None:
            reader = NumberReader(Notation())
            for text in texts:
                reader.survey(text)
            np.testing.assert_array_equal(at_once, list(map(reader.read, texts)))
            shortcuts += 1
    assert shortcuts > 100


@pytest.mark.parametrize(
    ("kind", "notation", "other", "unclear", "usual"),
    [
        (Date, Notation(day_first=True), "02/25/2024", "02/03/2024", "25/02/2024"),
        (Number, Notation(decimal="."), "1.200,00", "1.200", "1,200.00"),
        (Number, Notation(), "2,5", "1.200", "2.5"),
    ],
)
def test_a_single_cell_is_refused_if_another_shows_that_it_would_be_misread(kind, notation, other, unclear, usual):
    learned = kind.learn([usual, unclear], notation=notation)
    for cells in ([other, None, unclear], [unclear, "", other]):
        with pytest.raises(ValueError, match=f"Example 2 .* so '{unclear}' could be read in two ways"):
            learned.encode(cells)
    for cells in ([other, usual], [usual, unclear]):
        assert learned.encode(cells).tolist() == [learned.encode([cell])[0].tolist() for cell in cells]


@pytest.mark.parametrize(
    ("usual", "other", "cause"),
    [
        (["2024-02-01 06:00", "NA", "1970-01-01 13:45"], "1:45 PM", "a time of day, but this input has dates"),
        (["06:00", "NA", "13:45"], "2024-02-01", "a date, but this input has times of day alone"),
    ],
)
def test_dates_and_times_of_day_alone_are_not_mixed(usual, other, cause):
    with pytest.raises(ValueError, match=f"Example 0 .* {cause}"):
        Date.learn(values([other, *usual]))
    learned = Date.from_stored(Date.learn(values(usual)).options, {})
    with pytest.raises(ValueError, match=f"Example 1 .* {cause}"):
        learned.encode([usual[0], other])
    assert learned.encode(usual)[:, -1].tolist() == pytest.approx([-1, 0, 1])  # The hour.
    assert np.isfinite(learned.encode(learned.samples)).all()


def test_a_file_that_lacks_a_models_inputs_is_told_how_to_name_them(file):
    data = read({"x": [1], "y": [2], "label": ["a"]}, inputs="all")
    renamed = file("a.csv", "u,v\n3,4\n")
    with pytest.raises(ValueError, match="inputs are 'x', 'y'. Rename the columns, or give --text for each input"):
        next(stream_rows(columns_of(data), renamed)[1])
    assert next(stream_rows(columns_of(data), renamed, text=["u", "v"])[1])[0] == {"x": 3, "y": 4}


def test_a_model_reads_single_cells_as_its_training_column_was_written(file):
    data = read({"x": ["1.250 kg", "2,5 kg"], "y": ["25/12/2020", "01/02/2021"], "label": ["a", "b"]}, inputs="all")
    weight, day = columns_of(data).notations
    number = Number.from_stored(Number.learn([0, 2500], notation=weight).options, {})
    assert number.encode(["1.250", "1250 kg", 1250.0]).tolist() == [[0], [0], [0]]
    date = Date.from_stored(Date.learn(data.inputs["y"], notation=day).options, {})
    assert date.encode(["01/02/2021"]).tolist() == date.encode([datetime.date(2021, 2, 1)]).tolist()
    with pytest.raises(ValueError, match="the column's unit is 'kg'"):
        number.encode(["5 g"])
    with pytest.raises(ValueError, match="could be 1234.0 or 1.234"):
        Number().encode(["1,234"])
    _, rows = stream_rows(columns_of(data), file("a.csv", "x,y\n1.250,01/02/2021\n0.5,02/25/2021\n"))
    assert next(rows)[0] == {"x": 1.25, "y": "2021-01-02"}  # The file's own cells go first.


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["red", "dark green", "red", "dark green", ""] * 4, "category"),
        ([True, False] * 10, "category"),
        (["32A", "34B"] * 10, "category"),
        ([f"name {n}x{n}" for n in range(20)], None),
        (["a sentence of five words", "and then one more here"] * 10, None),
        ([7, 8] * 10, "number"),
        (["7", "8"] * 10, "number"),
        (pd.Categorical([7, 8] * 10), "category"),
        (pl.Series(["7", "8"] * 10, dtype=pl.Categorical), "category"),
        (pa.array([7, 8] * 10).dictionary_encode(), "category"),
        (pd.Series([f"0{n}" for n in range(20)], dtype="string"), "category"),
        (pd.Series(pd.date_range("2024-01-01", periods=20, tz="UTC")), "date"),
        (pd.Series(pd.to_timedelta(range(20), unit="h")), "number"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_column_has_its_declared_kind_or_that_of_its_cells(cells, kind):
    assert column(cells).kinds["x"] == kind


def test_each_source_declares_its_categories(tmp_path):
    frame = pd.DataFrame({"store": pd.Categorical([7, 8]), "rain": [1, 2], "label": ["a", "b"]}, index=[5, 3])
    frame.to_parquet(tmp_path / "a.parquet")
    in_polars = pl.DataFrame(frame.astype({"store": str}).to_dict("list")).cast({"store": pl.Enum(["7", "8"])})
    for source in (frame, tmp_path / "a.parquet", pa.Table.from_pandas(frame), in_polars):
        assert read(source, inputs="all").kinds == {"store": "category", "rain": "number"}


def test_what_is_a_text_by_its_name_or_its_task_stays_one():
    assert column(["fine", "dull"] * 10, "review").kinds["review"] is None
    dates = {"source": ["1 May 2020", "2 May 2020"], "target": ["2020-05-01", "2020-05-02"]}
    assert read(dates, inputs=["source"], task="generate").texts == dates["source"]


def test_all_stands_for_every_other_column(file):
    path = file("a.csv", "Sales\n\n,shop,day,price,n,sold\n0,3,2024-01-05,$2.50,1,5\n1,4,2024-01-06,$3,2,6\n")
    data = read(path, inputs={"shop": "category", "all": None}, label="sold", weight="n", task="regress")
    assert str(columns_of(data)) == "inputs 'shop' (category), 'day' (date), 'price' (number), labels from 'sold'"
    with pytest.raises(ValueError, match="holds the label"):
        read(path, inputs="all")
    with pytest.raises(ValueError, match="has a column of that name"):
        column([1], "all")
