"""How a compiled program reaches a channel of the host: through ordered callbacks, behind a guard.

The guard is an identity primitive on all that leaves the program. Its rules for differentiation, batching and export
refuse, so the reason is given even when a function is transformed long after it was traced.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from fnets._channels._messages import MessageType
from fnets._channels._turns import Turns
from fnets._channels._waiting import HERE, Waitable

_SCALARS = (bool, int, float, complex)


def _refuse_gradient(*_: Any, channel: str) -> NoReturn:
    raise TypeError(
        f"Cannot differentiate a value sent on {channel}: no gradient comes back from the host, so it would silently "
        "be zero. Send jax.lax.stop_gradient(value), or make the channel inside the function that is differentiated."
    )


def _refuse_batching(*_: Any, channel: str) -> NoReturn:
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


_guard = Primitive("fnets_to_host")
_guard.multiple_results = True
_guard.def_impl(lambda *operands, channel: operands)
_guard.def_abstract_eval(lambda *operands, channel: operands)
ad.primitive_jvps[_guard] = _refuse_gradient
batching.fancy_primitive_batchers[_guard] = lambda axis, operands, dims, channel: (
    (_guard.bind(*operands, channel=channel), dims)
    if all(dim is None for dim in dims)
    else _refuse_batching(channel=channel)
)
partial_eval.custom_partial_eval_rules[_guard] = _refuse_splitting
mlir.register_lowering(_guard, _lower)


def call_host(function: Callable[[Any], Any], message: Any, result_type: Any, channel: str) -> Any:
    """Have the program call `function` with a NumPy copy of `message`, in order with its other uses of channels."""
    leaves, structure = jax.tree.flatten(message)
    texts = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, str | bytes)}
    for leaf in leaves:
        if not isinstance(leaf, (jax.Array, np.ndarray, np.generic, str, bytes, *_SCALARS)):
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
    operands = _guard.bind(jnp.zeros((), jnp.int32), *arrays, channel=channel)
    return io_callback(callback, result_type, *operands, ordered=True)


def select_on_host(
    perform: Callable[[list[Any]], tuple[int, Any, bool]], messages: list[Any], incoming: Any, channel: str
) -> tuple[jax.Array, Any, jax.Array]:
    """Have the program call `perform`, and return its index, its value (or else zeros) and its status as arrays."""
    wanted, structure = jax.tree.flatten(incoming)

    def callback(values: list[Any]) -> tuple[Any, list[np.ndarray], Any]:
        index, value, ok = perform(values)
        if value is None:
            return np.int32(index), [np.zeros(leaf.shape, leaf.dtype) for leaf in wanted], np.bool_(ok)
        return np.int32(index), _conform(value, wanted, structure, channel), np.bool_(ok)

    result_type = (jax.ShapeDtypeStruct((), np.int32), wanted, jax.ShapeDtypeStruct((), np.bool_))
    index, leaves, ok = call_host(callback, messages, result_type, channel)
    return index, jax.tree.unflatten(structure, leaves), ok


def _conform(value: Any, wanted: list[Any], structure: Any, channel: str) -> list[np.ndarray]:
    leaves, found = jax.tree.flatten(value)
    if found != structure:
        raise TypeError(f"The program expects {structure} from {channel}, and received {found}. Make like= match.")
    arrays = []
    for leaf, want in zip(leaves, wanted, strict=True):
        array = np.asarray(leaf)
        if type(leaf) in _SCALARS:
            MessageType(want.dtype, want.shape).check(leaf, channel)
        elif array.shape != want.shape or jax.dtypes.canonicalize_dtype(array.dtype) != want.dtype:
            raise TypeError(
                f"The program expects {want.dtype}{list(want.shape)} from {channel}, and received "
                f"{array.dtype}{list(array.shape)}. Send values of one type, and make like= match."
            )
        arrays.append(np.asarray(leaf, want.dtype))
    return arrays


def incoming_type(sources: Sequence[tuple[str, MessageType | None]], like: Any) -> Any:
    """The pytree of shapes and dtypes that the program receives from the named channels; None if there are none."""
    if not sources:
        return None
    if like is not None:
        return jax.tree.map(_type_of, like)
    types = set()
    for channel, declared in sources:
        if declared is None or declared.dtype is None or declared.shape is None or None in declared.shape:
            raise TypeError(
                f"Cannot receive from {channel} in a traced function: the type of its values is not known. Make the "
                "channel with dtype= and a full shape=, or pass like= with an example."
            )
        types.add(jax.ShapeDtypeStruct(declared.shape, jax.dtypes.canonicalize_dtype(declared.dtype)))
    if len(types) > 1:
        raise TypeError(
            f"Cannot select among {' and '.join(name for name, _ in sources)} in a traced function: the value "
            "received must have one type. Give the channels the same dtype= and shape=."
        )
    return types.pop()


def _type_of(example: Any) -> jax.ShapeDtypeStruct:
    example = example if hasattr(example, "dtype") else np.asarray(example)
    return jax.ShapeDtypeStruct(example.shape, jax.dtypes.canonicalize_dtype(example.dtype))


def with_dtype(message: Any, declared: MessageType | None) -> Any:
    """Give the message's Python numbers the channel's dtype, since they arrive as arrays."""
    if declared is None or declared.dtype is None:
        return message
    return jax.tree.map(lambda leaf: np.asarray(leaf, declared.dtype) if type(leaf) in _SCALARS else leaf, message)


def refuse_self_rendezvous(turns: Turns, channel: Waitable, sends: bool) -> None:
    """Raise if two routines of one traced function stand at the two ends of an unbuffered channel of the host."""
    turns.host_uses.setdefault((channel, sends), set()).add(HERE.routine)
    if turns.host_uses.get((channel, not sends), set()) - {HERE.routine}:
        raise RuntimeError(
            f"deadlock: two routines of a traced function would meet on {channel._name}, which belongs to the host, "
            "but the compiled program uses the host's channels one step at a time. Make it inside the function."
        )
