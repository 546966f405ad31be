"""The scores of a data set, with errors that say where an example came from."""

from typing import Any

import numpy as np

from fnets._examples import Dataset, one_input, stacked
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


def _located_scores(model: HostModel, data: Dataset, prompt: str | None = None) -> Any:
    examples = data.texts if len(data.kinds) == 1 else data.inputs
    try:
        return model.scores(examples, prompt=prompt)
    except NotFinite as error:
        raise NotFinite(error.example, f"the example at {data.origin(error.example)}") from None
