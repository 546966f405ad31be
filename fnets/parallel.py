"""Data parallelism: split a batch by work, run each shard on a device under `pmap`, and all-reduce the gradients.

N devices give what one device gives, for any batch size, and no result has a device axis.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fnets._backward import Gradients, gradient_function
from fnets._engine._places import get_places, keep_memory
from fnets._engine._replicas import Replicas
from fnets._engine._sharded import Forward

__all__ = ["Gradients", "get_places", "keep_memory", "parallel_apply", "parallel_do"]


def parallel_do(
    loss: Callable[..., Any],
    places: Sequence[Any],
    *,
    has_aux: bool = False,
    wrt: str | Iterable[str] = (),
    frozen: str | Iterable[str] = (),
) -> Callable[..., Gradients]:
    """`fnets.backward` on several devices, with the same arguments and the same result.

    Each device gets about the same number of tokens, and its own random key. An example's loss must not depend on
    its batch mates. With several processes, each calls the function with the same batch.

    Args:
        places: the result of `get_places`.
    """
    return gradient_function(loss, Replicas(places), has_aux, wrt, frozen)


def parallel_apply(function: Callable[[Any, Any], Any], places: Sequence[Any]) -> Callable[[Any, Any], Any]:
    """The forward pass alone: `function(params, batch)`, compiled and split among devices.

    The function returns a pytree of arrays with an entry for each example, and of Raggeds. They come back on the
    host, in input order.
    """
    forward = Forward(function, Replicas(places))

    def run(params: Any, batch: Any) -> Any:
        shards = forward.split(batch)
        return forward.collect(forward(forward.replicas.replicate(params), shards), shards)

    return run
