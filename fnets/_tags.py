"""What a tag's name says of its word's place in a span."""

import re
from typing import NamedTuple

PREFIXED = re.compile(r"([BIESLUM])(?:[-_](.*))?", re.DOTALL)
_SYNONYMS = {"L": "E", "U": "S", "M": "I"}


class Tag(NamedTuple):
    role: str  # Begins a span, is Inside one, Ends one, is a Single word's, or is Outside.
    kind: str | None


OUTSIDE = Tag("O", None)  # Also what lies beyond either end of a sentence.


def parse_tag(name: str) -> Tag:
    """A name with no role in front, such as "NN", is a span of one word."""
    if match := PREFIXED.fullmatch(name):
        return Tag(_SYNONYMS.get(match[1], match[1]), match[2] or "")
    return OUTSIDE if name == "O" else Tag("S", name)
