"""What `fnets inspect` prints."""

import collections
import itertools
import re
from collections.abc import Mapping
from typing import Any

from fnets._views import format_score, text_table
from fnets.runtime import Columns, printable

_MOST_LABELS_SHOWN = 50


def _score(name: str, value: Any) -> str:
    if isinstance(value, float):
        return format_score(name, value)
    if value is None:
        return ""
    return str(value)


def _sizes(parts: dict[str, int]) -> str:
    """A language model has dozens of parts, which are added up by their kind."""
    totals: collections.Counter[str] = collections.Counter()
    for name, size in parts.items():
        totals[re.sub(r"^\w+\.(?=(cpu|cuda)\.)|(?<=^weights)-\d+", "", name)] += size
    return ", ".join(f"{name} {size:,}" for name, size in totals.items())


def _pairs(entries: Mapping[str, Any], form: str) -> str:
    """Each name and its value in the format `form`. A value of None is left out."""
    shown = []
    for name, value in entries.items():
        if isinstance(value, float):
            shown.append(form.format(name, f"{value:.4g}"))
        elif value is not None:
            shown.append(form.format(name, value))
    return ", ".join(shown)


def _labels(labels: list[str]) -> str:
    shown = ", ".join(labels[:_MOST_LABELS_SHOWN])
    if len(labels) > _MOST_LABELS_SHOWN:
        return f"{shown} and {len(labels) - _MOST_LABELS_SHOWN:,} more"
    return shown


def _training_columns(facts: dict[str, Any]) -> str:
    if "columns" not in facts:
        return ""
    stored = facts["columns"]
    kinds = tuple(facts["kinds"].values()) if len(facts["kinds"]) > 1 else ()
    return str(Columns(stored["text"], stored["label"], kinds, series=stored.get("series")))


def _vocabulary(size: int | dict[str, int | None] | None) -> str:
    if isinstance(size, dict):
        return _pairs(size, "{} {:,}")
    if not size:
        return ""
    return f"{size:,}"


def _history(epochs: list[dict[str, Any]]) -> str:
    names = dict.fromkeys(itertools.chain.from_iterable(epochs))
    columns = [name for name in names if name != "epoch"]
    rows: list[list[Any]] = [["epoch", *columns]]
    for number, epoch in enumerate(epochs, 1):
        rows.append([number, *(_score(name, epoch.get(name)) for name in columns)])
    return text_table(rows)


def describe_artifact(facts: dict[str, Any]) -> str:
    """The result of `inspect`, for a terminal."""
    holds = "a function"
    weights = f"{facts['weights']:,}"
    if facts["kind"] == "model":
        holds = f"a model ({facts['module'] or 'not built in'})"
        weights += ", with the temperature"
    min_confidence = f"{facts['min_confidence']:.4g}" if "min_confidence" in facts else ""
    rows = {
        "holds": holds,
        "pretrained": facts.get("source"),
        "commit": facts.get("commit"),
        "task": facts.get("task"),
        "labels": _labels(facts.get("labels", [])),
        "thresholds": _pairs(facts.get("thresholds", {}), "{} {}"),
        "min confidence": min_confidence,
        "trained on": _training_columns(facts),
        "inputs": _pairs(facts["inputs"], "{}: {}"),
        "outputs": _pairs(facts["outputs"], "{}: {}"),
        "kinds": _pairs(facts.get("kinds", {}), "{}: {}"),
        "vocabulary": _vocabulary(facts.get("vocab_size")),
        "weights": weights,
        "bytes": _sizes(facts["parts"]),
        "platforms": ", ".join(facts["platforms"]),
        "versions": _pairs(facts["versions"], "{} {}"),
        "best epoch": _score("epoch", facts.get("best_epoch")),
        "settings": _pairs(facts.get("settings", {}), "{}={}"),
    }
    text = "\n".join(f"{name:<11} {printable(value)}" for name, value in rows.items() if value)
    if facts.get("history"):
        text += "\n\n" + _history(facts["history"])
    return text
