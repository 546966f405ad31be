"""Tables for `tables.py`: four that scikit-learn ships, and synthetic ones with the columns that real tables have.

Each function gives a data frame whose last column, "target", is to be predicted.
"""

import numpy as np
import pandas as pd
from sklearn import datasets

PRAISE = ["superb", "reliable", "sturdy", "excellent", "pleasant", "quiet"]
BLAME = ["flimsy", "noisy", "broken", "awful", "slow", "leaky"]
FILLERS = [f"{a}{b}{c}" for a in "bdfgklmnprst" for b in "aeiou" for c in ("l", "n", "rt", "sk", "m")]


def shipped(load):
    def table(rng):
        return load(as_frame=True).frame

    return table


def with_target(columns, target):
    return pd.DataFrame(columns).assign(target=target)


def noise(rng, rows, count):
    return {f"noise {number}": rng.normal(size=rows) for number in range(count)}


def codes_and_constants(rng, rows=1000):
    """A code for "not known", a constant, gaps, and a column far from zero."""
    mileage = rng.uniform(10_000, 200_000, rows)
    built = rng.uniform(1.2e9, 1.7e9, rows)
    power = rng.uniform(40, 200, rows)
    price = 30_000 - 0.1 * mileage + (built - 1.2e9) / 4e4 + 50 * power + rng.normal(0, 800, rows)
    columns = {
        "mileage": np.where(rng.random(rows) < 0.02, 999_999_999, mileage),
        "built": built,
        "power": np.where(rng.random(rows) < 0.1, np.nan, power),
        "wheels": np.full(rows, 4),
    }
    return with_target(columns, price)


def long_tails(rng, rows=2000):
    income = rng.lognormal(10, 2, rows)
    debt = rng.pareto(0.8, rows) * 1000
    return with_target(
        {"income": income, "debt": debt, **noise(rng, rows, 3)},
        np.log(income) - np.log1p(debt) + rng.normal(0, 0.4, rows),
    )


def steps(rng, rows=3000):
    """What trees are made for."""
    age, hours, score = rng.uniform(0, 100, (3, rows))
    target = 3.0 * (age > 65) + 2.0 * ((hours > 40) & (score < 30)) + np.floor(score / 20) % 2
    columns = {"age": age, "hours": hours, "score": score, **noise(rng, rows, 7)}
    return with_target(columns, target + rng.normal(0, 0.2, rows))


def friedman(rng, rows=2000):
    values, target = datasets.make_friedman1(rows, 10, noise=1.0, random_state=rng.integers(2**31))
    return with_target({f"x{number}": column for number, column in enumerate(values.T)}, target)


def wide(rng, rows=700):
    """Of 200 columns, four count."""
    a, b, c, d = rng.normal(size=(4, rows))
    target = 2 * a + np.abs(b) * 2 + (c > 0) * 2 - d + rng.normal(0, 0.5, rows)
    return with_target({"a": a, "b": b, "c": c, "d": d, **noise(rng, rows, 196)}, target)


def categories(rng, rows=4000):
    """Ids with the type of a category, strings, and numbers that matter in some regions only."""
    store = rng.integers(0, 80, rows)
    region = rng.integers(0, 5, rows)
    plan = rng.integers(0, 3, rows)
    months = rng.integers(1, 72, rows)
    logit = rng.normal(size=80)[store] * 1.5 + np.where(region < 2, months / 12 - 3, 0) + 2 * (plan == 0) - 0.7
    columns = {
        "store": pd.Categorical(store + 300),
        "region": np.array(["North", "East", "South", "West", "Isles"])[region],
        "plan": np.array(["month to month", "one year", "two years"])[plan],
        "months": months,
        **noise(rng, rows, 2),
    }
    return with_target(columns, np.where(rng.logistic(size=rows) < 1.5 * logit, "left", "stayed"))


def calendar(rng, rows=3000):
    """A trend, a season, weekends and the hour."""
    when = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 3 * 365 * 24, rows), unit="h")
    days = (when - when.min()).days
    rides = days / 20 + 20 * np.sin(when.day_of_year / 58) + 30 * (when.day_of_week >= 5) + 25 * when.hour.isin([8, 17])
    return with_target({"when": when, "wind": rng.normal(size=rows)}, rides + rng.normal(0, 5, rows))


def prices(rng, rows=1500):
    """A target with a long tail."""
    area = rng.lognormal(4.3, 0.5, rows)
    town = rng.integers(0, 12, rows)
    rooms = np.ceil(area / 25 + rng.normal(0, 0.6, rows)).clip(1)
    price = 3000 * area * rng.lognormal(0, 0.5, 12)[town] * rng.lognormal(0, 0.1, rows)
    return with_target({"area": area, "rooms": rooms, "town": [f"town {'abcdefghijkl'[n]}" for n in town]}, price)


def reviews(rng, rows):
    """Texts of filler words with two that praise or blame, and the sum of those."""
    signs = rng.choice([-1, 1], (rows, 2))
    texts = []
    for own in signs:
        words = [*rng.choice(FILLERS, rng.integers(4, 20)), *(rng.choice(PRAISE if s > 0 else BLAME) for s in own)]
        texts.append(" ".join(rng.permutation(words)))
    return texts, signs.sum(1)


def waves(rng, rows):
    """Series of any length, and the pace of each."""
    pace = rng.uniform(0.2, 1.2, rows)
    times = [np.arange(rng.integers(20, 60)) for _ in pace]
    return [np.sin(time * own + rng.uniform(0, 6)) for time, own in zip(times, pace, strict=True)], pace


def beside(make, name, weight):
    """A text or a series beside numbers. With a weight of 0 it tells nothing."""

    def table(rng, rows=1500):
        values, effect = make(rng, rows)
        price = rng.lognormal(3, 1, rows)
        age = rng.uniform(18, 80, rows)
        target = weight * effect / effect.std() - np.log(price) + (age > 50) + rng.normal(0, 0.3, rows)
        return with_target({name: values, "price": price, "age": age}, target)

    return table


# By name, the table and the task.
TABLES = {
    "breast cancer": (shipped(datasets.load_breast_cancer), "classify"),
    "wine": (shipped(datasets.load_wine), "classify"),
    "digits": (shipped(datasets.load_digits), "classify"),
    "diabetes": (shipped(datasets.load_diabetes), "regress"),
    "codes, gaps and constants": (codes_and_constants, "regress"),
    "long tails": (long_tails, "regress"),
    "steps": (steps, "regress"),
    "Friedman's first": (friedman, "regress"),
    "200 columns": (wide, "regress"),
    "categories": (categories, "classify"),
    "dates": (calendar, "regress"),
    "skewed prices": (prices, "regress"),
    "an idle text": (beside(reviews, "review", 0), "regress"),
    "an idle series": (beside(waves, "signal", 0), "regress"),
    "a text that matters": (beside(reviews, "review", 1), "regress"),
    "a series that matters": (beside(waves, "signal", 1), "regress"),
}
