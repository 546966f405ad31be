"""The limit on a text's length, and the wording that errors and warnings about users' data share."""

from collections.abc import Callable

from fnets._messages import count_of

MAX_LENGTH = 10_000_000
"""The most characters in a cell or a text, and the most ids in a sequence."""


def too_long(thing: str) -> ValueError:
    return ValueError(f"{thing} is longer than the limit of {MAX_LENGTH:,} characters. Cut it, or split it into parts.")


def not_unicode(thing: str) -> ValueError:
    return ValueError(
        f"{thing} holds a lone surrogate, which is half of a character or a byte that was not decoded. "
        "Decode the source with its right encoding, or clean the text with text.encode(errors='replace').decode()."
    )


class Notices:
    """What a reader has to report: for each kind of oddity, how often it occurred and where it did first."""

    def __init__(self) -> None:
        self._seen: dict[str, list[int]] = {}
        self._others: list[str] = []

    def count(self, kind: str, position: int) -> None:
        """Note one more row of this kind. `kind` has a field {rows} for their number."""
        self._seen.setdefault(kind, [0, position])[0] += 1

    def add(self, message: str) -> None:
        self._others.append(message)

    def messages(self, place: Callable[[int], str]) -> list[str]:
        return [
            f"{kind.format(rows=count_of(count, 'row'))}; the first is {place(first)}."
            for kind, (count, first) in self._seen.items()
        ] + self._others
