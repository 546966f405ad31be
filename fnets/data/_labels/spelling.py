"""Labels that differ only in case, spacing or Unicode form."""

import collections
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from fnets._examples import describe_respelling, mostly_distinct, respell
from fnets.data._reading_plan import Reading
from fnets.runtime import as_names, count_of, not_unicode, show, spelling_key


def tidy_labels(labels: list[Any], place: Callable[[int], str], reading: Reading) -> list[Any]:
    """Give such labels their commonest spelling, and report them. A label that the model has stays as it is."""
    counts = collections.Counter(name for label in labels for name in as_names(label))

    def first_place(names: list[str]) -> str:
        wanted = set(names)
        return place(next(row for row, label in enumerate(labels) if not wanted.isdisjoint(as_names(label))))

    model_keys = collections.Counter(map(spelling_key, reading.trained.model_labels))
    are_tags = any(isinstance(label, list) for label in labels)
    groups: dict[tuple[str, str], list[str]] = {}
    for name, _ in counts.most_common():
        if re.search("[\ud800-\udfff]", name):
            raise not_unicode(f"The label in {first_place([name])}")
        key = spelling_key(name)
        if not reading.merge_labels or model_keys[key] > 1:
            distinction = _trimmed(name)
        elif are_tags:
            distinction = _span_type(name)
        else:
            distinction = ""
        groups.setdefault((key, distinction), []).append(name)
    broken = [name for name in counts if re.search(r"[\t\r\n]", name.strip())]
    may_be_misquoted = reading.table.format in ("csv", "tsv") and reading.query.options.quoting is None
    if broken and may_be_misquoted and not mostly_distinct(len(groups), counts.total()):
        raise ValueError(
            f"There is a tab or a line break inside the label {show(broken[0])}, in {first_place(broken[:1])}. If the "
            "quotation marks are ordinary text, give quoting='none' (--quoting none). If not, give quoting='\"'."
        )
    spelling: dict[str, str] = {}
    changed: list[str] = []
    for group in groups.values():
        commonest = _trimmed(group[0])
        spelling |= dict.fromkeys(group, commonest)
        if len(group) > 1:
            changed += [name for name in group if name != commonest]
    if changed:
        changes = describe_respelling({name: spelling[name] for name in changed})
        times = count_of(sum(counts[name] for name in changed), "place")
        reading.notices.add(
            f"Some labels differ only in case or spacing. Read {changes}, in {times}; the first is "
            f"{first_place(changed)}. If they are different classes, give merge_labels=False (--no-merge-labels)."
        )
    if all(name == spelled for name, spelled in spelling.items()):
        return labels
    return respell(labels, spelling)


def _span_type(name: str) -> str:
    """The type in a tag such as "B-Mb", or else the empty string. Its case counts, since "MB" may be another unit."""
    found = re.fullmatch(r"[BIESLU]-(\S+)", name.strip(), re.IGNORECASE)
    if found is None:
        return ""
    return found[1]


def _trimmed(name: str) -> str:
    return unicodedata.normalize("NFC", " ".join(name.split())).strip("\ufeff\u200b") or name
