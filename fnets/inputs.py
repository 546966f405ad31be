"""How raw values become what a model takes. Subclass `Input` for a kind of your own."""

import sys

import fnets._core  # noqa: F401  The inputs then give Raggeds that JAX can trace.
from fnets.runtime import INPUT_MODULES_IN_PICKLES, Category, Characters, Date, Ids, Input, Number, Text, Vectors, Words

__all__ = ["Category", "Characters", "Date", "Ids", "Input", "Number", "Text", "Vectors", "Words"]

sys.modules.update(dict.fromkeys(INPUT_MODULES_IN_PICKLES, sys.modules[__name__]))
