"""How the raw values of one column become an array or a Ragged."""

from fnets.runtime.inputs.base import ALL_CATEGORIES, ALL_NUMBERS, INPUTS, Input
from fnets.runtime.inputs.categories import Category, share_table
from fnets.runtime.inputs.characters import Characters
from fnets.runtime.inputs.dates import Date
from fnets.runtime.inputs.ids import Ids
from fnets.runtime.inputs.language import LanguageInput, each_sequence, joined_ids, numbered_prompts
from fnets.runtime.inputs.marks import IS_CUT, IS_UNKNOWN, Mark, collecting_marks, mark, marked_examples
from fnets.runtime.inputs.numbers import Number
from fnets.runtime.inputs.prompts import Prompts
from fnets.runtime.inputs.text import Text, cut_together, kept_of_pair
from fnets.runtime.inputs.vectors import Vectors
from fnets.runtime.inputs.windows import Window, window_ids
from fnets.runtime.inputs.words import Words
