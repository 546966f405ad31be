"""Looking over a data set's labels as a whole, for those that are probably not what their author meant."""

import collections
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from fnets._messages import count_of, show, show_all
from fnets.data._notices import Notices, not_unicode


def tidy_labels(labels: list[Any], place: Callable[[int], str], notices: Notices) -> list[Any]:
    """Give labels that differ only in case or spacing their commonest spelling, and report them."""
    counts = collections.Counter(_flat(labels))

    def first_place(names: list[str]) -> str:
        wanted = set(names)
        return place(next(row for row, label in enumerate(labels) if not wanted.isdisjoint(_flat([label]))))

    def report(names: list[str], what: str, remedy: str) -> None:
        if names:
            times = count_of(sum(counts[name] for name in names), "place")
            notices.add(f"{what}, in {times}; the first is {first_place(names)}. {remedy}.")

    groups: dict[str, list[str]] = {}
    for name, _ in counts.most_common():
        if re.search("[\ud800-\udfff]", name):
            raise not_unicode(f"The label in {first_place([name])}")
        groups.setdefault(_key(name), []).append(name)
    spelling = {name: _trimmed(group[0]) for group in groups.values() for name in group}
    names = set(spelling.values())

    odd = [name for group in groups.values() for name in group if len(group) > 1 and name != spelling[name]]
    changes = ", ".join(f"{show(name)} as {show(spelling[name])}" for name in odd[:5]) + ", ..." * (len(odd) > 5)
    report(
        odd, f"Some labels differ only in case or spacing. Read {changes}", "If they are different classes, rename them"
    )

    near = [
        name for name in counts if (bare := re.sub(r"\.0*$", "", spelling[name])) != spelling[name] and bare in names
    ]
    report(
        near,
        f"Kept {show_all(near, 5)} apart from the same label without that ending",
        "If they are one class, spell them alike",
    )

    if mostly_distinct(len(names), counts.total()) and sum(len(name.split()) for name in names) > 4 * len(names):
        notices.add(
            "The labels look like texts: most are long and occur once. "
            "Check that the text and label columns are not swapped."
        )
    else:
        broken = [name for name in counts if re.search(r"[\t\r\n]", name.strip())]
        found = f"Found a tab or a line break inside the label {show_all(broken, 3)}"
        report(broken, found, "Look for a stray quotation mark")

        listed = [name for name in counts if re.fullmatch(r"""\[['"].*['"]\]""", name)]
        found = f"Read the printed list {show_all(listed, 3)} as one label"
        report(listed, found, "JSON Lines and Parquet can hold lists")

        for mark in ",;|":
            joined = [n for n in counts if mark in n and any(part.strip() in names for part in n.split(mark))]
            found = f"Read {show_all(joined, 3)} as one label each"
            report(joined, found, f"If they are several, give the label separator {mark!r}")

    if all(name == spelled for name, spelled in spelling.items()):
        return labels
    return respell(labels, spelling)


def mostly_distinct(labels: int, examples: int) -> bool:
    """Whether there are too many labels for them to be classes."""
    return examples >= 20 and 2 * labels > examples


def known_spellings(names: Iterable[str], known: Sequence[str]) -> dict[str, str]:
    """For each name that is not known, the one known label that differs from it only in case or spacing, if any."""
    strangers, groups = sorted(set(names).difference(known)), collections.defaultdict(list)
    for label in known if strangers else ():
        groups[_key(label)].append(label)
    return {name: group[0] for name in strangers if len(group := groups[_key(name)]) == 1}


def respell(labels: list[Any], spelling: dict[str, str]) -> list[Any]:
    return [spelling.get(x, x) if isinstance(x, str) else [spelling.get(name, name) for name in x] for x in labels]


def _flat(labels: list[Any]) -> Iterator[str]:
    for label in labels:
        if isinstance(label, str):
            yield label
        else:
            yield from label


def _key(name: str) -> str:
    return re.sub(r"[\s\ufeff\u200b]", "", unicodedata.normalize("NFKC", name).casefold())


def _trimmed(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split())).strip("\ufeff\u200b") or name
