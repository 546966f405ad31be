"""How each net is built, started and trained. Subclass `Recipe` to say that for a net of your own."""

from fnets.recipes._base import Adapters, Penalty, Recipe, recipe_for
from fnets.recipes._classifiers import ClassifierRecipe
from fnets.recipes._encoder import EncoderRecipe
from fnets.recipes._examples import EncodedExamples, Features, precomputed
from fnets.recipes._language import LanguageModelRecipe
from fnets.recipes._ngram import NgramRecipe
from fnets.recipes._seq2seq import Seq2SeqRecipe
from fnets.recipes._sizing import clamp
from fnets.recipes._tabular import TabularRecipe
from fnets.recipes._tagger import TaggerRecipe
from fnets.recipes._tcn import TCNRecipe

__all__ = [
    "ClassifierRecipe",
    "EncodedExamples",
    "EncoderRecipe",
    "Features",
    "LanguageModelRecipe",
    "NgramRecipe",
    "Recipe",
    "Seq2SeqRecipe",
    "TCNRecipe",
    "TabularRecipe",
    "TaggerRecipe",
    "recipe_for",
]
