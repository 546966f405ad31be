"""The names of the texts of a pair, where the examples give none."""

import string

PAIR_NAMES = ("text_a", "text_b")


def pair_names(count: int) -> list[str]:
    """The names "text_a", "text_b" and so on, for `count` texts."""
    return [f"text_{letter}" for letter in string.ascii_lowercase[:count]]
