"""What reading and tokenizing both demand of a text: a limited length, and valid Unicode."""

MAX_LENGTH = 10_000_000
"""The most characters in a cell or a text, and the most ids in a sequence."""


class TooManyTokens(ValueError):
    """A sequence is longer than a backend has room for."""


def too_long(thing: str) -> ValueError:
    return ValueError(f"{thing} is longer than the limit of {MAX_LENGTH:,} characters. Cut it, or split it into parts.")


def not_unicode(thing: str) -> ValueError:
    return ValueError(
        f"{thing} holds a lone surrogate, which is half of a character or a byte that was not decoded. "
        "Decode the source with its right encoding, or clean the text with text.encode(errors='replace').decode()."
    )


def check_text(text: str, index: int | None = None) -> None:
    if len(text) > MAX_LENGTH:
        raise too_long(_name(index))
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise not_unicode(_name(index)) from None


def _name(index: int | None) -> str:
    if index is None:
        return "The text"
    return f"Text {index}"
