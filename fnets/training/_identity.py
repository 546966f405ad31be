"""What makes two runs the same run: a resumed one must match its checkpoints, and processes each other.

Nothing here may depend on the number of devices or on the versions of JAX and its neighbours.
"""

import dataclasses
import hashlib
import json
from typing import Any

import jax
import numpy as np

from fnets._engine import _cluster
from fnets._engine._updates import ask
from fnets._names import named_leaves
from fnets.data._dataset import fingerprint
from fnets.training._setup import Setup
from fnets.training._step import trainable_part

_BEHAVIOUR = "the optimizer or its learning rate"
_DIGESTS = ("the training data", "the validation data", "the tokenizer", "the starting weights")


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def _fields(module: Any, prefix: str) -> dict[str, Any]:
    found = {prefix: type(module).__name__}
    for field in dataclasses.fields(module) if dataclasses.is_dataclass(module) else ():
        value, name = getattr(module, field.name), f"{prefix}'s {field.name}"
        if field.name in ("parent", "name"):
            continue
        if hasattr(value, "apply"):
            found |= _fields(value, name)
        else:
            found[name] = json.loads(json.dumps(value, default=lambda x: getattr(x, "__name__", type(x).__name__)))
    return found


def _behaviour(setup: Setup) -> list[float]:
    """An optimizer is code, so it is known by what it does: its first steps on a miniature, and its rate later on."""
    stepper = setup.stepper
    trainable = trainable_part(stepper.objective, setup.model.params)
    start = jax.tree.map(lambda x: np.full([min(size, 2) for size in x.shape], 0.5, np.float32), trainable)

    def sizes(start: Any) -> jax.Array:
        def step(state: Any, scale: Any) -> tuple[Any, Any]:
            updates, state = ask(stepper.optimizer, jax.tree.map(lambda x: x * scale, start), state, start)
            return state, sum(abs(update).sum() for update in jax.tree.leaves(updates))

        return jax.lax.scan(step, stepper.optimizer.init(start), np.array([1, -3, 0.1, 2, 1, 1], np.float32))[1]

    rate = stepper.settings.learning_rate
    return [*jax.jit(sizes)(start).tolist(), *(float(rate(4**power)) for power in range(10) if callable(rate))]


def identity_of(setup: Setup, start_from: Any, vectors: Any) -> dict[str, Any]:
    tokenizer, validation = setup.model.tokenizer, setup.validation
    given = [] if start_from is None else [np.asarray(x).tobytes() for x in named_leaves(start_from.params).values()]
    if vectors is not None:
        with open(vectors, "rb") as file:
            given.append(hashlib.file_digest(file, "sha256").digest())
    return {
        "the training data": fingerprint(setup.data),
        "the model": type(setup.model.module).__name__,
        **setup.stepper.settings.to_dict(),
        **_fields(setup.model.module, "the model"),
        "the validation data": validation and fingerprint(validation.data),
        "the tokenizer": tokenizer and _digest(*(word.encode() for word in tokenizer.vocabulary)),
        "the starting weights": _digest(*given),
        _BEHAVIOUR: _behaviour(setup),
    }


def first_difference(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    """A setting that `then` lacks is no difference: it may come from a later version of fnets."""
    for name, old in then.items():
        new = now.get(name, old)
        if name == _BEHAVIOUR:
            if len(old) != len(new) or not np.allclose(old, new, rtol=1e-3, atol=0, equal_nan=True):
                return f"{name} differs"
        elif old != new:
            return f"{name} differs" if name in _DIGESTS else f"{name} was {old!r}, and is now {new!r}"
    return None


def check_processes_agree(identity: dict[str, Any]) -> None:
    difference = first_difference(json.loads(_cluster.from_first(json.dumps(identity).encode())), identity)
    if _cluster.any_process(difference is not None):
        found = f"Against process 0, {difference}" if difference else "Another process differs from process 0"
        raise ValueError(f"{found}. Give every process the same data, model and settings.")
