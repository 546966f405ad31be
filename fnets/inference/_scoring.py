"""The scores of a data set, with errors that say where an example came from."""

from typing import Any

import numpy as np

from fnets._examples import PAIR_NAMES, Dataset, one_input, stacked
from fnets.runtime import HostModel, NotFinite, has_prompts
from fnets.tasks import LanguageTask


def dataset_scores(model: HostModel, data: Dataset) -> Any:
    """The scores of each example or, for a task that compares, of each of its inputs in turn."""
    if isinstance(model.output, LanguageTask):
        return model.run(*model.output.to_score(data, writes=True))
    if not model.output.compares:
        return _located_scores(model, data)
    if data.label_form != "none" or not has_prompts(model.inputs):
        return _located_scores(model, stacked(data))
    # Each first text looks for its partner, as a query does among documents.
    prompts = ["query"] + ["document"] * (len(data.kinds) - 1)
    columns = [
        _located_scores(model, one_input(data, name), prompt) for name, prompt in zip(data.kinds, prompts, strict=True)
    ]
    return np.stack(columns, 1).reshape(len(data) * len(columns), -1)


def _values_for(model: HostModel, data: Dataset) -> Any:
    """The examples' inputs. A model of pairs whose inputs have no names of their own takes any two, in their order."""
    if len(data.kinds) == 1:
        return data.texts
    if tuple(model.inputs) == PAIR_NAMES and len(data.kinds) == 2 and set(data.kinds).isdisjoint(PAIR_NAMES):
        return dict(zip(PAIR_NAMES, data.inputs.values(), strict=True))
    return data.inputs


def _located_scores(model: HostModel, data: Dataset, prompt: str | None = None) -> Any:
    try:
        return model.scores(_values_for(model, data), prompt=prompt)
    except NotFinite as error:
        raise NotFinite(error.example, f"the example at {data.origin(error.example)}") from None
