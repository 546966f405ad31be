"""The forms that labels take, and reading a label from its cell. Each task says which form is its own."""

import collections
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fnets.runtime import (
    BadCell,
    LabelForm,
    is_missing,
    is_typed_number,
    parse_number,
    plain,
    says_missing,
    show,
    spelling_key,
)

USUAL_TASK: dict[LabelForm, str] = {
    "one": "classify",
    "several": "multilabel",
    "per word": "tag",
    "numbers": "regress",
    "tokens": "generate",
    "none": "match",
}
_RESPELLINGS_SHOWN = 5


def parse_label_names(cell: Any, separator: str | None) -> str | list[str] | None:
    """One label, several, or None if the cell has none."""
    value = cell if type(cell) is str else plain(cell)
    if isinstance(value, list):
        items = [item if type(item) is str else plain(item) for item in value]
        if not all(isinstance(item, str) and item.strip() for item in items):
            raise BadCell(f"is {show(value)}, with an entry that is empty or is itself a list. Give a list of names")
        return items
    if value is None or not value.strip():
        return None
    if separator is None:
        return value
    return [part.strip() for part in value.split(separator) if part.strip()]


def target_cells(cell: Any, separator: str | None) -> list[Any] | None:
    """A number or its text for each target. None if any target is missing."""
    value = cell if is_typed_number(cell) else plain(cell)
    if separator and isinstance(value, str):
        value = value.split(separator)
    cells = value if isinstance(value, list) else [value]
    if not cells or any(is_missing(own) or (isinstance(own, str) and says_missing(own)) for own in cells):
        return None
    return cells


def parse_targets(cell: Any, separator: str | None) -> float | list[float] | None:
    """The target, or a list of several targets. None if a number is missing."""
    cells = target_cells(cell, separator)
    if cells is None:
        return None
    if len(cells) > 1:
        return list(map(parse_number, cells))
    return parse_number(cells[0])


def parse_tokens(cell: Any, separator: str | None) -> str | None:
    """The target as one string. None if the cell is missing, while an empty cell is a target with no tokens."""
    value = plain(cell)
    if separator and isinstance(value, str):
        value = value.split(separator)
    if isinstance(value, list):
        tokens = list(map(plain, value))
        if not all(isinstance(token, str) and len(token.split()) <= 1 for token in tokens):
            raise BadCell(f"is {show(value)}, but a token is a string with no space in it. Write one as '_'")
        value = " ".join(tokens)
    if value is not None and re.search("[\ud800-\udfff]", value):
        raise BadCell("is not valid Unicode. Check how it was decoded")
    return value


def check_target_counts(labels: list[Any], place: Callable[[int], str]) -> None:
    counts = [len(label) if isinstance(label, list) else 1 for label in labels]
    odd = next((row for row, count in enumerate(counts) if count != counts[0]), None)
    if odd is not None:
        found = "is 1 target" if counts[odd] == 1 else f"are {counts[odd]} targets"
        raise ValueError(
            f"There {found} in {place(odd)}, but {counts[0]} in {place(0)}. Give each example the same number."
        )


def mostly_distinct(labels: int, examples: int) -> bool:
    """Whether there are too many labels for them to be classes."""
    return examples >= 20 and 2 * labels > examples


def respell(labels: list[Any], spelling: dict[str, str]) -> list[Any]:
    respelled: list[Any] = []
    for label in labels:
        if isinstance(label, str):
            respelled.append(spelling.get(label, label))
        else:
            respelled.append([spelling.get(name, name) for name in label])
    return respelled


def describe_respelling(spelling: Mapping[str, str]) -> str:
    """The first few changes, such as "'Pos' as 'pos', 'NEG' as 'neg'"."""
    shown = list(spelling.items())[:_RESPELLINGS_SHOWN]
    changes = [f"{show(old)} as {show(new)}" for old, new in shown]
    if len(spelling) > len(shown):
        changes.append("...")
    return ", ".join(changes)


def known_spellings(names: Iterable[str], known: Sequence[str]) -> dict[str, str]:
    """For each name that is not known, the one known label that differs from it only in case or spacing, if any."""
    unknown = sorted(set(names).difference(known))
    if not unknown:
        return {}
    groups = collections.defaultdict(list)
    for label in known:
        groups[spelling_key(label)].append(label)
    candidates = {name: groups[spelling_key(name)] for name in unknown}
    return {name: group[0] for name, group in candidates.items() if len(group) == 1}
