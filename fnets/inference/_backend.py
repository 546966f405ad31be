"""The backends that run a model with JAX."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from fnets._core import hide_static
from fnets._engine import Predictor, Resident, local_places
from fnets._export import Artifact
from fnets.inference._language import LanguagePredictor, Sizes
from fnets.inference._searching import Searcher
from fnets.runtime import LanguageInput, LanguageOutput, Output


class JaxBackend:
    """A predictor with the weights that it takes. Their arrays become read-only, so no copy can go stale.

    Attributes:
        predictor: a function that gives the predictor. Its first call may start JAX.
        weights: the parameters and the temperature, as the model's function takes them and an artifact stores them.
        artifact: the artifact of these very weights, once it has been exported or loaded.
        searcher: for a `Seq2Seq`, what runs its search with other options, once that was needed.
    """

    def __init__(self, predictor: Callable[[], Predictor], params: Any, temperature: float = 1.0) -> None:
        self.predictor = predictor
        self.weights = Resident({"params": hide_static(params), "temperature": np.float32(temperature)})
        self.artifact: Artifact | None = None
        self.searcher: Searcher | None = None
        self._leaves = jax.tree.leaves(params)
        self._temperature = temperature
        for leaf in self._leaves:
            if isinstance(leaf, np.ndarray):
                leaf.flags.writeable = False

    def with_weights(self, params: Any, temperature: float) -> "JaxBackend":
        """A backend with the same predictor and these weights. If nothing changes, it is this very backend."""
        leaves = jax.tree.leaves(params)
        are_same = len(leaves) == len(self._leaves) and all(map(operator.is_, leaves, self._leaves))
        if are_same and temperature == self._temperature:
            return self
        return type(self)(self.predictor, params, temperature)

    def __call__(self, encoded: tuple[Any, ...]) -> Any:
        return self.predictor()(self.weights, encoded)

    def warm_up(self, output: Output, probe: tuple[Any, ...], examples: int, tokens: int) -> None:
        """Compile every shape for batches like the `probe`, of up to so many examples of up to so many tokens."""
        self.predictor().warm_up(self.weights, probe, examples, tokens)


class LanguageBackend(JaxBackend):
    """The backend of a language model, which answers only requests."""

    predictor: Callable[[], LanguagePredictor]  # type: ignore[assignment]

    def __init__(self, predictor: Callable[[], Any], params: Any, temperature: float = 1.0) -> None:
        super().__init__(predictor, params, temperature)

    def answer(self, encoded: tuple[Any, ...], requests: np.ndarray) -> Any:
        return self.predictor()(self.weights, encoded[0], list(requests))

    def warm_up(self, output: Output, probe: tuple[Any, ...], examples: int, tokens: int) -> None:
        """The shapes are those of writing with the output's own options."""
        assert isinstance(output, LanguageOutput)
        request = output.requests(probe, 0)[0]
        self.predictor().warm_up(self.weights, request, examples, min(tokens, output.input.context))


def language_sizes(fields: Mapping[str, Any], input: LanguageInput) -> Sizes:
    """`fields` are those of the `LanguageModel`."""
    return Sizes(fields["kv_heads"], fields["head_size"], input.start_id)


def predictor_of_module(module: Any, input: LanguageInput, places: Sequence[Any]) -> LanguagePredictor:
    from fnets.models import block_programs  # It imports Flax, which a loaded model does without.

    return LanguagePredictor(block_programs(module), language_sizes(vars(module), input), local_places(places))
