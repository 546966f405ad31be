"""What `fit` asks of a module. docs/models.md states it for users."""

import dataclasses
import inspect
import json
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from fnets._engine._quick import jit_quickly
from fnets._inference._module import evaluate_module, train_flag
from fnets._inference._tasks import Task
from fnets._inputs import describe
from fnets._names import named_leaves, structure
from fnets._ragged import Ragged
from fnets.data import Dataset, Tokenizer

_VALUES_WORTH_OPTIMISING = 10_000_000  # Drawing fewer takes less time than optimising the code that draws them.


def check_module(module: Any) -> None:
    if isinstance(module, type):
        raise TypeError(f"fit takes a module, not its class. Pass {module.__name__}(), with the parentheses.")
    if not (hasattr(module, "init") and hasattr(module, "apply")):
        remedy = (
            "To train it further, call fit(model.module, data, start_from=model)"
            if hasattr(module, "predict")
            else "Try fit(fnets.models.CNN(), data)"
        )
        raise TypeError(
            f"fit takes a Flax Linen module first and the data second, but got {describe(module)}. {remedy}."
        )


def _offers(module: Any, name: str) -> bool:
    return callable(getattr(module, name, None))


def offer(module: Any, name: str, **available: Any) -> Any:
    """The result of one of the module's optional methods, which gets the arguments that it names. None without it."""
    if not _offers(module, name):
        return None
    method = getattr(module, name)
    declared = inspect.signature(method).parameters
    for key, argument in declared.items():
        is_single = argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
        if is_single and key not in available and argument.default is argument.empty:
            raise TypeError(
                f"The model's method '{name}' takes '{key}', but fit passes arguments by name, and has only "
                f"{', '.join(available)}. Rename it."
            )
    takes_all = any(argument.kind is argument.VAR_KEYWORD for argument in declared.values())
    return method(**{key: value for key, value in available.items() if takes_all or key in declared})


def fields_of(module: Any, chosen: Callable[[dataclasses.Field], bool] = lambda _: True) -> dict[str, Any]:
    """The fields of a module and of those that it holds, by dotted name, as JSON. Code is known by its name."""
    found = {}
    for field in dataclasses.fields(module) if dataclasses.is_dataclass(module) else ():
        if field.init and field.name not in ("parent", "name") and chosen(field):
            value = getattr(module, field.name)
            found[field.name] = json.loads(json.dumps(value, default=_as_json))
            if hasattr(value, "apply"):
                found |= {f"{field.name}.{name}": inner for name, inner in fields_of(value, chosen).items()}
    return found


def _as_json(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else getattr(value, "__name__", type(value).__name__)


def choose_tokenizer(module: Any, data: Dataset, given: Any, vocab_size: int | None) -> Tokenizer | None:
    if data.has_ids:
        if given is not None:
            raise ValueError("The examples hold ids already, so a tokenizer has nothing to do. Leave it out.")
        return None
    if given is None:
        return offer(module, "tokenizer", data=data, vocab_size=vocab_size) or Tokenizer.learn(
            data.texts, vocab_size=vocab_size
        )
    if hasattr(given, "backend_tokenizer") or hasattr(given, "to_str"):  # Of Transformers, or of `tokenizers`.
        return Tokenizer.from_json(getattr(given, "backend_tokenizer", given).to_str())
    return given if isinstance(given, Tokenizer) else Tokenizer.from_file(given)


def apply_in_training(module: Any, params: Any, ids: Ragged, key: jax.Array) -> Any:
    return module.apply({"params": params}, ids, rngs={"dropout": key}, **train_flag(module, True))


def _last_squashing(jaxpr: Any) -> str | None:
    """Whether a traced function's one result comes straight from a "softmax" or a "sigmoid"."""
    makers = {id(variable): equation for equation in jaxpr.eqns for variable in equation.outvars}
    if len(jaxpr.outvars) != 1 or (last := makers.get(id(jaxpr.outvars[0]))) is None:
        return None
    if inner := last.params.get("jaxpr") or last.params.get("call_jaxpr"):
        return _last_squashing(getattr(inner, "jaxpr", inner))
    above = makers.get(id(last.invars[0])) if last.primitive.name == "div" else None
    if above is not None and above.primitive.name == "exp":
        return "softmax"
    return "sigmoid" if last.primitive.name == "logistic" else None


def _initializer(module: Any, task: Task) -> Any:
    @jax.jit
    def initialize(key: jax.Array, ids: Ragged) -> Any:
        variables = module.init({"params": key, "dropout": key}, ids, **train_flag(module, False))
        if extra := sorted(set(variables) - {"params", "intermediates", "perturbations"}):
            raise ValueError(
                f"The model keeps state in {extra}, but fit trains pure functions of 'params', in which no example "
                "depends on its batch. Use layers.LayerNorm in place of batch normalisation, and freeze constants."
            )
        if not variables.get("params"):
            raise ValueError("The model has no parameters, so there is nothing to train. Add a layer.")

        def outputs() -> Any:
            task.check(result := evaluate_module(module, variables["params"], ids), len(ids))
            return result

        if last := _last_squashing(jax.make_jaxpr(outputs)().jaxpr):
            warnings.warn(
                f"The model ends in a {last}, so it returns probabilities, but fit takes logits and learns poorly "
                f"from these. Leave the {last} out; model.probabilities applies its own.",
                stacklevel=1,
            )
        return variables["params"]

    return initialize


def initial_params(module: Any, task: Task, probe: Ragged, seed: int, **examples: Any) -> Any:
    """What the module's `initialize` gives, and random values for all that it leaves open. Only those are drawn."""
    initialize, key = _initializer(module, task), jax.random.key(seed)
    params = initialize.eval_shape(key, probe)
    if _offers(module, "initialize"):
        params = offer(module, "initialize", shapes=params, **examples)
        if params is None:
            raise TypeError(
                "The model's method 'initialize' returned None. Return the parameters, shaped like 'shapes'."
            )
    leaves = named_leaves(params)
    if left := [name for name, leaf in leaves.items() if isinstance(leaf, jax.ShapeDtypeStruct)]:

        def draw(key: jax.Array, ids: Ragged) -> dict[str, Any]:
            drawn = named_leaves(initialize(key, ids))
            return {name: drawn[name] for name in left}

        few = sum(leaves[name].size for name in left) < _VALUES_WORTH_OPTIMISING
        leaves |= (jit_quickly if few else jax.jit)(draw)(key, probe)
    return structure(params).unflatten(leaves.values())


def _shapes_the_net(field: dataclasses.Field) -> bool:
    return "dropout" not in field.name and not field.metadata.get("may_change")


def _runs_on(module: Any, params: Any, probe: Ragged) -> bool:
    try:
        jax.eval_shape(lambda params, ids: evaluate_module(module, params, ids), params, probe)
    except Exception:  # The comparison of shapes then names the parameter at fault.
        return False
    return True


def adopt(module: Any, task: Task, probe: Ragged, trained_module: Any, trained: Any) -> Any:
    """The trained parameters, after checking that they are this module's."""
    if type(module) is type(trained_module):
        here, there = (fields_of(one, _shapes_the_net) for one in (module, trained_module))
        if name := next((name for name in there if here.get(name) != there[name]), None):
            raise ValueError(
                f"start_from does not suit this module: its field '{name}' is {there[name]!r} there and "
                f"{here.get(name)!r} here. Pass the module that was trained, which is start_from.module."
            )
        if _offers(module, "initialize") and _runs_on(module, trained, probe):  # The data chose their shapes.
            return trained
    shapes = _initializer(module, task).eval_shape(jax.random.key(0), probe)
    ours, theirs = named_leaves(shapes), named_leaves(trained)
    for name in sorted(set(ours) | set(theirs)):
        sizes = [list(tree[name].shape) if name in tree else "absent" for tree in (ours, theirs)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"start_from does not suit this module: '{name}' is {sizes[1]} there and {sizes[0]} here. "
                "Pass the module that was trained, with the same sizes."
            )
    return structure(shapes).unflatten([theirs[name] for name in ours])


def with_vectors(params: Any, vectors: np.ndarray, found: np.ndarray) -> Any:
    """The parameters with word vectors in the one table that has a row for each word."""
    leaves = named_leaves(params)
    tables = [name for name, leaf in leaves.items() if leaf.shape == vectors.shape]
    if len(tables) != 1:
        raise ValueError(
            f"The word vectors need one embedding of {len(vectors)} rows and {vectors.shape[1]} features, but the "
            f"model has {len(tables)}. Use Embedding(self.vocab_size, {vectors.shape[1]})."
        )
    leaves[tables[0]] = np.where(found[:, None], vectors, leaves[tables[0]])
    return structure(params).unflatten(leaves.values())
