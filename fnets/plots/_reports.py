"""What the plots of a report check before they draw."""

from collections.abc import Collection, Sequence
from typing import Any

from fnets.runtime import as_names, describe, show, show_all


def wrong_report(plot: str, does: str, report: Any) -> TypeError:
    """The error for a report that `plot` cannot draw. It names the plots that can."""
    if getattr(report, "confusion", None) is not None:
        found = (
            "that of a model that classifies. Call plots.confusion_matrix, plots.precision_coverage or "
            "plots.precision_recall"
        )
    elif getattr(report, "curves", None):
        found = "that of a model that gives any number of labels. Call plots.precision_recall"
    elif getattr(report, "points", None) is not None:
        found = "that of a model that regresses. Call plots.predictions"
    elif hasattr(report, "by_label"):
        found = "that of another task, which has no plot. Print it for its scores"
    else:
        found = f"{describe(report)}. Pass what fnets.evaluate returns"
    return TypeError(f"plots.{plot} takes the report of a model that {does}, but got {found}.")


def asked_labels(plot: str, labels: str | Sequence[str], known: Collection[str]) -> list[str]:
    """The labels that the user asked for, each once."""
    asked = list(dict.fromkeys(map(str, as_names(labels))))
    if not asked:
        raise ValueError(f"plots.{plot}: 'labels' is empty. Name some labels, or leave it out.")
    for label in asked:
        if label not in known:
            raise ValueError(f"No example has the label {show(label)}. Choose from {show_all(list(known), 10)}.")
    return asked
