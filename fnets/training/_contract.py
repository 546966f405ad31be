"""What `fit` asks of a module. Built-in models use nothing else; docs/models.md states it for users."""

import inspect
from typing import Any

import jax
import numpy as np

from fnets._inference._tasks import Task
from fnets._inputs import describe
from fnets._names import named_leaves, structure
from fnets._ragged import Ragged
from fnets.data import Dataset, Tokenizer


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


def offer(module: Any, name: str, *arguments: Any) -> Any:
    """The result of one of the module's optional methods, or None if it has none of that name."""
    method = getattr(module, name, None)
    return method(*arguments) if callable(method) else None


def choose_tokenizer(module: Any, data: Dataset, given: Any, vocab_size: int | None) -> Tokenizer | None:
    if data.has_ids:
        if given is not None:
            raise ValueError("The examples hold ids already, so a tokenizer has nothing to do. Leave it out.")
        return None
    if given is None:
        return offer(module, "tokenizer", data, vocab_size) or Tokenizer.learn(data.texts, vocab_size=vocab_size)
    if hasattr(given, "backend_tokenizer") or hasattr(given, "to_str"):  # Of Transformers, or of `tokenizers`.
        return Tokenizer.from_json(getattr(given, "backend_tokenizer", given).to_str())
    return given if isinstance(given, Tokenizer) else Tokenizer.from_file(given)


def fill_fields(module: Any, **values: int) -> Any:
    """The module with those of these fields filled in that it has, and has left None."""
    missing = {name: value for name, value in values.items() if getattr(module, name, 0) is None}
    return module.clone(**missing) if missing else module


def _train_flag(module: Any, train: bool) -> dict[str, bool]:
    return {"train": train} if callable(module) and "train" in inspect.signature(module.__call__).parameters else {}


def apply(module: Any, params: Any, ids: Ragged, key: jax.Array | None = None) -> Any:
    """The module's outputs: in training mode if there is a random key, and otherwise in evaluation mode."""
    if key is None:
        return module.apply({"params": params}, ids, **_train_flag(module, False))
    return module.apply({"params": params}, ids, rngs={"dropout": key}, **_train_flag(module, True))


def initial_params(module: Any, task: Task, probe: Ragged, seed: int) -> Any:
    def initialize(key: jax.Array, ids: Ragged) -> Any:
        variables = module.init({"params": key, "dropout": key}, ids, **_train_flag(module, False))
        if extra := sorted(set(variables) - {"params", "intermediates", "perturbations"}):
            raise ValueError(
                f"The model keeps state in {extra}, but fit trains pure functions of 'params', in which no example "
                "depends on its batch. Use layers.LayerNorm in place of batch normalisation, and freeze constants."
            )
        if not variables.get("params"):
            raise ValueError("The model has no parameters, so there is nothing to train. Add a layer.")
        task.check(apply(module, variables["params"], ids), len(ids))
        return variables["params"]

    return jax.jit(initialize)(jax.random.key(seed), probe)


def sized_by_data(module: Any, trained_module: Any, trained: Any, probe: Ragged) -> bool:
    """Whether trained parameters suit a module whose `initialize` may have changed their shapes: it runs on them."""
    if type(module) is not type(trained_module) or not hasattr(module, "initialize"):
        return False
    try:
        jax.eval_shape(lambda params, ids: apply(module, params, ids), trained, probe)
    except Exception:  # `adopt` names the parameter at fault.
        return False
    return True


def adopt(params: Any, trained: Any) -> Any:
    """The trained parameters, after checking that they are this module's."""
    ours, theirs = named_leaves(params), named_leaves(trained)
    for name in sorted(set(ours) | set(theirs)):
        shapes = [list(tree[name].shape) if name in tree else "absent" for tree in (ours, theirs)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"start_from does not suit this module: '{name}' is {shapes[1]} there and {shapes[0]} here. "
                "Pass the module that was trained, with the same sizes."
            )
    return structure(params).unflatten([theirs[name] for name in ours])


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
