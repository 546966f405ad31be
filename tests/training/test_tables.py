"""Learning from the columns of real tables: wild values, constants, dates, categories, and many columns."""

import json

import jax
import numpy as np
import pandas as pd
import pytest

import fnets
from fnets import inputs, models
from fnets.data import stream_rows
from fnets.fitting import prepare
from fnets.recipes._tabular.screening import relevance_of
from fnets.runtime import Columns, HostModel, NumberOutput, reading_of, share_table
from tests.training.tiny import assert_same_weights

pytestmark = pytest.mark.usefixtures("standard_promotion")
TOWNS = ["Northam", "Southam", "Eastby", "Westby"]


def shops(count, seed=0):
    """The sales need the town, the mileage, the weekend and the review."""
    rng = np.random.default_rng(seed)
    town = rng.integers(0, 4, count)
    mileage = rng.uniform(1e4, 2e5, count)
    day = pd.Timestamp("2022-03-01") + pd.to_timedelta(rng.integers(0, 500, count), unit="D")
    is_fine = rng.random(count) < 0.5
    columns = {
        "town": np.array(TOWNS)[town],
        "store": pd.Categorical(rng.integers(300, 305, count)),
        "mileage": mileage,
        "pool": 0,
        "day": day,
        "review": np.where(is_fine, "a fine shop", "a dull shop"),
    }
    return pd.DataFrame(columns).assign(sales=100 * town - mileage / 500 + 200 * (day.day_of_week >= 5) + 300 * is_fine)


def read(table):
    return fnets.read(table, inputs="all", label="sales", task="regress")


@pytest.fixture(scope="module")
def model():
    table = shops(400)
    table.loc[[11, 202], "mileage"] = 999_999_999
    table.loc[7, "sales"] = 1e9
    with pytest.warns(UserWarning, match="far from all others in 1 example.* at row 7.*robust=False"):
        return fnets.fit(None, read(table), progress=False, devices=1)


@pytest.mark.slow
def test_wild_values_do_no_harm_and_answers_are_not_shrunk(model):
    test = shops(200, 1)
    predicted = np.array(model.predict(test))
    assert 1 - np.mean((predicted - test.sales) ** 2) / test.sales.var() > 0.97
    assert np.polyfit(test.sales, predicted, 1)[0] == pytest.approx(1, abs=0.05)


@pytest.mark.slow
def test_an_artifact_takes_the_table_as_another_export_writes_it(model, tmp_path):
    test = shops(8, 1)
    fnets.save(model, tmp_path / "m", platforms=["cpu"])
    other = test.assign(town=test.town.str.upper(), pool=40_000, day=test.day.dt.strftime("%d %b %Y"))
    assert fnets.load(tmp_path / "m").predict(other.rename(columns=str.title)) == pytest.approx(model.predict(test))
    assert list(fnets.export.inspect(tmp_path / "m")["inputs"]) == ["all_categories", "all_numbers", "review"]
    records = model.records(test[:2].assign(town=["Newby", "Eastby"], store=[300, 9], review=[None, np.nan]))
    assert [record["unknown"] for record in records] == [["town"], ["store"]]


@pytest.mark.slow
def test_going_on_keeps_each_categorys_row_and_devices_change_nothing(model):
    data = read(shops(40, 2).assign(town=["Newby", "Eastby"] * 20))
    one, three = (fnets.fit(model.module, data, start_from=model, epochs=1, devices=n, progress=False) for n in (1, 3))
    assert_same_weights(three, one, 2e-3)
    assert one.inputs["town"].encode([*TOWNS, "Newby"]).tolist() == [*model.inputs["town"].encode(TOWNS).tolist(), [10]]


@pytest.mark.parametrize("joined", [False, True])
def test_a_number_is_scaled_by_its_usual_values(joined):
    usual = np.linspace(1e9, 1e9 + 100, 200)
    clean = inputs.Number.learn(usual, joined=joined)
    with_codes = inputs.Number.learn([*usual, *[-9999] * 30, 9e18], joined=joined)
    assert (with_codes.mean, with_codes.scale) == pytest.approx((clean.mean, clean.scale))
    assert np.abs(with_codes.encode([-9999, 1e300])).max() == 6
    assert not inputs.Number.learn([0.1] * 9, joined=joined).encode([0.1, 40_000]).any()


def test_no_number_of_a_single_example_is_stored():
    number = inputs.Number.learn([1.0, 2, 4, 8, 16, 32, 64], min_count=2, joined=True)
    assert np.array(number.knots) * number.scale + number.mean == pytest.approx([1.5, 6, 112 / 3])


def test_a_channel_is_scaled_as_a_number_is():
    frames = np.stack([np.arange(100.0), np.zeros(100)], 1)
    frames[5, 0] = 1e9
    (encoded,) = inputs.Vectors.learn([frames]).encode([[[50, 40_000], [80, 0], [1e9, 0]]]).to_list()
    np.testing.assert_allclose(encoded, [[0, 0], [1.05, 0], [6, 0]], atol=0.01)


def test_a_date_gives_the_trend_and_the_cycles_that_training_went_through():
    days = pd.date_range("2024-01-01", periods=70)
    monday, saturday, later_monday, none = inputs.Date.learn(days).encode(
        ["2024-01-08", "2024-01-13", "2024-04-08", None]
    )
    assert monday[0] < saturday[0] < later_monday[0] and not none.any()
    assert monday[1:].tolist() == later_monday[1:].tolist() == pytest.approx([0, -0.69, -1.5, 0], abs=0.02)
    assert saturday[3] == 1


def test_a_category_in_another_case_is_found_unless_both_are_known():
    category = inputs.Category(["Paris", "a", "A"])
    assert category.encode(["PARIS ", "A", "a", "b"]).tolist() == [1, 3, 2, 0]
    assert inputs.Category(["Paris"], ignores_case=False).encode(["PARIS"]).tolist() == [0]


def test_a_shared_table_grows_at_its_end():
    shared = share_table({"a": inputs.Category(["x", "y"]), "b": inputs.Category(["x"])})
    grown = share_table(shared | {"a": shared["a"].grown(["z", "Y"], None)})
    stored = inputs.Category.from_stored(json.loads(json.dumps(grown["a"].options)), grown["a"].files)
    assert stored.encode(list("xyzq")).ravel().tolist() == [1, 2, 4, 0]
    assert (grown["b"].encode(["x"]).item(), stored.size, grown["b"].size) == (3, 5, 5)


def test_the_program_does_not_grow_with_the_columns():
    def operations(columns):
        rng = np.random.default_rng(0)
        table = {f"n{n}": rng.normal(size=20) for n in range(columns)} | {
            f"c{n}": list("ab" * 10) for n in range(columns)
        }
        plan = prepare(None, table | {"label": list("xy" * 10)}, inputs="all")
        shapes = jax.eval_shape(plan.recipe.net.init, jax.random.key(0), plan.examples.ids)["params"]
        return len(jax.make_jaxpr(plan.loss)(shapes, plan.examples.batch, jax.random.key(0)).eqns)

    assert operations(150) == operations(3)


def test_screening_finds_the_columns_and_the_pairs_that_tell():
    ranks = np.random.default_rng(0).uniform(-1, 1, (600, 100)).astype(np.float32)
    targets = np.abs(ranks[:, 3]) + (ranks[:, 40] * ranks[:, 77] > 0)
    assert np.flatnonzero(relevance_of(ranks, targets[:, None]) == 1).tolist() == [3, 40, 77]


def test_a_net_of_ones_own_gets_each_column_by_name():
    plan = prepare(fnets.recipes.Recipe(models.Tabular()), read(shops(20)))
    shapes = {name: x.shape[1:] for name, x in plan.examples.ids.items() if name != "review"}
    assert shapes == {"town": (), "store": (), "mileage": (1,), "pool": (1,), "day": (5,)}


def test_numbers_that_are_compared_stay_apart():
    pairs = fnets.read({"a": range(9), "b": range(9, 18)}, inputs=["a", "b"], task="match")
    assert prepare(models.Tabular(), pairs).examples.ids.shape == (18, 1)


def test_a_sorted_stream_is_looked_through_or_warned_of():
    rows = shops(400).drop(columns=["store", "day"]).sort_values("town").assign(mileage=np.arange(400.0))
    rows = rows.rename(columns={"sales": "label"}).to_dict("records")
    options = {"inputs": {"town": "category", "mileage": "number"}, "shuffle_buffer": 50}
    learned = prepare(None, rows, "regress", **options).examples.inputs
    assert (sorted(learned["town"].categories), learned["mileage"].mean) == (sorted(TOWNS), 199.5)
    with pytest.raises(ValueError, match="Name each of them in inputs"):
        prepare(None, rows, "regress", inputs="all", shuffle_buffer=50)
    with pytest.warns(UserWarning, match="a category of 'town' that its first bufferful lacks"):
        next(prepare(None, iter(rows), "regress", **options).batches(0))


def test_a_model_of_one_input_takes_the_table_that_fit_took():
    model = HostModel({"x": inputs.Number()}, lambda encoded: encoded[0][:, 0], NumberOutput(), Columns(("age",)))
    table = pd.DataFrame({"label": [0, 0], "age": [3, 4]})
    for given in (table, table.to_dict("list"), table.to_dict("records"), table.age, table[["age"]].add_prefix("my ")):
        assert model.predict(given) == [3, 4]
    with pytest.raises(ValueError, match="the table has no 'age'"):
        model.predict(table.add_prefix("my "))


@pytest.mark.parametrize("kind", [inputs.Text, inputs.Words, inputs.Characters])
def test_a_missing_text_is_an_empty_one(kind):
    assert kind.learn(["a b"]).encode(pd.Series(["a", None, np.nan, pd.NA], dtype=object)).lengths.tolist() == [
        1,
        0,
        0,
        0,
    ]


def test_a_missing_cell_of_ids_in_a_file_has_no_ids(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"clicks": [1, 2], "age": 3}\n{"clicks": null, "age": 4}\n')
    named = {"clicks": inputs.Ids(3), "age": inputs.Number()}
    model = HostModel(named, lambda encoded: encoded[0].lengths.astype(np.float32), NumberOutput())
    rows = [row for row, _ in stream_rows(reading_of(model), tmp_path / "rows.jsonl")[1]]
    assert model.predict(rows) == [2, 0]
