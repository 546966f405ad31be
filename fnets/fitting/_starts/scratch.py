"""A new model, whose parameters come from its recipe, from word vectors and from random draws."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from fnets._core import copy_to_host, digest_of, named_leaves, with_leaves
from fnets._examples import Dataset, columns_of
from fnets.data import read_vectors
from fnets.fitting._examples import Split
from fnets.fitting._initializer import Initializer
from fnets.fitting._inputs import input_kinds, learn_inputs, takes_tokenizer
from fnets.fitting._nets import check_tables
from fnets.fitting._run_files import RunFiles
from fnets.fitting._settings import Settings
from fnets.fitting._starts.base import FirstParams, Start, learn_task, with_sizes
from fnets.recipes import EncodedExamples, Recipe
from fnets.runtime import Input, PathLike
from fnets.tasks import Task, as_seen


@dataclasses.dataclass(frozen=True)
class FromScratch(Start):
    """Each attribute is the option of `fit` of that name."""

    task: Any = None
    inputs: Any = None
    tokenizer: Any = None
    vectors: PathLike | None = None

    def task_for(self, data: Dataset, learning: Mapping[str, Any]) -> tuple[Task, Dataset]:
        return learn_task(self.task, data, self.tokenizer, learning)

    def inputs_for(self, recipe: Recipe, split: Split, settings: Settings, files: RunFiles) -> dict[str, Input]:
        kinds = input_kinds(self.inputs, split.data, split.task)
        learners = [split.task, *(kind for kind in kinds.values() if not isinstance(kind, Input))]
        if self.tokenizer is not None and not any(map(takes_tokenizer, learners)):
            found = next(iter(kinds.values())).name
            raise ValueError(f"The examples hold {found} already, so a tokenizer has nothing to do. Leave it out.")
        tokenizer = files.tokenizer if self.tokenizer is None else self.tokenizer
        held_out = as_seen(split.task, split.validation)
        columns = split.columns_to_learn_from(settings.min_count)
        notations = dict(zip(split.data.kinds, columns_of(split.data).notations, strict=False))
        options = {"joined": recipe.joins_columns and not split.task.compares, **files.learning}
        return learn_inputs(kinds, recipe, columns, notations, held_out, tokenizer, settings, options)

    def sized(self, recipe: Recipe, examples: EncodedExamples, seed: int) -> tuple[Recipe, FirstParams]:
        recipe = with_sizes(recipe, examples)
        vectors = self._read_vectors(examples)
        if vectors is not None and isinstance(getattr(recipe.net, "embedding", None), int):
            recipe = recipe.with_net(recipe.net.clone(embedding=vectors[0].shape[1]))
        initializer = Initializer(recipe.net, examples.task, examples)
        shapes = initializer.shapes()
        check_tables(recipe.net, shapes, examples)

        def first_params() -> Any:
            given = recipe.initialize(shapes, examples)
            if given is None:
                raise TypeError(
                    "The recipe's method 'initialize' returned None. Return the parameters, shaped like 'shapes'."
                )
            params = initializer.draw(copy_to_host(given), seed)
            if vectors is None:
                return params
            return _with_vectors(params, *vectors)

        return recipe, first_params

    def _read_vectors(self, examples: EncodedExamples) -> tuple[np.ndarray, np.ndarray] | None:
        """A row for each word, and whether the file had that word."""
        if self.vectors is None:
            return None
        if examples.tokenizer is None:
            raise ValueError(
                "Word vectors are matched by their words, but the examples' input is not one text. Leave vectors out."
            )
        return read_vectors(self.vectors, [piece.strip() for piece in examples.tokenizer.vocabulary])

    def digest(self) -> str:
        if self.vectors is None:
            return digest_of([])
        with open(self.vectors, "rb") as file:
            return digest_of([hashlib.file_digest(file, "sha256").digest()])


def _with_vectors(params: Any, vectors: np.ndarray, found: np.ndarray) -> Any:
    """The parameters with word vectors in the one table that has a row for each word."""
    leaves = named_leaves(params)
    tables = [name for name, leaf in leaves.items() if leaf.shape == vectors.shape]
    if len(tables) != 1:
        raise ValueError(
            f"The word vectors need one embedding of {len(vectors)} rows and {vectors.shape[1]} features, but the "
            f"model has {len(tables)}. Use Embedding(self.vocab_size, {vectors.shape[1]})."
        )
    name = tables[0]
    return with_leaves(params, {name: np.where(found[:, None], vectors, leaves[name])})
