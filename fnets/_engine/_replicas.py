"""Running one function on each of several devices: `pmap`, or plain `jit` when there is one. Hides the device axis."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils

from fnets._engine._gradients import add_up
from fnets._engine._places import usable_cores
from fnets.ops._tuning import tuned_for

_AXIS = "places"
# With no core to spare, handing kernels or parts of them to other threads only makes the devices wait for each other.
_ON_ONE_CORE = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}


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
        self.places = list(places)
        self.count = len(places)
        self.mine = [number for number, place in enumerate(places) if place.process_index == jax.process_index()]
        self.is_distributed = len(self.mine) < self.count
        mesh = jax.sharding.Mesh(np.array([places[number] for number in self.mine]), (_AXIS,))
        self._sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(_AXIS))

    # On the host.

    def compile(self, function: Callable[[Any, Any], Any], *, donate: bool = False) -> Callable[[Any, Any], Any]:
        """Compile `function(shared, own)`. Call it with the results of `replicate` and with one entry of `own` for
        each local device; `donate` lets it overwrite `shared`."""

        def on_one_device(shared: Any, own: Any) -> Any:
            with tuned_for(self.places[0].platform):
                return function(shared, own if self.count > 1 else jax.tree.map(lambda x: x[0], own))

        on_one_device.__name__ = function.__name__
        donated = (0,) if donate else ()
        if self.count == 1:
            return jax.jit(on_one_device, donate_argnums=donated)
        if self.is_distributed:
            mapped = jax.pmap(on_one_device, _AXIS, devices=self.places, donate_argnums=donated)
            return lambda shared, own: jax.block_until_ready(mapped(shared, own))  # One collective at a time.
        crowded = self.places[0].platform == "cpu" and 2 * self.count > usable_cores()
        return jax.jit(  # `pmap` itself takes no compiler options.
            jax.pmap(on_one_device, _AXIS, devices=self.places),
            in_shardings=self._sharding,
            out_shardings=self._sharding,
            donate_argnums=donated,
            compiler_options=_ON_ONE_CORE if crowded else None,
        )

    def replicate(self, tree: Any) -> Any:
        if self.count == 1:
            return jax.device_put(tree, self.places[0])
        devices = [self.places[number] for number in self.mine]

        def copies(x: Any) -> jax.Array:
            parts = jax.device_put([(x if isinstance(x, jax.Array) else np.asarray(x))[None]] * len(devices), devices)
            return jax.make_array_from_single_device_arrays((len(devices), *np.shape(x)), self._sharding, parts)

        return jax.tree.map(copies, tree)

    def first(self, tree: Any) -> Any:
        """One copy of values that are the same everywhere, as NumPy arrays that may share the device's memory."""
        if self.count == 1:
            return jax.tree.map(np.asarray, tree)
        return jax.tree.map(lambda x: np.asarray(x.addressable_shards[0].data).reshape(x.shape[1:]), tree)

    def each(self, tree: Any) -> Any:
        """What `publish` returned, as NumPy arrays with one entry for each device."""
        if self.is_distributed:
            return self.first(tree)
        return jax.tree.map(lambda x: np.asarray(x)[None] if self.count == 1 else np.asarray(x), tree)

    def greatest(self, numbers: Sequence[int]) -> list[int]:
        """The greatest of each number over all processes."""
        if not self.is_distributed or not numbers:
            return list(numbers)
        return multihost_utils.process_allgather(np.array(numbers, np.int32)).max(0).tolist()

    # Inside the compiled function.

    def own_key(self, key: jax.Array) -> jax.Array:
        return key if self.count == 1 else jax.random.fold_in(key, lax.axis_index(_AXIS))

    def all_reduce(self, tree: Any) -> Any:
        """Add up over the devices. Of a table's gradient, only the touched rows travel."""
        if self.count == 1:
            return tree
        return add_up(tree, lambda arrays: lax.psum(arrays, _AXIS), lambda array: lax.all_gather(array, _AXIS))

    def publish(self, tree: Any) -> Any:
        """Make each device's own result readable by `each`, in every process."""
        return lax.all_gather(tree, _AXIS) if self.is_distributed else tree
