"""What `save` and `load` need from each kind of backend."""

from collections.abc import Sequence
from typing import Any, Protocol

import fnets.inference._function_artifacts as function_artifacts
import fnets.inference._language_artifacts as language_artifacts
from fnets._export import Artifact
from fnets.inference._backend import JaxBackend, LanguageBackend
from fnets.inference._model import Model
from fnets.runtime import PathLike


class Storage(Protocol):
    """A module with these functions."""

    def export(
        self, model: Model, platforms: Sequence[str], capacity: int | None, path: PathLike, check_independence: bool
    ) -> Artifact:
        """The programs, the weights and a probe. The probe is answered on a CPU, to which any device can be held."""

    def difference(self, artifact: Artifact, model: Model, program: Any, /) -> str | None:
        """How the stored program, with the stored weights, differs from the model in memory."""

    def module_predictor(self, artifact: Artifact, model: Model, places: list[Any]) -> Any:
        """The predictor of the module's code. Raises ValueError unless it answers as the saved model did."""

    def stored_predictor(self, artifact: Artifact, model: Model, places: list[Any]) -> tuple[Any, str]:
        """The predictor of the stored program, or None and the reasons why JAX cannot run that program."""


_STORAGES: dict[type, Storage] = {JaxBackend: function_artifacts, LanguageBackend: language_artifacts}


def storage_of(model: Model) -> Storage:
    return _STORAGES[type(model.backend)]
