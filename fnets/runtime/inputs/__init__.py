"""How the raw values of one column become an array or a Ragged."""

from fnets.runtime.inputs.base import INPUTS, Input
from fnets.runtime.inputs.characters import Characters
from fnets.runtime.inputs.ids import Ids
from fnets.runtime.inputs.marks import IS_CUT, IS_UNKNOWN, collecting_marks, mark
from fnets.runtime.inputs.prompts import Prompts
from fnets.runtime.inputs.text import Text, cut_together, kept_of_pair
from fnets.runtime.inputs.values import Category, Number, Vectors, mean_and_scale
from fnets.runtime.inputs.windows import Window, window_ids
from fnets.runtime.inputs.words import Words

__all__ = ["Category", "Characters", "Ids", "Number", "Text", "Vectors", "Words"]
