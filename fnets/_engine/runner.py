"""Running a function on shards: it is compiled for each shape, its sums are added up, and failed checks are raised."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnets._core import COMPILE_FULLY, COMPILE_LIGHTLY, COMPILE_QUICKLY, Checks, Jaxpr, run_checked, tracing_settings
from fnets._engine.devices import refuse_forked_process
from fnets._engine.gathering import sees_whole_batch
from fnets._engine.objective import check_outputs
from fnets._engine.packing import Shape, Shard, Shards
from fnets._engine.replicas import Replicas
from fnets._engine.requests import BULK_CHUNK
from fnets._engine.sums import add_up, is_rows
from fnets._engine.traits import Traits, traits_of
from fnets.runtime import Check, raise_failure

MOST_PREDICTION_SHAPES = 24
# A program is compiled lightly up to so many rows in a call, and so many weights outside tables.
_FEW_ROWS = 8192
_FEW_WEIGHTS = 4_000_000
# Light code runs up to half as fast. Past so many rows in all calls, that costs more than compiling it fully. Each call
# counts some rows more, for the work that it does whatever its size.
_FEW_ROWS_IN_ALL = 1_500_000
_FIXED_ROWS = 1000
_MOST_ROWS_OF_A_MATRIX = 4096  # More make it a table, of which a call reads little.


def weights_outside_tables(tree: Any) -> int:
    return sum(x.size for x in jax.tree.leaves(tree) if jnp.ndim(x) and len(x) <= _MOST_ROWS_OF_A_MATRIX)


def has_many_weights(tree: Any) -> bool:
    """Whether a model is large: whether it has millions of weights outside its tables."""
    return weights_outside_tables(tree) > _FEW_WEIGHTS


class ShardResult(NamedTuple):
    """What a function gives for one shard."""

    sums: Any  # They are added up over all shards.
    outputs: Any  # Arrays with an entry for each example, and Raggeds.
    checks: Checks
    jaxpr: Jaxpr


class Compiled:
    """A function for one shape, and what tracing it has found out. Of the first callers, only one compiles."""

    function: Any
    meanings: Sequence[Check]
    output_tree: Any
    traits: Traits

    def __init__(self) -> None:
        self._is_compiled = False
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        if self._is_compiled:
            return self.function(*arguments)
        with self._lock:
            result = self.function(*arguments)
            self._is_compiled = True
            return result


class Running:
    """A call that was started. `common` is on the devices, and the methods wait for the rest."""

    def __init__(self, program: Compiled, shards: Shards, replicas: Replicas, common: Any, own: list[Any]) -> None:
        self.program = program
        self.common = common
        self.is_distributed = replicas.is_distributed
        self._positions = shards.positions
        self._names = shards.names
        self._replicas = replicas
        self._own = own

    def raise_failure(self) -> None:
        for positions, table in zip(self._positions, self._replicas.each(self._own[0]), strict=True):
            examples = positions if self._names is None else self._names[positions]
            raise_failure(table, self.program.meanings, examples)

    def by_shard(self) -> list[tuple[Any, Any]]:
        """For each shard, the positions of its examples in the batch, and its outputs in NumPy arrays."""
        arrays = list(map(self._replicas.each, self._own[1:]))
        tree = self.program.output_tree
        return [(positions, tree.unflatten([x[n] for x in arrays])) for n, positions in enumerate(self._positions)]


class Runner:
    """`function(shared, shard)`, which gives a `ShardResult`, on some devices. Threads may share it.

    Args:
        finish: `finish(shared, sums, failed)` makes the common result of the sums over all shards, and of the number
            of failed checks. By default the result is the sums.
        donate: let the program overwrite `shared`.
        quickly: compile quickly rather than well, for a function that will run once.
        most_shapes: keep only so many of the programs that were used last.
    """

    def __init__(
        self,
        function: Callable[[Any, Shard], ShardResult],
        replicas: Replicas,
        *,
        finish: Callable[[Any, Any, jax.Array], Any] | None = None,
        donate: bool = False,
        quickly: bool = False,
        most_shapes: float = math.inf,
    ) -> None:
        self.replicas = replicas
        self._function = function
        self._finish = finish
        self._donate = donate
        self._quickly = quickly
        self._most_shapes = most_shapes
        self._programs: dict[Hashable, Compiled] = {}
        self._lock = threading.Lock()

    def start(self, shared: Any, shards: Shards, flags: Sequence[int] = (), *, calls: float = 1) -> Running:
        """Queue a call. `shared` is the same on all devices, as `Replicas.replicate` gives it.

        `calls` is how many such calls the caller plans or, if it has no plan, has made. It is not counted here, since
        code that is compiled another way may round another way, and a resumed run must give the same bits.
        """
        refuse_forked_process()
        shape, packed = shards.pack(flags)
        most_rows = max((padded_size.rows for padded_size in shards.padded_sizes), default=0)
        rows = most_rows * len(shards.positions)
        is_small = rows <= _FEW_ROWS and calls * (rows + _FIXED_ROWS) <= _FEW_ROWS_IN_ALL
        key = (shape, is_small, tracing_settings(), *((x.shape, x.dtype) for x in packed))
        packed = self.replicas.by_device(packed)
        with self._lock:
            program = self._programs.pop(key, None)
            if program is None:
                program = self._build(shape, self._options(shared, is_small))
            self._programs[key] = program  # The program that was used last comes last.
            if len(self._programs) > self._most_shapes:
                del self._programs[next(iter(self._programs))]  # JAX frees a program when its function goes.
        if most_rows > BULK_CHUNK and max(map(len, shards.positions)) == 1:
            self.replicas.check_memory(program.function, shared, packed)
        return Running(program, shards, self.replicas, *program(shared, packed))

    def _options(self, shared: Any, is_small: bool) -> dict[str, object]:
        """A small job gains less from better code than its user loses by waiting for it."""
        if self._quickly:
            return COMPILE_QUICKLY
        if is_small and not has_many_weights(shared):
            return COMPILE_LIGHTLY
        return COMPILE_FULLY

    def _build(self, shape: Shape, options: dict[str, object]) -> Compiled:
        program = Compiled()
        function = self._function
        finish = self._finish
        replicas = self.replicas
        found: Any = weakref.proxy(program)  # It holds the function, and must be freed without a collection.

        def on_shard(shared: Any, packed: list[jax.Array]) -> tuple[Any, list[jax.Array]]:
            result = function(shared, shape.unpack(packed))
            arrays, found.output_tree = jax.tree.flatten(result.outputs)
            found.meanings = result.checks.meanings
            found.traits = traits_of(result.jaxpr, replicas.platform)
            if found.traits.reads_refs and replicas.count > 1:
                raise ValueError(
                    "The function uses a jax.Ref from outside, which JAX cannot share among devices. Put its value "
                    "into the batch or among the frozen parameters, or use one device."
                )
            return result.sums, [result.checks.table, *arrays]

        def on_device(shared: Any, packed: list[jax.Array]) -> tuple[Any, list[jax.Array]]:
            sums, own = _over_microbatches(functools.partial(on_shard, shared), packed)
            if finish is None:
                return replicas.all_reduce(sums), own
            failed = own[0][..., 0].sum(dtype=jnp.int32)  # The first column of the checks' table flags failures.
            sums, failed = replicas.all_reduce((sums, failed))
            return finish(shared, sums, failed), own

        on_device.__name__ = getattr(function, "__name__", "run")  # Profiles and the compilation cache show it.
        program.function = replicas.compile(on_device, options, donate=self._donate)
        return program


def _over_microbatches(function: Callable[[Any], Any], packed: list[jax.Array]) -> tuple[Any, list[jax.Array]]:
    """Run a device's shards one after the other, so that only one shard's activations are in memory."""
    first = [x[0] for x in packed]
    if len(packed[0]) == 1:
        sums, own = function(first)
        return sums, [x[None] for x in own]
    function = jax.jit(function)
    like = jax.tree.leaves(jax.eval_shape(function, first)[0], is_leaf=is_rows)

    def add(totals: list[jax.Array], microbatch: list[jax.Array]) -> Any:
        sums, own = function(microbatch)
        dense = (leaf for leaf in jax.tree.leaves(sums, is_leaf=is_rows) if not is_rows(leaf))
        rows = jax.tree.map(lambda leaf: leaf if is_rows(leaf) else 0, sums, is_leaf=is_rows)
        return [total + leaf for total, leaf in zip(totals, dense, strict=True)], (rows, own)

    totals, (rows, own) = jax.lax.scan(add, [jnp.zeros_like(leaf) for leaf in like if not is_rows(leaf)], packed)
    return add_up(rows, lambda _: totals, lambda stacked: stacked), own


def for_each_example(function: Callable[[Any, Any], Any]) -> Callable[[Any, Shard], ShardResult]:
    """`function(params, batch)`, whose results have an entry for each example, as a `Runner` takes it."""

    def forward(params: Any, shard: Shard) -> ShardResult:
        outputs, checks, jaxpr = run_checked(
            lambda: check_outputs(function(params, shard.batch), shard.batch, "The result")
        )
        if sees_whole_batch(jaxpr):
            raise ValueError("whole_batch is for a loss. A prediction has no batch to depend on, so leave it out.")
        return ShardResult(None, outputs, checks, jaxpr)

    return forward
