import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import fnets

COLUMNS = {"text": ["a b", "c"], "label": ["x", "y"]}
NAMES = ["text", "label", "id", "id"]
FRAMES = {
    "pandas with a name twice": pd.DataFrame([["a b", "x", 1, 2], ["c", "y", 3, 4]], columns=NAMES),
    "Arrow with a name twice": pa.table([*COLUMNS.values(), [1, 3], [2, 4]], names=NAMES),
    "a batch of Arrow": pa.record_batch(COLUMNS),
    "Polars": pl.DataFrame(COLUMNS),
    "lazy Polars": pl.LazyFrame(COLUMNS),
}


@pytest.mark.parametrize("name", FRAMES)
def test_each_kind_of_data_frame_is_read(name):
    assert list(fnets.read(FRAMES[name])) == [("a b", "x"), ("c", "y")]
