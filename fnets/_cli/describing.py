"""What `fnets inspect` prints."""

import collections
import re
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


def describe_artifact(facts: dict[str, Any]) -> str:
    """The result of `inspect`, for a terminal."""

    def pairs(key: str, form: str) -> str:
        shown = {name: f"{x:.4g}" if isinstance(x, float) else x for name, x in facts.get(key, {}).items()}
        return ", ".join(form.format(*pair) for pair in shown.items() if pair[1] is not None)

    labels = facts.get("labels", [])
    size = facts.get("vocab_size")
    if len(labels) > _MOST_LABELS_SHOWN:
        more = f" and {len(labels) - _MOST_LABELS_SHOWN:,} more"
    else:
        more = ""
    rows = {
        "holds": f"a model ({facts['module'] or 'not built in'})" if facts["kind"] == "model" else "a function",
        "pretrained": facts.get("source"),
        "commit": facts.get("commit"),
        "task": facts.get("task"),
        "labels": ", ".join(labels[:_MOST_LABELS_SHOWN]) + more,
        "thresholds": pairs("thresholds", "{} {}"),
        "min confidence": "min_confidence" in facts and f"{facts['min_confidence']:.4g}",
        "trained on": "columns" in facts
        and str(
            Columns(
                facts["columns"]["text"],
                facts["columns"]["label"],
                tuple(facts.get("kinds", {}).values()) if len(facts["kinds"]) > 1 else (),
                series=facts["columns"].get("series"),
            )
        ),
        "inputs": pairs("inputs", "{}: {}"),
        "outputs": pairs("outputs", "{}: {}"),
        "kinds": pairs("kinds", "{}: {}"),
        "vocabulary": pairs("vocab_size", "{} {:,}") if isinstance(size, dict) else size and f"{size:,}",
        "weights": f"{facts['weights']:,}" + (", with the temperature" if facts["kind"] == "model" else ""),
        "bytes": _sizes(facts["parts"]),
        "platforms": ", ".join(facts["platforms"]),
        "versions": pairs("versions", "{} {}"),
        "best epoch": _score("epoch", facts.get("best_epoch")),
        "settings": pairs("settings", "{}={}"),
    }
    text = "\n".join(f"{name:<12}{printable(value)}" for name, value in rows.items() if value)
    history = facts.get("history")
    if history:
        columns = list(dict.fromkeys(name for epoch in history for name in epoch if name != "epoch"))
        scores = (
            [number, *(_score(name, epoch.get(name)) for name in columns)] for number, epoch in enumerate(history, 1)
        )
        text += "\n\n" + text_table([["epoch", *columns], *scores])
    return text
