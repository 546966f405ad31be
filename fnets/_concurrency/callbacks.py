"""How a compiled program reaches a channel of the host: through ordered callbacks, behind a guard.

This needs JAX's unstable names, and so is imported only under a trace.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from fnets._concurrency.messages import SCALARS, conform, expect_whole
from fnets._concurrency.tracing import Turns
from fnets._concurrency.waiting import HERE, Waitable
from fnets._core import unstable


def _refuse_gradient(*_: Any, channel: str) -> NoReturn:
    raise TypeError(
        f"Cannot differentiate a value sent on {channel}: no gradient comes back from the host, so it would silently "
        "be zero. Send jax.lax.stop_gradient(value), or make the channel inside the function that is differentiated."
    )


def _batch(axis: object, operands: Sequence[Any], dims: Sequence[int | None], *, channel: str) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return _guard().bind(*operands, channel=channel), dims
    raise TypeError(
        f"Cannot send on {channel} under vmap: the batch's values have no order. Send the whole batch outside the "
        "vmap, or use jax.lax.map."
    )


def _refuse_splitting(*_: Any, channel: str) -> NoReturn:
    raise TypeError(
        f"Cannot use {channel} in a loop that is differentiated: JAX would drop the call, or move it out "
        "of the loop. Receive before it and send after it, or take the gradient inside its body."
    )


def _lower(context: Any, *operands: Any, channel: str) -> Sequence[Any]:
    if context.module_context.lowering_parameters.for_export:
        raise TypeError(
            f"Cannot export a function that uses {channel}: that channel lives on the host, in this process. Pass its "
            "values as arguments and results, or make the channel inside the function."
        )
    return operands


@functools.cache
def _guard() -> Any:
    """An identity on all that leaves the program, whose rules for differentiation, batching and export refuse.

    So the reason is given even when a function is transformed long after it was traced.
    """
    guard = unstable.Primitive("fnets_to_host")
    guard.multiple_results = True
    guard.def_impl(lambda *operands, channel: operands)
    guard.def_abstract_eval(lambda *operands, channel: operands)
    unstable.ad.primitive_jvps[guard] = _refuse_gradient
    unstable.batching.fancy_primitive_batchers[guard] = _batch
    unstable.partial_eval.custom_partial_eval_rules[guard] = _refuse_splitting
    unstable.mlir.register_lowering(guard, _lower)
    return guard


def call_host(function: Callable[[Any], Any], message: Any, result_type: Any, channel: str) -> Any:
    """Have the program call `function` with a NumPy copy of `message`, in order with its other uses of channels."""
    leaves, structure = jax.tree.flatten(message)
    texts = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, str | bytes)}
    for leaf in leaves:
        if not isinstance(leaf, (jax.Array, np.ndarray, np.generic, str, bytes, *SCALARS)):
            raise TypeError(
                f"Cannot send a {type(leaf).__name__} on {channel} from a traced function: a tracer inside it would "
                "reach the host without a value. Send arrays, Raggeds, strings or pytrees of them."
            )
    arrays = [jnp.asarray(0 if index in texts else leaf) for index, leaf in enumerate(leaves)]

    def callback(_: Any, *operands: Any) -> Any:
        # The operands may be views of buffers that the program goes on to overwrite.
        copies = [texts[index] if index in texts else np.array(operand) for index, operand in enumerate(operands)]
        return function(jax.tree.unflatten(structure, copies))

    # The first operand gives the guard something to hold when nothing is sent.
    operands = _guard().bind(jnp.zeros((), jnp.int32), *arrays, channel=channel)
    return unstable.io_callback(callback, result_type, *operands, ordered=True)


def select_on_host(
    perform: Callable[[list[Any]], tuple[int, Any, bool]], messages: list[Any], incoming: Any, channel: str
) -> tuple[jax.Array, Any, jax.Array]:
    """Have the program call `perform`, and return its index, its value (or else zeros) and its status as arrays."""
    wanted, structure = jax.tree.flatten(incoming)

    for message in messages:
        expect_whole(message, channel)

    def callback(values: list[Any]) -> tuple[Any, list[np.ndarray], Any]:
        index, value, ok = perform(values)
        if value is None:
            return np.int32(index), [np.zeros(leaf.shape, leaf.dtype) for leaf in wanted], np.bool_(ok)
        return np.int32(index), conform(value, wanted, structure, channel), np.bool_(ok)

    result_type = (jax.ShapeDtypeStruct((), np.int32), wanted, jax.ShapeDtypeStruct((), np.bool_))
    index, leaves, ok = call_host(callback, messages, result_type, channel)
    return index, jax.tree.unflatten(structure, leaves), ok


def refuse_self_rendezvous(turns: Turns, channel: Waitable, name: str, sends: bool) -> None:
    """Raise if two routines of one traced function stand at the two ends of an unbuffered channel of the host."""
    turns.host_uses.setdefault((channel, sends), set()).add(HERE.routine)
    if turns.host_uses.get((channel, not sends), set()) - {HERE.routine}:
        raise RuntimeError(
            f"deadlock: two routines of a traced function would meet on {name}, which belongs to the host, "
            "but the compiled program uses the host's channels one step at a time. Make it inside the function."
        )
