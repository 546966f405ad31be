"""The traced functions of a model, from its weights and encoded inputs to its scores or features."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fnets._core import evaluate_module, show_static, without_dropout
from fnets._engine import FixedBuckets, Predictor
from fnets.runtime import Input, inputs_by_array, is_one_array, is_ragged, join_columns
from fnets.tasks import Task, refuse_nan_outputs, refuse_probabilities


def _as_given(names: Sequence[str], encoded: Sequence[Any]) -> Any:
    """What a module gets: its one input, or a dict of several. JAX would sort the keys of a plain dict."""
    if is_one_array(names[: len(encoded)]):  # A frozen encoder's features stand for both texts of a pair.
        return encoded[0]
    return collections.OrderedDict(zip(names, encoded, strict=True))


def as_given(inputs: Mapping[str, Input], encoded: Sequence[Any]) -> Any:
    """What a module gets, from what each input encoded."""
    return _as_given(list(inputs_by_array(inputs)), join_columns(inputs, encoded))


def fields_for(inputs: Mapping[str, Input], task: Task) -> dict[str, Any]:
    """The values for a module's fields `vocab_size`, `classes` and `per_token`, where those are None."""
    sizes = {one.joined_in or name: one.size for name, one in inputs.items()}
    vocab_size: Any = sizes
    if is_one_array(list(sizes)):
        vocab_size = next(iter(sizes.values()))
    return {"vocab_size": vocab_size, "classes": task.classes, "per_token": task.per_token}


def module_function(module: Any, task: Task, inputs: Mapping[str, Input]) -> Callable[..., Any]:
    """From the weights and each encoded input to the scores."""
    names = list(inputs_by_array(inputs))

    def forward(weights: Any, *arrays: Any) -> Any:
        given = _as_given(names, arrays)
        outputs = evaluate_module(module, without_dropout(show_static(weights["params"])), given)
        if is_ragged(arrays[0]):
            examples = arrays[0].offsets[0].shape[0] - 1
        else:
            examples = arrays[0].shape[0]
        task.check_outputs(outputs, examples)
        scores = task.finish(outputs, weights["temperature"])
        refuse_nan_outputs(task, outputs, scores, examples)
        return scores

    return forward


def module_function_refusing_probabilities(module: Any, task: Task, inputs: Mapping[str, Input]) -> Callable[..., Any]:
    """`module_function`, for a module that `fit` has not seen. It costs one more trace."""
    function = module_function(module, task, inputs)
    if not task.takes_logits:
        return function
    names = list(inputs_by_array(inputs))

    def forward(weights: Any, *arrays: Any) -> Any:
        params = show_static(weights["params"])
        refuse_probabilities(task, lambda: evaluate_module(module, without_dropout(params), _as_given(names, arrays)))
        return function(weights, *arrays)

    return forward


def features_predictor(
    features: Callable[[Any, Any], Any], inputs: Mapping[str, Input], places: Sequence[Any]
) -> Predictor:
    """From the weights and each encoded input to what a recipe's `features` gives."""
    names = list(inputs_by_array(inputs))

    def forward(weights: Any, *arrays: Any) -> Any:
        return features(without_dropout(show_static(weights["params"])), _as_given(names, arrays))

    return Predictor(forward, places, FixedBuckets())
