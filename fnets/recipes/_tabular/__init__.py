"""The recipe of `Tabular`."""

from fnets.recipes._tabular.recipe import TabularRecipe
