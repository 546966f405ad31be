"""The arithmetic by which a recipe fits its batch size and its epochs to the number of examples."""

import math
from typing import TypeVar

Number = TypeVar("Number", int, float)


def clamp(value: Number, least: Number, most: Number) -> Number:
    """The value, moved into the range from `least` to `most`. If `least` is the greater bound, it is the result."""
    return max(least, min(value, most))


def batch_size_for(examples: int, *, steps_per_epoch: int, least: int, most: int) -> int:
    """The smallest power of two with which an epoch has under `steps_per_epoch` full batches, within the bounds."""
    power_of_two = 2 ** (examples // steps_per_epoch).bit_length()
    return clamp(power_of_two, least, most)


def epochs_for(examples: int, batch_size: int, *, steps: int, least: int, most: int) -> int:
    """The epochs that make about this many steps, within the bounds."""
    return clamp(math.ceil(steps * batch_size / examples), least, most)
