"""The artifact of any pure function of parameters and named inputs."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._core import (
    Ragged,
    Weights,
    draw_counters,
    evaluate_module,
    expect_exact,
    first_difference,
    has_drawn,
    is_array,
    is_key,
    is_module,
    jit_quickly,
    real_arrays,
    resize,
    run_checked,
    structure,
    sum_dtype,
    without_dropout,
)
from fnets._engine import (
    LEAST_TOKENS,
    MOST_PREDICTION_SHAPES,
    PaddedSize,
    Piece,
    Replicas,
    Runner,
    Shard,
    ShardResult,
    Shards,
    explaining_failures,
    get_places,
    local_places,
    power_of_two,
)
from fnets._export.artifact import Artifact, check_options
from fnets._export.programs import PLATFORMS, PROGRAMS, NotExportable, Program
from fnets._export.signature import Dimension, Port
from fnets.runtime import PathLike, check_writable, describe, dtype_named, is_ragged, name_of, select_sequences

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)  # Each may be cast to the later kinds.
_Sizes = dict[str, tuple[int, str]]  # For each symbol, its size and the input that gave it.


def _port(name: str, example: Any, axes: Sequence[Dimension] | None, capacity: int | None) -> Port:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise ValueError(f"An input's name must be letters, digits and underscores, but one is {name!r}.")
    if is_key(example) or not (is_ragged(example) or is_array(example)):
        raise TypeError(
            f"The example of '{name}' must be an array of numbers or a Ragged, but is {describe(example)}. Make one "
            "with np.asarray, Ragged.from_sequences or jax.random.key_data."
        )
    shape = (len(example),) if is_ragged(example) else example.shape
    if axes is None:
        axes = ("batch",) if shape else ()
    if (
        not isinstance(axes, list | tuple)
        or len(axes) > len(shape)
        or not all(type(size) is int or (isinstance(size, str) and _NAME.fullmatch(size)) for size in axes)
    ):
        raise ValueError(
            f"axes['{name}'] must be a tuple of up to {len(shape)} names or numbers, for the first axes, but is "
            f"{axes!r}. Try ('batch',), or () to keep the example's sizes."
        )
    return Port.like(name, example, axes, capacity)


def _kind(dtype: np.dtype) -> int | None:
    """The place of the dtype's kind in `_KINDS`, or None if it holds no numbers."""
    for place, kind in enumerate(_KINDS):
        if jnp.issubdtype(dtype, kind):
            return place
    return None


def _cast(array: np.ndarray, port: Port) -> np.ndarray:
    """The array in the port's dtype. Numbers that would lose their digits are refused, as the operators refuse them."""
    dtype = dtype_named(port.arrays[0].dtype)
    if array.dtype == dtype or not array.size:
        return array.astype(dtype, copy=False)
    what = f"The input '{port.name}'"
    given = _kind(array.dtype)
    wanted = _kind(dtype)
    if given is None or wanted is None or given > wanted:
        raise TypeError(f"{what} must hold {dtype}, but holds {array.dtype}. Convert it.")
    if jnp.issubdtype(dtype, jnp.inexact):  # To save a function for short floats is to ask for their rounding.
        expect_exact(array, sum_dtype(jnp.finfo(dtype).dtype), what)
    cast = array.astype(dtype)
    if jnp.issubdtype(dtype, jnp.integer) and (cast != array).any():
        raise ValueError(f"{what} holds {array[cast != array][0]}, which does not fit {dtype}.")
    return cast


def _bind(port: Port, wanted: Sequence[Dimension], shape: Sequence[int], known: _Sizes) -> None:
    """Check a shape, and note what it says of the symbolic sizes."""
    if len(wanted) != len(shape) or any(type(w) is int and w != size for w, size in zip(wanted, shape, strict=True)):
        message = f"The input '{port.name}' must be {port}, but has the sizes {list(shape)}."
        if len(shape) == len(wanted) + 1 and shape[-1] == 1:
            message += " Drop its last axis of size 1."
        raise ValueError(message)
    for symbol, size in zip(wanted, shape, strict=True):
        if isinstance(symbol, str):
            earlier, where = known.setdefault(symbol, (size, port.name))
            if not size:
                raise ValueError(f"The input '{port.name}' has {symbol} = 0. A saved function needs at least 1.")
            if earlier != size:
                raise ValueError(
                    f"The input '{port.name}' has {symbol} = {size}, but '{where}' has {symbol} = {earlier}. Make them "
                    "equal, or give them different names in save_function's axes."
                )


def _conform(port: Port, x: Any, known: _Sizes) -> Any:
    """An input in the port's dtype, on the host, after checking its sizes."""
    if port.form == "dense":
        if is_ragged(x):
            raise TypeError(f"The input '{port.name}' must be {port}, but is a Ragged.")
        array = _cast(np.asarray(x), port)
        _bind(port, port.arrays[0].shape, array.shape, known)
        return array
    if not is_ragged(x):
        x = Ragged.from_sequences(x, levels=port.levels)
    if x.levels != port.levels:
        raise ValueError(f"The input '{port.name}' must be {port}, but has {x.levels} level(s) of nesting.")
    values, offsets = select_sequences(x, np.arange(len(x)))
    row_shape = port.arrays[0].shape[1:]
    if not len(values):  # Empty lists do not show the shape of a token.
        values = values.reshape(0, *row_shape)
    values = _cast(values, port)
    _bind(port, [port.sequences, *row_shape], [len(x), *values.shape[1:]], known)
    return Ragged(values, tuple(offsets))


def _padded_size(port: Port, needs: PaddedSize) -> PaddedSize:
    """A function may mix its examples, so none are added, and only a Ragged's tokens are padded."""

    def padded(size: int, least: int) -> int:
        if isinstance(port.capacity, str):
            return power_of_two(size, least)
        if size > port.capacity:
            raise ValueError(
                f"The input '{port.name}' has {size:,} tokens, but the function was saved with a capacity of "
                f"{port.capacity:,}. Pass fewer, or save it with a greater capacity."
            )
        return port.capacity

    if port.form == "dense":
        return needs
    tokens = padded(needs.rows, LEAST_TOKENS)
    outer, *inner = needs.sequences
    distinct = padded(needs.distinct, max(tokens // 4, min(tokens, 1024)))
    return PaddedSize(tokens, distinct, (outer, *(padded(count, tokens // 4) for count in inner)))


class _Call:
    """`function(params, *inputs)` on one device, for inputs that are taken whole."""

    def __init__(self, function: Callable[..., Any], ports: list[Port], params: Any, place: Any, quickly: bool) -> None:
        def run(params: Any, shard: Shard) -> ShardResult:
            given = (x if port.arrays[0].shape else x[0] for port, x in zip(ports, shard.batch, strict=True))
            result, checks, jaxpr = run_checked(lambda: function(params, *given))
            return ShardResult(result, None, checks, jaxpr)

        self._runner = Runner(run, Replicas([place]), quickly=quickly, most_shapes=MOST_PREDICTION_SHAPES)
        self._ports = ports
        self._params = self._runner.replicas.replicate(params)

    def __call__(self, inputs: Mapping[str, Any]) -> Any:
        known: _Sizes = {}
        given = [_conform(port, inputs[port.name], known) for port in self._ports]
        pieces = [Piece.cut(x, range(len(x))) if is_ragged(x) else Piece(np.atleast_1d(x)) for x in given]
        padded_sizes = [_padded_size(port, piece.needs()) for port, piece in zip(self._ports, pieces, strict=True)]
        examples = range(max((padded_size.slots for padded_size in padded_sizes), default=0))
        with explaining_failures():
            running = self._runner.start(self._params, Shards(structure(given), {0: pieces}, padded_sizes, [examples]))
            running.raise_failure()
            return jax.tree.map(lambda x: x[:] if is_ragged(x) else np.array(x), running.common, is_leaf=is_ragged)


class Function:
    """A saved function with its parameters, as `load_function` returns it. Call it with named inputs, from any thread.

    An input is an array, a Ragged, or nested lists. The result nests as the function's did, with NumPy arrays.
    """

    def __init__(self, artifact: Artifact, platform: str | None) -> None:
        self._params = artifact.weights()
        self._platform = platform
        self._signature = artifact.signature
        self._artifact = artifact
        self._call = artifact.defer(self._open, platform)

    def _open(self) -> _Call:
        place = self._artifact.places(self._platform)[0]

        def try_out(program: Program) -> None:
            specs = program.signature.at(dict.fromkeys(program.signature.symbols, LEAST_TOKENS)).arguments
            where = jax.device_put(0, place).sharding
            arguments = (jax.ShapeDtypeStruct(spec.shape, dtype_named(spec.dtype), sharding=where) for spec in specs)
            jit_quickly(program.exported(PROGRAMS[place.platform]).call).compile(*arguments)

        program, trouble = self._artifact.open_program(place.platform, try_out)
        if program is None:
            raise ValueError(
                f"{trouble}. The weights are intact: to export them again, call "
                "fnets.export.save_function(your_function, fnets.export.read_params(path), path, inputs=...)."
            )
        return _Call(program, self._signature.inputs, self._artifact.weights(), place, quickly=False)

    @property
    def params(self) -> Any:
        """The stored parameters, as NumPy arrays in dicts, lists and tuples. Changing them changes no result."""
        return self._params

    def __call__(self, /, *unnamed: Any, **inputs: Any) -> Any:
        ports = self._signature.inputs
        if unnamed or set(inputs) != {port.name for port in ports}:
            given = list(inputs)
            if unnamed:
                given.insert(0, "an input without a name")
            got = ", ".join(given) or "nothing"
            wanted = ", ".join(f"{port.name}=..." for port in ports)
            raise TypeError(f"Call it as f({wanted}), but got {got}.")
        return self._call()(inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Function, (self._artifact, self._platform)

    def __repr__(self) -> str:
        inputs = ", ".join(f"{port.name}: {port}" for port in self._signature.inputs)
        outputs = ", ".join(f"{port.name}: {port}" for port in self._signature.outputs)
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
    if is_module(function):
        function = functools.partial(evaluate_module, function)
    if not callable(function):
        raise TypeError(f"save_function takes a function or a Linen module first, but got {describe(function)}.")
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be a dict with an example for each name, but got {describe(inputs)}.")
    axes = axes or {}
    unknown = [name for name in axes if name not in inputs]
    if unknown:
        raise ValueError(f"axes names {unknown[0]!r}, which is not among the inputs: {', '.join(inputs)}.")
    platforms = check_options(platforms, capacity)
    check_writable(path)
    ports = [_port(name, example, axes.get(name), capacity) for name, example in inputs.items()]

    def by_position(params: Any, *given: Any) -> Any:
        params = without_dropout(params)
        counters = draw_counters(params)
        result = function(params, **dict(zip(inputs, given, strict=True)))
        if has_drawn(params, counters):
            raise ValueError(
                "The NNX module draws random numbers, which would be the same in every call of an artifact. To sample "
                "on purpose, take a key's data as an input."
            )
        return result

    def with_other_padding(params: Any, *given: Any) -> Any:
        """In plain form and with more padding than the artifact gets, so that a result which reads padding shows."""
        extra = 0 if capacity else 8
        padded = (Ragged(resize(x.values, len(x.values) + extra), x.offsets) if is_ragged(x) else x for x in given)
        return by_position(params, *padded)

    platform = None if "cuda" in platforms else "cpu"
    place = local_places(get_places(platform=platform))[0]
    weights = Weights(params)
    params = weights.tree_of(weights.arrays.values())
    expected = real_arrays(_Call(with_other_padding, ports, params, place, quickly=True)(inputs))
    try:
        artifact = Artifact.export(by_position, params, ports, platforms, path)
    except NotExportable as error:
        raise ValueError(
            f"Cannot save the function. {error}. Use x.shape[0] in place of len(x). If the code does need a size as a "
            "Python number, fix that size with axes=, or the number of tokens with capacity=."
        ) from error

    def compare(program: Program) -> str | None:
        stored = _Call(program, ports, artifact.weights(), artifact.places(None)[0], quickly=True)
        return first_difference(expected, real_arrays(stored(inputs)), artifact.tolerance(place))

    remedy = "The function must be pure, and must not read a Ragged's padding or compare a symbolic size in Python"
    artifact.write(compare, remedy)


def load_function(path: PathLike | bytes, *, platform: str | None = None) -> Function:
    """The function in a file that `save_function` wrote. An artifact is a program: load only what you trust.

    Args:
        platform: "cpu" or "gpu". By default an NVIDIA GPU if there is one.
    """
    artifact = Artifact.read(path)
    if "model" in artifact.manifest:
        raise ValueError(f"{name_of(path)} holds a model, not a function. Open it with fnets.load.")
    return Function(artifact, platform)
