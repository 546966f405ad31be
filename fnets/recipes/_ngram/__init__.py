"""The recipe of `Ngram`, which counts the training texts' n-grams and builds a table of them."""

from fnets.recipes._ngram.recipe import NgramRecipe
