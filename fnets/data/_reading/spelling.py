"""Labels that differ only in case, spacing or Unicode form."""

import collections
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fnets._core import as_names, count_of, show, show_all
from fnets.data._dataset import respell
from fnets.data._limits import not_unicode
from fnets.data._reading.doubts import mostly_distinct
from fnets.data._reading.source import Request


def tidy_labels(labels: list[Any], place: Callable[[int], str], request: Request) -> list[Any]:
    """Give such labels their commonest spelling, and report them. A label that the model has stays as it is."""
    counts = collections.Counter(
        labels if all(type(x) is str for x in labels) else (y for x in labels for y in as_names(x))
    )

    def first_place(names: list[str]) -> str:
        wanted = set(names)
        return place(next(row for row, label in enumerate(labels) if not wanted.isdisjoint(as_names(label))))

    def report(names: list[str], what: str, remedy: str) -> None:
        if names:
            times = count_of(sum(counts[name] for name in names), "place")
            request.notices.add(f"{what}, in {times}; the first is {first_place(names)}. {remedy}.")

    known = request.trained.model_labels
    twins = {key for key, count in collections.Counter(map(_key, known)).items() if count > 1}
    groups: dict[tuple[str, str], list[str]] = {}
    for name, _ in counts.most_common():
        if re.search("[\ud800-\udfff]", name):
            raise not_unicode(f"The label in {first_place([name])}")
        is_apart = not request.merge_labels or _key(name) in twins
        groups.setdefault((_key(name), _trimmed(name) if is_apart else ""), []).append(name)
    spelling = {name: _trimmed(group[0]) for group in groups.values() for name in group}

    odd = [name for group in groups.values() for name in group if len(group) > 1 and name != spelling[name]]
    changes = ", ".join(f"{show(name)} as {show(spelling[name])}" for name in odd[:5]) + (
        ", ..." if len(odd) > 5 else ""
    )
    remedy = "If they are different classes, give merge_labels=False (--no-merge-labels)"
    report(odd, f"Some labels differ only in case or spacing. Read {changes}", remedy)
    if not mostly_distinct(len(groups), counts.total()):
        broken = [name for name in counts if re.search(r"[\t\r\n]", name.strip())]
        found = f"Found a tab or a line break inside the label {show_all(broken, 3)}"
        report(broken, found, "Look for a stray quotation mark, or give quoting='none' (--quoting none)")
    return labels if all(name == spelled for name, spelled in spelling.items()) else respell(labels, spelling)


def known_spellings(names: Iterable[str], known: Sequence[str]) -> dict[str, str]:
    """For each name that is not known, the one known label that differs from it only in case or spacing, if any."""
    strangers, groups = sorted(set(names).difference(known)), collections.defaultdict(list)
    for label in known if strangers else ():
        groups[_key(label)].append(label)
    return {name: group[0] for name in strangers if len(group := groups[_key(name)]) == 1}


def _key(name: str) -> str:
    return re.sub(r"[\s\ufeff\u200b]", "", unicodedata.normalize("NFKC", name).casefold())


def _trimmed(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split())).strip("\ufeff\u200b") or name
