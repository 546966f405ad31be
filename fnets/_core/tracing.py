"""Reading a traced function, and how an operator deep inside one reaches the engine that differentiates it.

`lookup` lets the engine differentiate with respect to a table's touched rows alone, and `name_value` with respect to an
intermediate value. Within a user's own `jit`, `scan` or `vmap` the engine is out of reach, and both do without it.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from fnets._core.arrays import take_rows
from fnets._core.compat import Equation, Jaxpr, inner_jaxprs, trace_state

Result = TypeVar("Result")
_MARK = "fnets "


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Every equation, those inside calls and loops included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def has_short_floats(jaxpr: Jaxpr) -> bool:
    """Whether any value is a float of under 32 bits."""
    dtypes = {getattr(result.aval, "dtype", bool) for equation in equations(jaxpr) for result in equation.outvars}
    return any(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 for dtype in dtypes)  # type: ignore[union-attr]


def mark(x: jax.Array, note: str) -> jax.Array:
    """`x`, through an equation that computes nothing and carries this note."""
    return checkpoint_name(x, _MARK + note)


def note_of(equation: Equation) -> str:
    """The note of an equation that `mark` made, or else the empty string."""
    if equation.primitive.name != "name":
        return ""
    name = equation.params["name"]
    if isinstance(name, str) and name.startswith(_MARK):
        return name.removeprefix(_MARK)
    return ""


class _Listener(NamedTuple):
    trace: object
    on_lookup: Callable[[jax.Array, jax.Array, bool], jax.Array | None]
    on_name: Callable[[Any, str], Any]


_listener: contextvars.ContextVar[_Listener | None] = contextvars.ContextVar("fnets_listener", default=None)


@contextlib.contextmanager
def listening(on_lookup: Callable[..., jax.Array | None], on_name: Callable[[Any, str], Any]) -> Iterator[None]:
    """Within the block and the current trace, let these functions answer `lookup` and `name_value`."""
    token = _listener.set(_Listener(trace_state(), on_lookup, on_name))
    try:
        yield
    finally:
        _listener.reset(token)


def _reachable() -> _Listener | None:
    listener = _listener.get()
    if listener is not None and listener.trace == trace_state():
        return listener
    return None


def read_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, in which an id of -1 stands for the first id."""
    return take_rows(table, jnp.where(ids < 0, jnp.maximum(ids[:1], 0), ids))


def lookup(table: jax.Array, ids: jax.Array, *, distinct: bool) -> jax.Array:
    """`read_rows`, in which an id of -1 touches no row. `distinct` promises that no other id repeats."""
    listener = _reachable()
    if listener:
        rows = listener.on_lookup(table, ids, distinct)
        if rows is not None:
            return rows
    return read_rows(table, ids)


def name_value(x: Any, name: str) -> Any:
    listener = _reachable()
    if listener:
        return listener.on_name(x, name)
    return x


def is_listened_to() -> bool:
    """Whether the engine is tracing this very code, in order to differentiate it."""
    return _reachable() is not None


def when_traced(function: Callable[..., Result], *arguments: Any) -> Result:
    """What `function` returns, such as a jaxpr, when its arguments are traced. Nothing is computed."""
    found = []
    jax.eval_shape(lambda *traced: found.append(function(*traced)), *arguments)
    return found[0]
