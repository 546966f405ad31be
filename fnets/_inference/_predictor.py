"""How a model gets from ids to scores. Training, export and the command line pass this about; users see a `Model`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fnets._inference._module import SIZES, evaluate_module
from fnets._inference._scoring import Scorer
from fnets._inference._tagging import Tagging
from fnets._inference._tasks import Classify, Embed, Multilabel, Task
from fnets._ragged import Ragged
from fnets.data._source import UNNAMED, Columns

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classify, Multilabel, Tagging, Embed)}


def as_weights(params: Any, temperature: float) -> dict[str, Any]:
    """What a scorer takes, and an artifact stores."""
    return {"params": params, "temperature": np.float32(temperature)}


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    task: Task
    scorer: Scorer  # Of a module's code, or of a stored program.
    levels: int  # How deeply the ids that it takes are nested.
    sizes: Mapping[str, int | None]  # The module's, which outlive it in an artifact.
    trained_on: np.ndarray | None = None  # Hashes of the training texts. They hold within this process only.
    columns: Columns = UNNAMED  # Those of the training data.

    @classmethod
    def of_module(
        cls,
        module: Any,
        task: Task,
        levels: int,
        places: Sequence[Any],
        trained_on: np.ndarray | None = None,
        columns: Columns = UNNAMED,
    ) -> "Predictor":
        def forward(weights: Any, ids: Ragged) -> Any:
            return task.finish(evaluate_module(module, weights["params"], ids), weights["temperature"])

        sizes = {name: getattr(module, name, None) for name in SIZES}
        return cls(task, Scorer(forward, places), levels, sizes, trained_on, columns)
