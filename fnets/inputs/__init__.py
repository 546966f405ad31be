"""How raw values become what a model takes. Subclass `Input` for a kind of your own."""

from fnets.inputs._base import INPUTS, Input
from fnets.inputs._tokens import (
    NO_LIMITS,
    Characters,
    Ids,
    Text,
    Words,
    cut_together,
    kept_of_pair,
    reading_limits,
)
from fnets.inputs._values import Category, Number, Vectors, mean_and_scale

__all__ = ["Category", "Characters", "Ids", "Input", "Number", "Text", "Vectors", "Words"]
