"""Running a forward function over any number of sequences of any length, from any number of threads."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from fnets._engine._replicas import Replicas
from fnets._engine._sharded import check_outputs
from fnets._inference._checks import raise_checks, run_checked
from fnets._inference._compiled import Compiled, Shelf, jit_for
from fnets._inference._ladder import Chunk, Fixed, Shape, plan, request_shapes, rung, shared_shape
from fnets._inputs import as_integers
from fnets._ragged import Ragged, is_ragged, select_sequences
from fnets._shapes import offsets_of

_ONLY_AN_ARRAY = jax.tree.structure(0)


def _concatenate(counts: list[int], *parts: Any) -> Any:
    """The first `counts[i]` sequences of each part, end to end."""
    if not is_ragged(parts[0]):
        return np.concatenate([part[:count] for part, count in zip(parts, counts, strict=True)])
    selected = (select_sequences(part, np.arange(count)) for part, count in zip(parts, counts, strict=True))
    values, levels = zip(*selected, strict=True)
    offsets = (offsets_of(np.concatenate([np.diff(o) for o in level])) for level in zip(*levels, strict=True))
    return Ragged.from_offsets(np.concatenate(values), *offsets)


def _as_ids(ids: Ragged) -> Ragged:
    values = ids.values[: ids.offsets[-1][-1]]
    if values.ndim > 1 or (len(values) and values.dtype.kind not in "iu"):
        raise TypeError(f"A model takes one whole number for each token, but got {ids!r}. Pass ids.")
    return Ragged(np.asarray(as_integers(values, "The ids")) if len(values) else np.zeros(0, np.int32), ids.offsets)


class Scorer:
    """`forward(weights, ids)`, compiled for these devices. It returns arrays or Raggeds, an entry for each sequence.

    Input with a chunk for each device runs on all, and on a CPU on all that this process has. Less runs on the first.
    """

    def __init__(
        self,
        forward: Callable[[Any, Ragged], Any],
        places: Sequence[Any],
        fixed: Fixed = Fixed(),  # noqa: B008
        *,
        quickly: bool = False,
    ) -> None:
        self.forward, self.places, self.fixed = forward, list(places), fixed
        self._quickly, self._shelf, self._lock = quickly, Shelf(), threading.Lock()

    @functools.cached_property
    def place(self) -> Any:
        """This process's first device."""
        return next(place for place in self.places if place.process_index == jax.process_index())

    @functools.cached_property
    def _everywhere(self) -> Replicas:
        replicas = Replicas(self.places)
        if self.place.platform != "cpu" or replicas.is_distributed:
            return replicas
        return Replicas(jax.local_devices(backend="cpu"))

    def _build(self, key: tuple[Shape, bool]) -> Compiled:
        (shape, everywhere), compiled, forward = key, Compiled(), self.forward
        replicas = self._everywhere if everywhere else None

        def score(weights: Any, packed: Any) -> Any:
            ids = shape.unpack(packed)
            outputs, table, compiled.checks = run_checked(forward, weights, ids)
            arrays, compiled.outputs = jax.tree.flatten(check_outputs(outputs, ids, "The result"))
            return replicas.publish([table, *arrays]) if replicas else [table, *arrays]

        compiled.function = replicas.compile(score) if replicas else jit_for(self.place, score, quickly=self._quickly)
        return compiled

    def _placed(self, weights: Any, copies: dict[bool, Any], everywhere: bool) -> Any:
        if everywhere not in copies:
            with self._lock:
                if everywhere not in copies:
                    copies[everywhere] = (
                        self._everywhere.replicate(weights) if everywhere else jax.device_put(weights, self.place)
                    )
        return copies[everywhere]

    def _bulk(self, weights: Any, ids: Ragged, cuts: list[range], shape: Shape, copies: Any) -> Iterator[Any]:
        """Start a chunk on each device, and give what is needed to collect them."""
        replicas = self._everywhere
        everywhere = replicas.count > 1
        for first in range(0, len(cuts), replicas.count):
            own = (cuts[first : first + replicas.count] + [range(0)] * replicas.count)[: replicas.count]
            chunks = [Chunk.cut(ids, own[device], shape.distinct) for device in replicas.mine]
            (distinct,) = replicas.greatest([max(len(chunk.distinct) for chunk in chunks)])
            if distinct > shape.distinct:
                shape = shape._replace(distinct=rung(distinct, 1))
            compiled = self._shelf.get((shape, everywhere), self._build)
            packed = np.stack([chunk.pack(shape) for chunk in chunks])
            yield (
                own,
                compiled,
                compiled(self._placed(weights, copies, everywhere), packed if everywhere else packed[0]),
            )

    def _start(self, weights: Any, ids: Ragged, cut: range, shape: Shape, copies: Any) -> tuple[Compiled, Any]:
        compiled, packed = self._shelf.get((shape, False), self._build), Chunk.cut(ids, cut, shape.distinct).pack(shape)
        return compiled, compiled(self._placed(weights, copies, False), packed)

    def _collect(self, cuts: list[range], compiled: Compiled, result: Any) -> Iterator[tuple[range, Any]]:
        stacked = self._everywhere.each(result) if len(cuts) > 1 else [np.asarray(array)[None] for array in result]
        for cut, table, *arrays in zip(cuts, *stacked, strict=True):
            if cut:
                raise_checks(compiled.checks, table, cut)
                yield cut, compiled.outputs.unflatten(arrays)

    def __call__(self, weights: Any, ids: Ragged, copies: dict[bool, Any]) -> Any:
        """The results for at least one sequence. `copies` keeps the weights on the devices between calls."""
        if ids.dtype != np.int32 or ids.row_shape:
            ids = _as_ids(ids)
        alone, bulk, shape = plan(ids, self._everywhere.count, self.fixed)
        if len(alone) == 1 and not bulk:
            compiled, result = self._start(weights, ids, *alone[0], copies)
            if compiled.outputs == _ONLY_AN_ARRAY:  # The usual request, in which every microsecond shows.
                cut = alone[0][0]
                raise_checks(compiled.checks, np.asarray(result[0]), cut)
                return np.asarray(result[1])[: cut.stop].copy()
            return self._gather(iter([([alone[0][0]], compiled, result)]))

        def started() -> Iterator[Any]:
            for cut, own_shape in alone:
                yield [cut], *self._start(weights, ids, cut, own_shape, copies)
            if shape is not None:
                yield from self._bulk(weights, ids, bulk, shape, copies)

        return self._gather(started())

    def _gather(self, started: Iterator[Any]) -> Any:
        results: list[tuple[range, Any]] = []
        running = next(started)
        for following in started:  # The devices work on one chunk while the host cuts the next.
            results += self._collect(*running)
            running = following
        cuts, parts = zip(*sorted([*results, *self._collect(*running)], key=lambda pair: pair[0].start), strict=True)
        return jax.tree.map(functools.partial(_concatenate, list(map(len, cuts))), *parts, is_leaf=is_ragged)

    def warm_up(self, weights: Any, levels: int, copies: dict[bool, Any]) -> None:
        """Compile every shape that a request can have."""
        nothing = Ragged(np.zeros(0, np.int32), (np.zeros(1, np.int32),) * levels)
        for shape in request_shapes(levels, self.fixed):
            jax.block_until_ready(self._start(weights, nothing, range(0), shape, copies)[1])
        if self._everywhere.count > 1:
            started = self._bulk(weights, nothing, [range(0)], shared_shape(levels, self.fixed), copies)
            jax.block_until_ready(next(started)[2])
