"""The backend that runs a model with IREE, in a few shapes that were compiled ahead."""

import concurrent.futures
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fnets.runtime.arrays import rebuild
from fnets.runtime.batches import (
    check_nesting,
    cut_into_chunks,
    example_sizes,
    join_scores,
    running_totals,
    slice_sequences,
)
from fnets.runtime.bundles.programs import Programs, Shape
from fnets.runtime.checks import Check, raise_failure
from fnets.runtime.limits import TooManyTokens
from fnets.runtime.ragged import HostRagged, is_ragged


def _padded(array: np.ndarray, length: int, padding: Any, dtype: str) -> np.ndarray:
    padded = np.full((length, *array.shape[1:]), padding, dtype)
    padded[: len(array)] = array
    return padded


def _arguments(port: Mapping[str, Any], x: Any, chunk: range, shape: Shape) -> Iterator[np.ndarray]:
    """The program's arrays for these examples of one input. docs/format.md specifies them."""
    dtype = port["arrays"][0]["dtype"]
    if port["form"] == "dense":
        yield _padded(x[chunk.start : chunk.stop], shape.slots, 0, dtype)
        return
    values, levels = slice_sequences(x, chunk)
    if port["form"] == "ids":
        distinct, index = np.unique(values, return_inverse=True)
        padding = distinct[0] if len(distinct) else 0
        yield _padded(distinct, shape.capacity, padding, dtype)
        yield _padded(index, shape.capacity, 0, "int32")
    else:
        yield _padded(values, shape.capacity, 0, dtype)
    outermost, *inner = levels
    yield _padded(outermost, shape.slots + 1, outermost[-1], "int32")
    for level, offsets in enumerate(inner, 1):
        room = shape.capacity
        if level == 1 and shape.words:
            room = shape.words
        yield _padded(offsets, room + 1, offsets[-1], "int32")


def _levels_of(port: Mapping[str, Any]) -> int:
    return sum(".offsets" in array["name"] for array in port["arrays"])


def _output(port: Mapping[str, Any], results: Iterator[np.ndarray]) -> Any:
    values, *offsets = [next(results) for _ in port["arrays"]]
    if port["form"] == "dense":
        return values
    if port["form"] == "ids":
        values = values[offsets.pop(0)]
    return HostRagged(values, tuple(offsets))


class IreeBackend:
    """From the arrays and Raggeds of a model's inputs to its scores. The chunks of a large batch run side by side.

    Args:
        signature: the artifact's signature, as JSON.
        max_tokens: the most tokens in one sequence.
    """

    def __init__(self, programs: Programs, signature: Mapping[str, Any], max_tokens: int) -> None:
        self.shapes = programs.shapes
        self.max_tokens = max_tokens
        self._programs = programs
        self._signature = signature
        self._chunk = max(self.shapes, key=lambda shape: (shape.slots, -shape.capacity))
        self._checks = [Check(check["message"], tuple(check["fields"])) for check in signature["checks"]]

    def warm_up(self) -> None:
        """Start the program of every shape."""
        self._programs.start()

    def run_in(self, shape: Shape, members: Sequence[Any], chunk: range) -> Any:
        """The scores of these examples, and then those of the padding."""
        arguments: list[np.ndarray] = []
        for port, x in zip(self._signature["inputs"], members, strict=True):
            arguments.extend(_arguments(port, x, chunk, shape))
        *arrays, table = self._programs.run(shape, arguments)
        raise_failure(table, self._checks, chunk)
        results = iter(arrays)
        outputs = {port["name"]: _output(port, results) for port in self._signature["outputs"]}
        return rebuild(self._signature["output_tree"], outputs)

    def _check_lengths(self, members: Sequence[Any], sizes: np.ndarray) -> None:
        remedy = "Shorten it, or write the bundle again with a greater --max-tokens"
        for x in filter(is_ragged, members):
            lengths = x.lengths
            if lengths.max() > self.max_tokens:
                raise TooManyTokens(
                    f"Sequence {lengths.argmax()} has {lengths.max():,} tokens, but this bundle takes up to "
                    f"{self.max_tokens:,}. {remedy}."
                )
        room = self.shapes[-1].capacity
        if sizes.max() > room:
            raise TooManyTokens(
                f"Sequence {sizes.argmax()} has {sizes.max():,} ids with the pieces or letters of its words, but this "
                f"bundle has room for {room:,}. {remedy}."
            )

    def __call__(self, members: tuple[Any, ...]) -> Any:
        for port, x in zip(self._signature["inputs"], members, strict=True):
            check_nesting(port["name"], x, _levels_of(port))
        sizes = example_sizes(members)
        self._check_lengths(members, sizes)
        ends = running_totals(sizes)
        chunks = cut_into_chunks(ends, self._chunk.capacity, self._chunk.slots)

        def run(chunk: range) -> Any:
            tokens = ends[chunk.stop] - ends[chunk.start]
            shape = next(shape for shape in self.shapes if shape.slots >= len(chunk) and shape.capacity >= tokens)
            return self.run_in(shape, members, chunk)

        if len(chunks) == 1:
            parts = [run(chunks[0])]
        else:
            with concurrent.futures.ThreadPoolExecutor(self._programs.at_once) as pool:
                parts = list(pool.map(run, chunks))
        return join_scores(parts, list(map(len, chunks)))
