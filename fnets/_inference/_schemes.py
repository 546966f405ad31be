"""How tags mark spans: which scheme some data follows, which tag may follow which, and where the spans lie."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from fnets._tags import OUTSIDE, PREFIXED, Tag, parse_tag


def _joined(a: Tag, b: Tag) -> bool:
    return a.kind == b.kind and a.role in "BI" and b.role in "IE"


def _same_kind(a: Tag, b: Tag) -> bool:
    return a.kind == b.kind


# Whether tag b may follow tag a.
_RULES: dict[str, Callable[[Tag, Tag], bool]] = {
    "IOB2": lambda a, b: b.role != "I" or _joined(a, b),
    "IOB1": lambda a, b: b.role != "B" or _same_kind(a, b),
    "IOE2": lambda a, b: a.role != "I" or _joined(a, b),
    "IOE1": lambda a, b: a.role != "E" or _same_kind(a, b),
    "IOBES": lambda a, b: (a.role not in "BI" and b.role not in "IE") or _joined(a, b),
    "prefixed": lambda a, b: True,
    "IO": lambda a, b: True,
    "words": lambda a, b: True,
}
SCHEMES = tuple(_RULES)


def parse(name: str, scheme: str) -> Tag:
    if scheme == "words":
        return Tag("S", name)
    return Tag("I", name) if scheme == "IO" and name != "O" else parse_tag(name)


def candidates(counts: collections.Counter[str]) -> tuple[str, ...]:
    """The schemes that use tags like these, the commonest first. A few stray tags do not decide."""
    roles: collections.Counter[str] = collections.Counter()
    for name, count in counts.items():
        if PREFIXED.fullmatch(name):
            roles[parse_tag(name).role] += count
    if 2 * roles.total() <= counts.total() - counts["O"]:
        return ("IO",) if 2 * counts["O"] > counts.total() else ("words",)
    if 2 * roles["E"] > roles["B"]:
        return ("IOBES",) if 2 * roles["B"] > roles["E"] else ("IOE2", "IOE1")
    return ("IOB2", "IOB1") if roles["B"] else ("IOB1",)


def scheme_of_names(names: Sequence[str]) -> str:
    """The scheme of tags whose sentences are not at hand. Where the names fit two, it forbids nothing."""
    found = candidates(collections.Counter(names))
    return "prefixed" if len(found) > 1 else "IO" if found == ("words",) and "O" in names else found[0]


def breaches(sentences: Iterable[Sequence[str]], scheme: str) -> list[int]:
    """The number of each sentence that breaks the scheme, once for each time that it does."""
    rule, verdicts, found = _RULES[scheme], {}, []
    for number, tags in enumerate(sentences):
        for pair in itertools.pairwise(["O", *tags, "O"]):
            if pair not in verdicts:
                verdicts[pair] = rule(parse(pair[0], scheme), parse(pair[1], scheme))
            if not verdicts[pair]:
                found.append(number)
    return found


def allowed_moves(names: Sequence[str], scheme: str) -> np.ndarray:
    """bool `[tags + 2, tags]`, laid out as a CRF's weights are: first tags, last tags, and then moves."""
    rule, tags = _RULES[scheme], [parse(name, scheme) for name in names]
    ends = [[rule(OUTSIDE, tag) for tag in tags], [rule(tag, OUTSIDE) for tag in tags]]
    return np.array([*ends, *([rule(a, b) for b in tags] for a in tags)])


def spans_of(names: Sequence[str], scheme: str) -> Iterator[tuple[str, int, int]]:
    """The type, first word and last word of each span of a sentence."""
    first = 0
    for at, (tag, following) in enumerate(itertools.pairwise([*(parse(name, scheme) for name in names), OUTSIDE])):
        if not _joined(tag, following):
            if tag.kind is not None:
                yield tag.kind, first, at
            first = at + 1
