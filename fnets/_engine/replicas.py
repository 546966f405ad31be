"""One function on each of several devices, in one process or several: `pmap`, or plain `jit` when there is one.

What is the same on every device has no device axis. It is an array with a copy on each, and stays there between calls.
"""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnets._core import RUN_ON_ONE_CORE, SharedJit, unstable
from fnets._engine.devices import is_distributed, local_places, refuse_forked_process
from fnets._engine.gathering import across
from fnets._engine.sums import add_up, is_rows
from fnets.ops import tuned_for
from fnets.runtime import first_line, usable_cores, usable_memory

_AXIS = "places"
_SMALL_SUM = 1 << 18  # Entries, over all devices.
LOST_CONTACT = (
    "Lost contact with another process of this run. Start all of them again; with checkpoints, the run resumes."
)
_SIGNS_OF_A_LOST_PEER = re.compile(
    "connection (reset|closed|refused)|broken pipe|socket (unexpectedly )?closed|remote process exited|heartbeat",
    re.IGNORECASE,
)
# For each array that `Replicas.hand_out` gave and that is still alive, by its id: its copies on the other devices.
_other_copies: dict[int, list[jax.Array]] = {}


def explain_failure(error: Exception) -> None:
    """If XLA's error means that memory ran out or that another process has died, raise one that says so."""
    if re.match("RESOURCE_EXHAUSTED|[A-Z_]+: .*Out of memory", str(error)):
        raise MemoryError(f"{first_line(error)}. Give shorter inputs or smaller batches, or more memory.") from error
    if (
        jax.distributed.is_initialized()
        and re.match("[A-Z_]+: ", str(error))
        and _SIGNS_OF_A_LOST_PEER.search(str(error))
    ):
        raise ConnectionError(f"{LOST_CONTACT} JAX says: {first_line(error)}.") from error


@contextlib.contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        yield
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        explain_failure(error)
        raise


@contextlib.contextmanager
def computing_on(places: Sequence[Any]) -> Iterator[None]:
    """New arrays go to this process's first device among `places`, and failures of the devices are explained."""
    with jax.default_device(local_places(places)[0]), explaining_failures():
        yield


def _gather_at_once(arrays: list[jax.Array]) -> list[jax.Array]:
    """Each array with a first axis of devices. All that have 32 bits go in one exchange."""
    words = [lax.bitcast_convert_type(x, np.int32).ravel() for x in arrays if x.dtype.itemsize == 4]
    parts = []
    if words:
        joined = lax.all_gather(jnp.concatenate(words), _AXIS)
        parts = jnp.split(joined, np.cumsum([x.size for x in words[:-1]]), axis=1)
    gathered = []
    for x in arrays:
        if x.dtype.itemsize == 4:
            flat = lax.bitcast_convert_type(parts.pop(0), x.dtype)
            gathered.append(flat.reshape(lax.axis_size(_AXIS), *x.shape))
        else:
            gathered.append(lax.all_gather(x, _AXIS))
    return gathered


class Replicas:
    """The devices of a run, which may belong to several processes. Each process handles its own."""

    def __init__(self, places: Sequence[Any]) -> None:
        if not isinstance(places, list | tuple) or not places or not all(isinstance(p, jax.Device) for p in places):
            raise TypeError(
                f"'places' must be a list of devices, but got {places!r}. Use fnets.parallel.get_places(count)."
            )
        if len(set(places)) < len(places) or len({place.platform for place in places}) > 1:
            raise ValueError(
                "'places' must be different devices of one platform. Use fnets.parallel.get_places(count)."
            )
        self.places = tuple(places)
        self.count = len(places)
        self.platform = places[0].platform
        self.local = local_places(places)
        self.mine = list(map(places.index, self.local))
        self.is_distributed = is_distributed(places)
        mesh = jax.sharding.Mesh(np.array(self.local), (_AXIS,))
        self._replicated = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
        self._split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(_AXIS))

    def compile(
        self, function: Callable[[Any, Any], Any], cpu_options: dict[str, object], *, donate: bool = False
    ) -> Any:
        """Compile `function(shared, own)`, which returns what is common to the devices and what is each one's own."""
        axis = _AXIS if self.count > 1 else None

        @functools.wraps(function)
        def on_one_device(shared: Any, own: Any) -> Any:
            with tuned_for(self.platform), across(axis):
                common, own = function(shared, own)
            if self.is_distributed:
                own = _gather_at_once(own)
            return common, own

        donated = (0,) if donate else ()
        on_cpu = self.platform == "cpu"
        options = cpu_options if on_cpu else {}
        if self.count == 1:
            return SharedJit(on_one_device, self.places, options, donate_argnums=donated)
        # `own` is nested, or jax 0.10 takes the two axes for those of the leaves whenever there are just two leaves.
        pmap = functools.partial(
            jax.pmap, lambda shared, own: on_one_device(shared, *own), _AXIS, in_axes=(None, (0,)), devices=self.places
        )
        if self.is_distributed:
            mapped = pmap(out_axes=None, donate_argnums=donated)
            return lambda shared, own: jax.block_until_ready(mapped(shared, (own,)))  # One collective at a time.
        mapped = pmap(out_axes=(None, 0))
        if on_cpu and 2 * self.count > usable_cores():
            options = options | RUN_ON_ONE_CORE
        return SharedJit(  # `pmap` itself takes no compiler options.
            functools.wraps(function)(lambda shared, own: mapped(shared, (own,))),
            self.places,
            options,
            in_shardings=(self._replicated, self._split),
            out_shardings=(self._replicated, self._split),
            donate_argnums=donated,
        )

    def check_memory(self, compiled: Any, *arguments: Any) -> None:
        """Refuse a call that the machine cannot hold. Linux would grant the memory, and kill the process later."""
        if self.count == 1 and self.platform == "cpu":
            needed = compiled.compile(*arguments).memory_analysis().temp_size_in_bytes
            usable = usable_memory()
            if needed > usable:
                raise MemoryError(
                    f"An input this long needs {needed / 1e9:,.1f} GB with this model, and there are "
                    f"{usable / 1e9:,.1f}. Cut it, or split it into parts."
                )

    def by_device(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Arrays with a first axis of this process's shards, as a compiled function takes its `own`."""
        if self.count == 1:
            return arrays
        return [x.reshape(len(self.local), -1, *x.shape[1:]) for x in arrays]

    def each(self, x: jax.Array) -> np.ndarray:
        """One of a compiled function's own results, with a first axis of all the shards."""
        array = np.asarray(x)
        if self.count == 1:
            return array
        return array.reshape(x.shape[0] * x.shape[1], *x.shape[2:])

    def holds(self, array: jax.Array) -> bool:
        """Whether the array is where `replicate` would put it."""
        return self.count == 1 and array.devices() == {self.local[0]}

    def replicate(self, tree: Any) -> Any:
        """The tree with a copy on each device. What `hand_out` gave is there already."""
        refuse_forked_process()
        if self.count == 1:
            return jax.device_put(tree, self.places[0])

        def with_copies(x: Any) -> Any:
            if id(x) not in _other_copies:
                return x
            copies = [x, *_other_copies[id(x)]]
            if any(copy.is_deleted() for copy in copies) or [copy.device for copy in copies] != self.local:
                return x
            return jax.make_array_from_single_device_arrays(x.shape, self._replicated, copies)

        return jax.device_put(jax.tree.map(with_copies, tree), self._replicated)

    def first(self, tree: Any) -> Any:
        """The first device's copy of what is the same on all."""
        if self.count == 1:
            return tree
        return jax.tree.map(lambda x: x.addressable_data(0), tree)

    def hand_out(self, tree: Any) -> Any:
        """`first`, for users' code, which cannot mix sets of devices. The other copies live as long as the first."""

        def first_copy(x: jax.Array) -> jax.Array:
            first, *others = (shard.data for shard in x.addressable_shards)
            _other_copies[id(first)] = others
            weakref.finalize(first, _other_copies.pop, id(first), None)
            return first

        if self.count == 1:
            return tree
        return jax.tree.map(first_copy, tree)

    def greatest(self, numbers: Sequence[int]) -> list[int]:
        """The greatest of each number over all processes."""
        if not self.is_distributed or not numbers:
            return list(numbers)
        return unstable.multihost_utils.process_allgather(np.array(numbers, np.int32)).max(0).tolist()

    def all_reduce(self, tree: Any) -> Any:
        """Inside a compiled function: add up over the devices. Of a table's gradient, only the touched rows travel."""
        if self.count == 1:
            return tree
        if not self.is_distributed:
            return add_up(tree, lambda arrays: lax.psum(arrays, _AXIS), lambda array: lax.all_gather(array, _AXIS))
        # Between processes, each exchange costs milliseconds. So the small sums travel with the rows.
        parts = jax.tree.leaves(tree, is_leaf=is_rows)
        travelling = jax.tree.leaves([x for x in parts if is_rows(x) or x.size * self.count <= _SMALL_SUM])
        gathered = dict(zip(map(id, travelling), _gather_at_once(travelling), strict=True))

        def add(arrays: list[jax.Array]) -> list[jax.Array]:
            large = iter(lax.psum([x for x in arrays if id(x) not in gathered], _AXIS))
            return [gathered[id(x)].sum(0, dtype=x.dtype) if id(x) in gathered else next(large) for x in arrays]

        return add_up(tree, add, lambda array: gathered[id(array)])
