"""How an operator deep in a user's function reaches the engine that traces it.

JAX clamps a bad index in silence, and a traced value cannot raise. So `refuse` raises at once on concrete values, and
otherwise leaves a report, which the engine returns from the compiled function and raises on the host. `lookup` lets
the engine differentiate with respect to a table's touched rows alone, and `name_value` with respect to an intermediate
value. Within a user's own `jit`, `scan` or `vmap` the engine is out of reach, and all three do without it.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from fnets._shapes import is_traced, take_rows

OnLookup = Callable[[jax.Array, jax.Array, bool], jax.Array | None]
OnName = Callable[[Any, str], Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Verdict:
    """The outcome of one check: whether it failed, and the numbers that fill the fields of its message."""

    failed: Any
    numbers: dict[str, Any]
    message: str = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass
class Watch:
    """What one trace of a user's function has told the engine."""

    trace: Any
    on_lookup: OnLookup | None
    on_name: OnName | None
    reports: list[Verdict] = dataclasses.field(default_factory=list)


_watch: contextvars.ContextVar[Watch | None] = contextvars.ContextVar("fnets_watch", default=None)


@contextlib.contextmanager
def watching(on_lookup: OnLookup | None = None, on_name: OnName | None = None) -> Iterator[Watch]:
    watch = Watch(get_opaque_trace_state(), on_lookup, on_name)
    token = _watch.set(watch)
    try:
        yield watch
    finally:
        _watch.reset(token)


def _reachable() -> Watch | None:
    watch = _watch.get()
    return watch if watch is not None and watch.trace == get_opaque_trace_state() else None


def _fill(message: str, numbers: dict[str, Any]) -> str:
    for name, number in numbers.items():  # Not str.format: a layer's name may hold braces.
        message = message.replace("{" + name + "}", str(int(number)))
    return message


def refuse(bad: Any, message: str, numbers: Callable[[Any], dict[str, Any]]) -> None:
    """Raise ValueError if any of `bad[n]` is true. `numbers(first such position)` fills the message's `{fields}`."""
    if bad.shape[0] == 0:
        return
    if not is_traced(bad):
        if np.any(bad := np.asarray(bad)):
            with jax.ensure_compile_time_eval():
                raise ValueError(_fill(message, numbers(int(bad.argmax()))))
    elif watch := _reachable():
        first = jnp.min(jnp.where(bad, jnp.arange(bad.shape[0], dtype=jnp.int32), bad.shape[0]))
        found = {name: jnp.asarray(n).astype(jnp.int32) for name, n in numbers(first).items()}
        watch.reports.append(Verdict(first < bad.shape[0], found, message))


def raise_reports(reports: Sequence[Verdict], examples: np.ndarray | None = None) -> None:
    """Raise the first failed check. Reports have the leading axes of `examples[..., slot]`, which numbers the slots."""
    for report in reports:
        for shard in np.argwhere(np.asarray(report.failed)):
            numbers = {name: np.asarray(n)[tuple(shard)] for name, n in report.numbers.items()}
            if examples is not None and "sequence" in numbers:
                numbers["sequence"] = examples[tuple(shard)].take(numbers["sequence"], mode="clip")
                if numbers["sequence"] < 0:  # A spare slot. Real ones come first, so none of those failed.
                    continue
            raise ValueError(_fill(report.message, numbers))


def read_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, in which an id of -1 stands for the first id."""
    return take_rows(table, jnp.where(ids < 0, jnp.maximum(ids[:1], 0), ids))


def lookup(table: jax.Array, ids: jax.Array, *, distinct: bool) -> jax.Array:
    """`read_rows`, in which an id of -1 touches no row. `distinct` promises that no other id repeats."""
    watch = _reachable()
    rows = watch.on_lookup(table, ids, distinct) if watch and watch.on_lookup else None
    return read_rows(table, ids) if rows is None else rows


def name_value(x: Any, name: str) -> Any:
    watch = _reachable()
    return watch.on_name(x, name) if watch and watch.on_name else x
