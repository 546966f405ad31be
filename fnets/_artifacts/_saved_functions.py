"""The artifact of any pure function of parameters and named inputs."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._artifacts._archive import dtype_named, name_of
from fnets._artifacts._artifact import Artifact, check_options, real_arrays
from fnets._artifacts._programs import PLATFORMS, NotExportable, Program, export_programs, from_envelope
from fnets._artifacts._signature import Dimension, Port, Slot
from fnets._artifacts._trees import Weights, is_key
from fnets._engine._gradients import plain
from fnets._files import PathLike, check_writable
from fnets._ids import encode_ids, fill_ids
from fnets._inference._checks import raise_checks, run_checked
from fnets._inference._compiled import Compiled, Shelf, jit_for
from fnets._inference._ladder import LEAST_TOKENS, rung
from fnets._inference._module import evaluate_module
from fnets._inputs import describe, is_array
from fnets._ragged import Ragged, is_ragged, select_sequences
from fnets._shapes import resize

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def _port(name: str, example: Any, axes: Sequence[Dimension] | None, capacity: int | None) -> Port:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError(f"An input's name must be letters, digits and underscores, but one is {name!r}.")
    if is_key(example) or not (is_ragged(example) or is_array(example) or isinstance(example, np.generic)):
        raise TypeError(
            f"The example of '{name}' must be an array of numbers or a Ragged, but is {describe(example)}. Make one "
            "with np.asarray, Ragged.from_sequences or jax.random.key_data."
        )
    shape = (len(example),) if is_ragged(example) else example.shape
    axes = ("batch",)[: len(shape)] if axes is None else axes
    if (
        not isinstance(axes, list | tuple)
        or len(axes) > len(shape)
        or not all(type(size) is int or (isinstance(size, str) and _NAME.fullmatch(size)) for size in axes)
    ):
        raise ValueError(
            f"axes['{name}'] must be a tuple of up to {len(shape)} names or numbers, for the first axes, but is "
            f"{axes!r}. Try ('batch',), or () to keep the example's sizes."
        )
    dimensions = [*axes, *shape[len(axes) :]]
    dtype = dtype_named(jax.dtypes.canonicalize_dtype(example.dtype).name).name
    if is_ragged(example):
        return Port.ragged(name, dtype, example.row_shape, example.levels, dimensions[0], capacity)
    return Port(name, "dense", [Slot(name, dtype, dimensions)])


def _cast(array: np.ndarray, port: Port) -> np.ndarray:
    dtype = dtype_named(port.slots[0].dtype)
    if array.dtype == dtype or not array.size:
        return array.astype(dtype, copy=False)
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    given, wanted = ([jnp.issubdtype(d, kind) for kind in kinds] for d in (array.dtype, dtype))
    if not any(given) or given.index(True) > wanted.index(True):
        raise TypeError(f"The input '{port.name}' must hold {dtype}, but holds {array.dtype}. Convert it.")
    cast = array.astype(dtype)
    if wanted[1] and (cast != array).any():
        raise ValueError(f"The input '{port.name}' holds {array[cast != array][0]}, which does not fit {dtype}.")
    return cast


def _bind(port: Port, wanted: Sequence[Dimension], shape: Sequence[int], known: dict[str, tuple[int, str]]) -> None:
    """Check a shape, and note what it says of the symbolic sizes."""
    if len(wanted) != len(shape) or any(type(w) is int and w != size for w, size in zip(wanted, shape, strict=True)):
        raise ValueError(f"The input '{port.name}' must be {port}, but has the sizes {list(shape)}.")
    for symbol, size in zip(wanted, shape, strict=True):
        if isinstance(symbol, str):
            earlier, where = known.setdefault(symbol, (size, port.name))
            if not size:
                raise ValueError(f"The input '{port.name}' has {symbol} = 0, but a symbolic size is at least 1.")
            if earlier != size:
                raise ValueError(
                    f"The input '{port.name}' has {symbol} = {size}, but '{where}' has {symbol} = {earlier}. Make them "
                    "equal, or give them different names in save_function's axes."
                )


def _filled(array: np.ndarray, room: int, filler: Any) -> np.ndarray:
    return np.concatenate([array, np.full(room - len(array), filler, array.dtype)])


def _lay_out(port: Port, x: Any, known: dict[str, tuple[int, str]]) -> list[np.ndarray]:
    """An input as the program's arrays."""
    if port.form == "dense":
        if is_ragged(x):
            raise TypeError(f"The input '{port.name}' must be {port}, but is a Ragged.")
        array = _cast(np.asarray(x), port)
        _bind(port, port.slots[0].shape, array.shape, known)
        return [array]
    x = x if is_ragged(x) else Ragged.from_sequences(x, levels=port.levels)
    if x.levels != port.levels:
        raise ValueError(f"The input '{port.name}' must be {port}, but has {x.levels} level(s) of nesting.")
    values, (outer, *inner) = select_sequences(x, np.arange(len(x)))
    row_shape = port.slots[0].shape[1:]
    values = _cast(values if len(values) else values.reshape(0, *row_shape), port)
    _bind(port, [port.sequences, *row_shape], [len(x), *values.shape[1:]], known)

    def room(size: int, least: int) -> int:
        if isinstance(port.capacity, str):
            return rung(size, least)
        if size > port.capacity:
            raise ValueError(
                f"The input '{port.name}' has {size:,} tokens, but the function was saved with a capacity of "
                f"{port.capacity:,}. Pass fewer, or save it with a greater capacity."
            )
        return port.capacity

    tokens = room(len(values), LEAST_TOKENS)
    offsets = [outer, *(_filled(level, room(len(level) - 1, tokens // 4) + 1, level[-1]) for level in inner)]
    if port.form == "ragged":
        return [resize(values, tokens), *offsets]
    distinct, index = encode_ids(values)
    distinct = fill_ids(distinct, room(len(distinct), max(tokens // 4, min(tokens, 1024))))
    return [distinct, resize(index, tokens), *offsets]


def _on_host(x: Any) -> Any:
    return x[:] if is_ragged(x) else np.array(x)


def _compile(place: Any, function: Callable[..., Any], *, quickly: bool) -> Compiled:
    compiled = Compiled()

    def run(*arguments: Any) -> Any:
        result, table, compiled.checks = run_checked(function, *arguments)
        return plain(result), table

    compiled.function = jit_for(place, run, quickly=quickly)
    return compiled


def _call(compiled: Compiled, *arguments: Any) -> Any:
    result, table = compiled(*arguments)
    raise_checks(compiled.checks, np.asarray(table))
    return jax.tree.map(_on_host, result, is_leaf=is_ragged)


class Function:
    """What `load_function` returns. Call it with its inputs by name, from any thread.

    An input is an array, a Ragged, or nested lists. The result nests as the function's did, with NumPy arrays.
    """

    def __init__(self, program: Program, params: Any, place: Any, *, quickly: bool = False) -> None:
        self._program, self._params, self._shelf = program, params, Shelf()
        self._placed = jax.device_put(params, place)
        ports = program.signature.inputs

        def run(weights: Any, arrays: list[Any]) -> Any:
            rest = iter(arrays)
            return program(weights, *(port.assemble(rest) for port in ports))

        self._build = lambda _: _compile(place, run, quickly=quickly)

    @property
    def params(self) -> Any:
        """The stored parameters, as NumPy arrays in dicts, lists and tuples. Changing them changes no result."""
        return self._params

    def __call__(self, /, *unnamed: Any, **inputs: Any) -> Any:
        ports, known = self._program.signature.inputs, dict[str, tuple[int, str]]()
        if unnamed or set(inputs) != {port.name for port in ports}:
            got = ", ".join(["an input without a name"] * bool(unnamed) + list(inputs)) or "nothing"
            raise TypeError(f"Call it as f({', '.join(f'{port.name}=...' for port in ports)}), but got {got}.")
        arrays = [array for port in ports for array in _lay_out(port, inputs[port.name], known)]
        return _call(self._shelf.get(tuple(array.shape for array in arrays), self._build), self._placed, arrays)

    def __repr__(self) -> str:
        signature = self._program.signature
        inputs, outputs = (
            ", ".join(f"{p.name}: {p}" for p in ports) for ports in (signature.inputs, signature.outputs)
        )
        return f"Function({inputs}) -> {outputs}"


def save_function(
    function: Any,
    params: Any,
    path: PathLike,
    *,
    inputs: Mapping[str, Any],
    axes: Mapping[str, Sequence[Dimension]] | None = None,
    capacity: int | None = None,
    platforms: Sequence[str] = PLATFORMS,
) -> None:
    """Write `function(params, **inputs)` with its parameters to one file, for `load_function`.

    The stored program is checked against the function in memory on `inputs`, and the file appears whole or not at all.

    Args:
        function: a pure function that returns any nesting of arrays and Raggeds. Or a Linen module, which is applied
            to `{"params": params}`, with `train=False` if it takes that.
        inputs: an example of each input, an array or a Ragged. The examples do not go into the file.
        axes: for an input, its first axes: a name for a size that may vary, or a number. A Ragged has one, the number
            of its sequences. The default is `("batch",)`, and other axes are as in the example.
        capacity: the most tokens in a Ragged. Only a function whose Python code needs that number needs it.
        platforms: `["cpu"]` leaves the program for NVIDIA GPUs out.
    """
    if hasattr(function, "apply") and hasattr(function, "init"):
        function = functools.partial(evaluate_module, function)
    if not callable(function):
        raise TypeError(f"save_function takes a function or a Linen module first, but got {describe(function)}.")
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be a dict with an example for each name, but got {describe(inputs)}.")
    if unknown := [name for name in axes or () if name not in inputs]:
        raise ValueError(f"axes names {unknown[0]!r}, which is not among the inputs: {', '.join(inputs)}.")
    platforms = check_options(platforms, capacity)
    check_writable(path)
    ports = [_port(name, example, (axes or {}).get(name), capacity) for name, example in inputs.items()]
    weights, known, examples = Weights(params), dict[str, tuple[int, str]](), list[Any]()
    for port, example in zip(ports, inputs.values(), strict=True):
        arrays = _lay_out(port, example, known)
        if port.form == "dense":
            examples.append(arrays[0])
        else:  # In plain form and with other filler than the artifact gets, so that a result which reads filler shows.
            x = port.assemble(iter(arrays))
            examples.append(
                Ragged(resize(np.asarray(example.values), capacity or len(arrays[-x.levels - 1]) + 8), x.offsets)
            )

    def by_position(params: Any, *given: Any) -> Any:
        return function(params, **dict(zip(inputs, given, strict=True)))

    place = Artifact.local_places(None if "cuda" in platforms else "cpu")[0]
    placed = jax.device_put(weights.tree_of(weights.arrays.values()), place)
    expected = real_arrays(_call(_compile(place, by_position, quickly=True), placed, *examples))
    try:
        artifact = Artifact.gather(path, weights, *export_programs(by_position, weights, ports, platforms))
    except NotExportable as error:
        raise ValueError(
            f"Cannot save the function. {error}. If its Python code needs a size as a number, fix that size with "
            "axes=, or the number of tokens with capacity=."
        ) from error

    def check() -> None:
        program = Program(artifact.manifest, artifact.parts, from_envelope)
        stored = Function(program, artifact.weights(), artifact.places(None)[0], quickly=True)
        if difference := artifact.difference(expected, real_arrays(stored(**inputs)), place):
            raise ValueError(
                f"{name_of(path)} was not written, because the stored program differs from the function: {difference}. "
                "The function must be pure, and must not read a Ragged's filler or compare a symbolic size in Python."
            )

    artifact.write(check)


def load_function(path: PathLike | bytes, *, platform: str | None = None) -> Function:
    """The function in a file that `save_function` wrote. An artifact is a program: load only what you trust.

    Args:
        platform: "cpu" or "gpu". By default an NVIDIA GPU if there is one.
    """
    artifact = Artifact.read(path)
    if "model" in artifact.manifest:
        raise ValueError(f"{name_of(path)} holds a model, not a function. Open it with fnets.load.")
    params, place = artifact.weights(), artifact.places(platform)[0]

    def try_out(program: Program) -> None:
        slots = program.signature.at(dict.fromkeys(program.signature.symbols, LEAST_TOKENS)).arguments
        call = program.exported("cpu" if place.platform == "cpu" else "cuda").call
        where = jax.device_put(0, place).sharding
        arguments = (jax.ShapeDtypeStruct(slot.shape, dtype_named(slot.dtype), sharding=where) for slot in slots)
        jit_for(place, call, quickly=True).lower(*arguments).compile()

    program, trouble = artifact.open_program(place, try_out)
    if program is None:
        raise ValueError(
            f"{trouble}. The weights are intact: to export them again, call "
            "fnets.export.save_function(your_function, fnets.export.read_params(path), path, inputs=...)."
        )
    return Function(program, params, place)
