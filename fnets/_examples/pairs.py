"""The names of the texts of a pair, where the examples give none."""

import string

PAIR_NAMES = ("text_a", "text_b")


def pair_names(count: int) -> list[str]:
    """A name for each of `count` texts: "text_a" to "text_z", and then "text_27" and so on."""
    letters = string.ascii_lowercase[:count]
    numbers = range(len(letters) + 1, count + 1)
    return [f"text_{suffix}" for suffix in [*letters, *numbers]]
