"""What makes two runs the same run: a resumed one must match its checkpoints, and processes each other.

Nothing here may depend on the number of devices or on the versions of JAX and its neighbours.
"""

import hashlib
import json
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from fnets._artifacts._trees import plain_json
from fnets._engine import _cluster
from fnets._engine._updates import ask
from fnets._names import named_leaves
from fnets.data._dataset import fingerprint
from fnets.training._contract import fields_of
from fnets.training._setup import Setup
from fnets.training._step import Stepper, trainable_part

_UNSHOWN = {  # Keys whose values would tell a user nothing, and what messages call them.
    "data": "the training data",
    "validation": "the validation data",
    "tokenizer": "the tokenizer",
    "start": "the starting weights",
    "optimizer": "the optimizer or its learning rate",
}
REMEDIES = ("settings.learning_rate", "settings.schedule", "settings.warmup", "settings.clip", "optimizer")
"""What may change when a run that met a NaN resumes."""


def _digest(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def _behaviour(stepper: Stepper, params: Any) -> list[float]:
    """An optimizer is code, so it is known by what it does: its first steps on a miniature, and its rate later on."""
    trainable = trainable_part(stepper.objective, params)
    start = jax.tree.map(lambda x: np.full([min(size, 2) for size in x.shape], 0.5, np.float32), trainable)

    def sizes(start: Any) -> jax.Array:
        def step(state: Any, scale: Any) -> tuple[Any, Any]:
            updates, state = ask(stepper.optimizer, jax.tree.map(lambda x: x * scale, start), state, start)
            return state, sum(abs(update).sum() for update in jax.tree.leaves(updates))

        return jax.lax.scan(step, stepper.optimizer.init(start), np.array([1, -3, 0.1, 2, 1, 1], np.float32))[1]

    rate = stepper.settings.learning_rate
    return [*jax.jit(sizes)(start).tolist(), *(float(rate(4**power)) for power in range(10) if callable(rate))]


def identity_of(setup: Setup, params: Any, start_from: Any, vectors: Any) -> dict[str, Any]:
    """docs/format.md lists the keys. A path counts by its last part, so folders may move and machines may differ."""
    tokenizer, validation = setup.examples.tokenizer, setup.examples.validation
    given = [] if start_from is None else [np.asarray(x).tobytes() for x in named_leaves(start_from.params).values()]
    if vectors is not None:
        with open(vectors, "rb") as file:
            given.append(hashlib.file_digest(file, "sha256").digest())
    return {
        "data": fingerprint(setup.examples.given.data),
        "module": type(setup.module).__name__,
        **{f"settings.{name}": value for name, value in setup.stepper.settings.to_dict().items()},
        **{f"module.{name}": value for name, value in plain_json(fields_of(setup.module)).items()},
        "validation": validation and fingerprint(validation.data),
        "tokenizer": tokenizer and _digest(*(word.encode() for word in tokenizer.vocabulary)),
        "start": _digest(*given),
        "optimizer": _behaviour(setup.stepper, params),
    }


def _differ(key: str, old: Any, new: Any) -> bool:
    if key == "optimizer":
        return len(old) != len(new) or not np.allclose(old, new, rtol=1e-3, atol=0, equal_nan=True)
    return old != new


def first_difference(then: dict[str, Any], now: dict[str, Any], ignored: Collection[str] = ()) -> str | None:
    """A key that either lacks is no difference: the two may come from different versions of fnets."""
    for key, old in then.items():
        if key in now and key not in ignored and _differ(key, old, now[key]):
            if key in _UNSHOWN:
                return f"{_UNSHOWN[key]} differs"
            group, _, name = key.partition(".")
            thing = name if group == "settings" else f"the model's {name}" if name else "the model"
            return f"{thing} was {old!r}, and is now {now[key]!r}"
    return None


def check_processes_agree(identity: dict[str, Any]) -> None:
    difference = first_difference(json.loads(_cluster.from_first(json.dumps(identity).encode())), identity)
    if _cluster.any_process(difference is not None):
        found = f"Against process 0, {difference}" if difference else "Another process differs from process 0"
        raise ValueError(f"{found}. Give every process the same data, model and settings.")
