"""How raw values become what a model takes. Subclass `Input` for a kind of your own."""

from fnets.inputs._base import Input
from fnets.inputs._marks import IS_CUT, IS_UNKNOWN, collecting_marks, mark
from fnets.inputs._prompts import Prompts
from fnets.inputs._tokens import Characters, Ids, Text, Words, cut_together, kept_of_pair, reading_limits
from fnets.inputs._values import Category, Number, Vectors, mean_and_scale
from fnets.inputs._windows import Window, window_ids

__all__ = ["Category", "Characters", "Ids", "Input", "Number", "Text", "Vectors", "Words"]
