"""The recipe of `Encoder`, which starts from published weights."""

from fnets.recipes._encoder.recipe import EncoderRecipe
