"""The default model: a linear classifier of n-grams of words and of characters."""

from fnets.models._ngram.module import Ngram
