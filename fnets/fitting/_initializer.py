"""Tracing a net's `init`, for the shapes of its parameters and for their random values."""

from typing import Any

import jax
import numpy as np

from fnets._core import COMPILE_FULLY, COMPILE_QUICKLY, evaluate_module, in_mode, jit_quickly, named_leaves, with_leaves
from fnets._engine import count_tokens, take
from fnets.recipes import EncodedExamples
from fnets.runtime import is_ragged
from fnets.tasks import Task, refuse_probabilities, ungrouped

_VALUES_WORTH_OPTIMISING = 10_000_000  # Drawing fewer takes less time than optimising the code that draws them.


def _strongly_typed(x: jax.Array) -> jax.Array:
    """What starts as a Python number has a weak type. An update takes that away, so the step would compile twice."""
    if jax.typeof(x).weak_type:
        return x.astype(x.dtype)
    return x


class Initializer:
    """A net's `init`, traced once on the three shortest training examples. Only `draw` compiles."""

    def __init__(self, net: Any, task: Task, examples: EncodedExamples) -> None:
        self._net = net
        self._task = task
        lengths = count_tokens(examples.batch["inputs"], examples.rows)
        by_length = examples.rows[np.argsort(lengths, kind="stable")]
        shortest = take(examples.batch, by_length[:3])
        self._batch = {"inputs": ungrouped(shortest["inputs"], examples.towers), "targets": shortest["targets"]}
        self._init = jax.jit(self._checked_params)

    def _arguments(self, batch: dict[str, Any]) -> tuple[Any, ...]:
        return batch["inputs"], *self._task.training_arguments(batch["targets"])

    def _checked_params(self, key: jax.Array, batch: dict[str, Any]) -> Any:
        net, flags = in_mode(self._net, train=False)
        arguments = self._arguments(batch)
        variables = net.init({"params": key, "dropout": key}, *arguments, **flags)
        other_collections = sorted(set(variables) - {"params", "intermediates", "perturbations"})
        if other_collections:
            raise ValueError(
                f"The model keeps state in {other_collections}, but fit trains pure functions of 'params', in which no "
                "example depends on its batch. Use layers.LayerNorm in place of batch normalisation, and freeze "
                "constants."
            )
        if not jax.tree.leaves(variables.get("params")):
            raise ValueError("The model has no parameters, so there is nothing to train. Add a layer.")

        def outputs() -> Any:
            result = evaluate_module(self._net, variables["params"], *arguments)
            members = jax.tree.leaves(batch, is_leaf=is_ragged)
            self._task.check_outputs(result, len(members[0]))
            return result

        refuse_probabilities(self._task, outputs)
        return variables["params"]

    def shapes(self) -> Any:
        """The parameters' shapes, after checking the net's outputs."""
        return self._init.eval_shape(jax.eval_shape(jax.random.key, 0), self._batch)

    def runs_on(self, params: Any) -> bool:
        def outputs(params: Any, batch: dict[str, Any]) -> Any:
            return evaluate_module(self._net, params, *self._arguments(batch))

        try:
            jax.eval_shape(outputs, params, self._batch)
        except Exception:  # The comparison of shapes then names the parameter at fault.
            return False
        return True

    def draw(self, params: Any, seed: int) -> Any:
        """The parameters, with random values in place of the leaves that are still shapes. No other leaf is drawn."""
        leaves = named_leaves(params)
        names = [name for name, leaf in leaves.items() if isinstance(leaf, jax.ShapeDtypeStruct)]
        if not names:
            return params

        def draw(key: jax.Array, batch: dict[str, Any]) -> dict[str, Any]:
            drawn = named_leaves(self._init(key, batch))
            return {name: _strongly_typed(drawn[name]) for name in names}

        are_few = sum(leaves[name].size for name in names) < _VALUES_WORTH_OPTIMISING
        options = COMPILE_QUICKLY if are_few else COMPILE_FULLY
        drawn = jit_quickly(draw, options)(jax.random.key(seed), self._batch)
        return with_leaves(params, drawn)
