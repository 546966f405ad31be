"""How raw values become what a model takes. Subclass `Input` for a kind of your own."""

from fnets.inputs._base import Input
from fnets.inputs._tokens import Ids, Text, Words

__all__ = ["Ids", "Input", "Text", "Words"]
