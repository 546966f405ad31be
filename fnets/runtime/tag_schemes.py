"""The schemes by which tags mark spans, such as IOB2."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

IGNORED_TAG = "-100"  # Of a word that counts in neither the loss nor the scores, as for Hugging Face.
PREFIXED = re.compile(r"([BIESLUM])(?:[-_](.*))?", re.DOTALL)
SUFFIXED = re.compile(r"(.+)[-_]([BIES])", re.DOTALL)
_SYNONYMS = {"L": "E", "U": "S", "M": "I"}


class ParsedTag(NamedTuple):
    role: str  # Begins a span, is Inside one, Ends one, is a Single word's, or is Outside.
    kind: str | None


OUTSIDE = ParsedTag("O", None)  # Also what lies beyond either end of a sentence.


def parse_tag(name: str) -> ParsedTag:
    """A name with no role in front or behind, such as "NN", is a span of one word."""
    match = PREFIXED.fullmatch(name)
    if match:
        return ParsedTag(_SYNONYMS.get(match[1], match[1]), match[2] or "")
    match = SUFFIXED.fullmatch(name)
    if match:
        return ParsedTag(match[2], match[1])
    if name == "O":
        return OUTSIDE
    return ParsedTag("S", name)


def continues_span(a: ParsedTag, b: ParsedTag) -> bool:
    return a.kind == b.kind and a.role in "BI" and b.role in "IE"


def _same_kind(a: ParsedTag, b: ParsedTag) -> bool:
    return a.kind == b.kind


# Whether tag b may follow tag a.
_RULES: dict[str, Callable[[ParsedTag, ParsedTag], bool]] = {
    "IOB2": lambda a, b: b.role != "I" or continues_span(a, b),
    "IOB1": lambda a, b: b.role != "B" or _same_kind(a, b),
    "IOE2": lambda a, b: a.role != "I" or continues_span(a, b),
    "IOE1": lambda a, b: a.role != "E" or _same_kind(a, b),
    "IOBES": lambda a, b: (a.role not in "BI" and b.role not in "IE") or continues_span(a, b),
    "prefixed": lambda a, b: True,
    "IO": lambda a, b: True,
    "words": lambda a, b: True,
}
SCHEMES = tuple(_RULES)


@functools.lru_cache(maxsize=4096)
def parse_in_scheme(name: str, scheme: str) -> ParsedTag:
    if scheme == "words":
        return ParsedTag("S", name)
    if scheme == "IO" and name != "O":
        return ParsedTag("I", name)
    return parse_tag(name)


def possible_schemes(counts: collections.Counter[str]) -> tuple[str, ...]:
    """The schemes that use tags like these, the commonest first. A few stray tags do not decide."""
    roles: collections.Counter[str] = collections.Counter()
    has_suffixes = any(name.endswith(("-B", "_B")) for name in counts)  # Or "SIZE_S" would be a span of one word.
    for name, count in counts.items():
        if PREFIXED.fullmatch(name) or (has_suffixes and SUFFIXED.fullmatch(name)):
            roles[parse_tag(name).role] += count
    if 2 * roles.total() <= counts.total() - counts["O"]:
        if 2 * counts["O"] > counts.total():
            return ("IO",)
        return ("words",)
    if 2 * roles["E"] > roles["B"]:
        if 2 * roles["B"] > roles["E"]:
            return ("IOBES",)
        return ("IOE2", "IOE1")
    if roles["B"]:
        return ("IOB2", "IOB1")
    return ("IOB1",)


def scheme_of_names(names: Sequence[str]) -> str:
    """The scheme of tags whose sentences are not at hand. If the names fit two schemes, the result allows any move."""
    found = possible_schemes(collections.Counter(names))
    if len(found) > 1:
        return "prefixed"
    if found == ("words",) and "O" in names:
        return "IO"
    return found[0]


def scheme_breaches(sentences: Iterable[Sequence[str]], scheme: str) -> list[int]:
    """The number of each sentence that breaks the scheme, once for each time that it does."""
    rule = _RULES[scheme]
    verdicts = {}
    found = []
    for number, tags in enumerate(sentences):
        counted = [tag for tag in tags if tag != IGNORED_TAG]
        for pair in itertools.pairwise(["O", *counted, "O"]):
            if pair not in verdicts:
                verdicts[pair] = rule(parse_in_scheme(pair[0], scheme), parse_in_scheme(pair[1], scheme))
            if not verdicts[pair]:
                found.append(number)
    return found


def allowed_moves(names: Sequence[str], scheme: str) -> np.ndarray:
    """bool `[tags + 2, tags]`, laid out as a CRF's weights are: first tags, last tags, and then moves."""
    rule = _RULES[scheme]
    tags = [parse_in_scheme(name, scheme) for name in names]
    may_start = [rule(OUTSIDE, tag) for tag in tags]
    may_end = [rule(tag, OUTSIDE) for tag in tags]
    moves = [[rule(a, b) for b in tags] for a in tags]
    return np.array([may_start, may_end, *moves])


def spans_of_tags(names: Sequence[str], scheme: str) -> Iterator[tuple[str, int, int]]:
    """The type, first word and last word of each span of a sentence."""
    tags = [parse_in_scheme(name, scheme) for name in names]
    first = 0
    for at, (tag, following) in enumerate(itertools.pairwise([*tags, OUTSIDE])):
        if not continues_span(tag, following):
            if tag.kind is not None:
                yield tag.kind, first, at
            first = at + 1
