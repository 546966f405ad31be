"""A run's identity: the settings and digests that must agree for it to resume, and among its processes.

Nothing in it may depend on the number of devices, or on the versions of JAX and its neighbours.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from fnets._engine import from_process, in_any_process

# Keys whose values would tell a user nothing, and what messages call them.
_DIGESTS = {
    "data": "the training data differs",
    "validation": "the validation data differs",
    "start": "the starting weights differ",
}
_DIGEST_LENGTH = 64


def _describe_difference(key: str, old: Any, new: Any) -> str:
    if key in _DIGESTS:
        return _DIGESTS[key]
    group, _, name = key.partition(".")
    if key == "module":
        thing = "the model"
    elif group == "module":
        thing = f"the model's {name}"
    else:
        thing = name or key
    if any(isinstance(value, str) and len(value) == _DIGEST_LENGTH for value in (old, new)):
        return f"the {thing} differs"
    return f"{thing} was {old!r}, and is now {new!r}"


def identity_difference(then: Mapping[str, Any], now: Mapping[str, Any], ignored: Collection[str] = ()) -> str | None:
    """The first difference, in words. Only shared keys count, since another version of fnets may have other keys."""
    for key, old in then.items():
        if key in now and key not in ignored and old != now[key]:
            return _describe_difference(key, old, now[key])
    return None


def from_first_process(value: Any) -> Any:
    """Process 0's value, which JSON must be able to hold, in every process."""
    return json.loads(from_process(0, json.dumps(value).encode()))


def refuse_if_any_process_differs(difference: str | None) -> None:
    """`difference` says how this process differs from process 0."""
    if in_any_process(difference is not None):
        if difference:
            found = f"Against process 0, {difference}"
        else:
            found = "Another process differs from process 0"
        raise ValueError(f"{found}. Give every process the same data, model and settings.")


def check_processes_agree(identity: dict[str, Any]) -> None:
    refuse_if_any_process_differs(identity_difference(from_first_process(identity), identity))
