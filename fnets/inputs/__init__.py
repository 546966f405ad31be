"""How raw values become what a model takes. Subclass `Input` for a kind of your own."""

from fnets.inputs._base import INPUTS, Input
from fnets.inputs._tokens import NO_LIMITS, Ids, Text, Words, reading_limits, words_of

__all__ = ["Ids", "Input", "Text", "Words"]
