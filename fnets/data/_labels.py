"""Looking over a data set's labels as a whole, for those that are probably not what their author meant."""

import collections
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import Any

from fnets.data._messages import Notices, count_of, not_unicode, show, show_all


def tidy_labels(labels: list[Any], place: Callable[[int], str], notices: Notices) -> list[Any]:
    """Give labels that differ only in case or spacing their commonest spelling, and report them."""
    counts = collections.Counter(_flat(labels))

    def first_place(names: set[str]) -> str:
        return place(next(row for row, label in enumerate(labels) if not names.isdisjoint(_flat([label]))))

    groups: dict[str, list[str]] = {}
    for name, _ in counts.most_common():
        if re.search("[\ud800-\udfff]", name):
            raise not_unicode(f"The label in {first_place({name})}")
        groups.setdefault(_key(name), []).append(name)
    spelling = {name: _trimmed(group[0]) for group in groups.values() for name in group}
    if odd := [name for group in groups.values() for name in group if len(group) > 1 and name != spelling[name]]:
        changes = ", ".join(f"{show(name)} as {show(spelling[name])}" for name in odd[:5]) + ", ..." * (len(odd) > 5)
        notices.add(
            f"Some labels differ only in case or spacing. Read {changes}, in "
            f"{count_of(sum(counts[name] for name in odd), 'place')}; the first is {first_place(set(odd))}. "
            "If they are different classes, rename them."
        )

    names = set(spelling.values())
    if near := [n for n in counts if (bare := re.sub(r"\.0*$", "", spelling[n])) != spelling[n] and bare in names]:
        notices.add(
            f"Kept {show_all(near, 5)} apart from the same label without its ending, in "
            f"{count_of(sum(counts[name] for name in near), 'place')}; the first is {first_place(set(near))}."
        )
    for separator in ",;|":
        joined = [n for n in counts if separator in n and all(part.strip() in names for part in n.split(separator))]
        if joined:
            notices.add(
                f"Read {show_all(joined, 3)} as one label each, "
                f"in {count_of(sum(counts[n] for n in joined), 'place')}; "
                f"the first is {first_place(set(joined))}. If a cell lists several labels, give the label separator "
                f"{show(separator)}."
            )
    if all(name == spelled for name, spelled in spelling.items()):
        return labels
    return [spelling[label] if isinstance(label, str) else [spelling[name] for name in label] for label in labels]


def _flat(labels: list[Any]) -> Iterator[str]:
    for label in labels:
        if isinstance(label, str):
            yield label
        else:
            yield from label


def _key(name: str) -> str:
    return re.sub(r"[\s\ufeff\u200b]", "", unicodedata.normalize("NFC", name).casefold())


def _trimmed(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split())).strip("\ufeff\u200b") or name
