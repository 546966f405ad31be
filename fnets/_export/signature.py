"""The calling convention of a stored program: which flat arrays it takes and gives. docs/format.md specifies it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnets._core import Ragged, dictionary, is_dictionary, is_static, store_of
from fnets._engine import LEAST_TOKENS
from fnets.runtime import Check, check_nesting, dtype_named, from_known_keys, is_ragged

Dimension = int | str  # A string is a symbolic size, or an expression of some.

MOST_LEVELS = 8
MOST_CAPACITY = 1 << 24


class ArraySpec(NamedTuple):
    """One argument or result of the program."""

    name: str
    dtype: str
    shape: Sequence[Dimension]

    @classmethod
    def of(cls, name: str, array: Any) -> "ArraySpec":
        shape = [int(size) if is_static(size) else str(size) for size in array.shape]
        return cls(name, jax.dtypes.canonicalize_dtype(array.dtype).name, shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def _offsets_size(sequences: Dimension) -> Dimension:
    if isinstance(sequences, str):
        return f"{sequences} + 1"
    return sequences + 1


class Port(NamedTuple):
    """An input or an output. Its `form` says what its arrays are.

    "dense": the array. "ragged": the values, then the offsets of each level. "ids": the distinct ids, the place among
    them of each token, then the offsets of each level.
    """

    name: str
    form: str
    arrays: Sequence[ArraySpec]

    @classmethod
    def of(cls, name: str, x: Any) -> "Port":
        if not is_ragged(x):
            return cls(name, "dense", [ArraySpec.of(name, x)])
        if is_dictionary(x):
            form = "ids"
            roles = ["distinct", "index"]
        else:
            form = "ragged"
            roles = ["values"]
        roles += [f"offsets{level}" for level in range(x.levels)]
        arrays = [ArraySpec.of(f"{name}.{role}", array) for role, array in zip(roles, arrays_of(x), strict=True)]
        return cls(name, form, arrays)

    @classmethod
    def like(cls, name: str, example: Any, axes: Sequence[Dimension], capacity: int | None) -> "Port":
        """An input like this example, whose first axes have these sizes."""
        dtype = dtype_named(jax.dtypes.canonicalize_dtype(example.dtype).name).name
        if is_ragged(example):
            count = axes[0] if axes else len(example)
            return cls._ragged(name, dtype, example.row_shape, example.levels, count, capacity)
        return cls(name, "dense", [ArraySpec(name, dtype, [*axes, *example.shape[len(axes) :]])])

    @classmethod
    def _ragged(
        cls, name: str, dtype: str, row_shape: Sequence[int], levels: int, count: Dimension, capacity: int | None
    ) -> "Port":
        """An input of `count` sequences. Its other sizes are `capacity`, or else symbolic."""

        def size(role: str) -> Dimension:
            return capacity or f"{name}_{role}"

        counts = [count, *(size(f"level{level}") for level in range(1, levels))]
        offsets = [ArraySpec(f"{name}.offsets{level}", "int32", [_offsets_size(n)]) for level, n in enumerate(counts)]
        if row_shape or not jnp.issubdtype(dtype_named(dtype), jnp.integer):
            return cls(name, "ragged", [ArraySpec(f"{name}.values", dtype, [size("tokens"), *row_shape]), *offsets])
        coded = [
            ArraySpec(f"{name}.distinct", dtype, [size("distinct")]),
            ArraySpec(f"{name}.index", "int32", [size("tokens")]),
        ]
        return cls(name, "ids", [*coded, *offsets])

    @property
    def levels(self) -> int:
        if self.form == "ids":
            return len(self.arrays) - 2
        return len(self.arrays) - 1

    @property
    def capacity(self) -> Dimension:
        if self.form == "ids":
            return self.arrays[1].shape[0]
        return self.arrays[0].shape[0]

    @property
    def sequences(self) -> Dimension:
        size = self.arrays[-self.levels].shape[0]
        if self.form == "dense":
            return size
        if isinstance(size, str):
            return size.removesuffix(" + 1")
        return size - 1

    def arrays_for(self, x: Any) -> list[Any]:
        """The arrays of an input, after checking its nesting."""
        check_nesting(self.name, x, self.levels)
        return arrays_of(x)

    def assemble(self, arrays: Iterator[Any]) -> Any:
        """The array or Ragged that the next few of `arrays` make."""
        if self.form == "ids":
            values = dictionary(next(arrays), next(arrays))
        else:
            values = next(arrays)
        if self.form == "dense":
            return values
        return Ragged(values, tuple(next(arrays) for _ in range(self.levels)))

    def __str__(self) -> str:
        if self.form == "dense":
            return str(self.arrays[0])
        text = f"Ragged[{self.sequences}] of {self.arrays[0].dtype}"
        row_shape = list(self.arrays[0].shape[1:])
        if row_shape:
            text += str(row_shape)
        if self.levels > 1:
            text += f" in {self.levels} levels"
        return text


def arrays_of(x: Any) -> list[Any]:
    if not is_ragged(x):
        return [x]
    if is_dictionary(x):
        store = store_of(x)
        return [*store.tables, *store.indices, *x.offsets]
    return [x.values, *x.offsets]


@dataclasses.dataclass
class Signature:
    """The program takes the weights and then the inputs, and gives the outputs and then the table of its checks."""

    weights: list[ArraySpec]
    inputs: list[Port]
    outputs: list[Port] = dataclasses.field(default_factory=list)
    output_tree: Any = None
    checks: list[Check] = dataclasses.field(default_factory=list)
    least_capacity: int = LEAST_TOKENS

    @property
    def arguments(self) -> list[ArraySpec]:
        return [*self.weights, *(spec for port in self.inputs for spec in port.arrays)]

    @property
    def results(self) -> list[ArraySpec]:
        table = [max(len(self.checks), 1), 1 + max((len(check.fields) for check in self.checks), default=0)]
        return [*(spec for port in self.outputs for spec in port.arrays), ArraySpec("checks", "int32", table)]

    @property
    def symbols(self) -> list[str]:
        """The names of the sizes that may vary."""
        sizes = (size for spec in self.arguments for size in spec.shape if isinstance(size, str))
        return list(dict.fromkeys(size.removesuffix(" + 1") for size in sizes))

    @property
    def capacities(self) -> list[str]:
        """The symbols that measure room, which may hold padding: all of a Ragged's but its number of sequences."""
        ragged = (port for port in self.inputs if port.form != "dense")
        sizes = (spec.shape[0] for port in ragged for spec in port.arrays if spec is not port.arrays[-port.levels])
        return [size.removesuffix(" + 1") for size in sizes if isinstance(size, str)]

    def at(self, sizes: Mapping[str, int]) -> "Signature":
        """The signature with numbers for the symbols of its inputs."""
        values = {**sizes, **{f"{name} + 1": size + 1 for name, size in sizes.items()}}

        def fix(spec: ArraySpec) -> ArraySpec:
            return spec._replace(shape=[values[size] if isinstance(size, str) else size for size in spec.shape])

        return dataclasses.replace(self, inputs=[p._replace(arrays=list(map(fix, p.arrays))) for p in self.inputs])

    @property
    def constraints(self) -> list[str]:
        """What the program may assume of its sizes, beyond that each is at least 1."""
        capacities = (port.capacity for port in self.inputs if port.form != "dense")
        return [f"{size} >= {self.least_capacity}" for size in capacities if isinstance(size, str)]

    def abstract(self, arrays: Sequence[ArraySpec]) -> list[jax.ShapeDtypeStruct]:
        """These arrays with symbolic sizes, all in one scope."""
        scope = jax.export.SymbolicScope(self.constraints)
        shapes = (jax.export.symbolic_shape(", ".join(map(str, spec.shape)), scope=scope) for spec in arrays)
        return [
            jax.ShapeDtypeStruct(shape, dtype_named(spec.dtype)) for shape, spec in zip(shapes, arrays, strict=True)
        ]

    def to_json(self) -> dict[str, Any]:
        def ports(ports: list[Port]) -> list[Any]:
            return [{"name": p.name, "form": p.form, "arrays": [spec._asdict() for spec in p.arrays]} for p in ports]

        return {
            "weights": [spec._asdict() for spec in self.weights],
            "inputs": ports(self.inputs),
            "outputs": ports(self.outputs),
            "output_tree": self.output_tree,
            "checks": [check._asdict() for check in self.checks],
            "constraints": self.constraints,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Signature":
        def ports(key: str) -> list[Port]:
            return [
                Port(p["name"], p["form"], [from_known_keys(ArraySpec, spec) for spec in p["arrays"]])
                for p in stored[key]
            ]

        weights = [from_known_keys(ArraySpec, spec) for spec in stored["weights"]]
        checks = [Check(check["message"], tuple(check["fields"])) for check in stored["checks"]]
        least_capacities = [int(constraint.split(">=")[1]) for constraint in stored["constraints"]]
        least_capacity = max(least_capacities, default=LEAST_TOKENS)
        signature = cls(weights, ports("inputs"), ports("outputs"), stored["output_tree"], checks, least_capacity)
        signature.check_limits()
        return signature

    def check_limits(self) -> None:
        for port in self.inputs:
            if port.form == "dense":
                continue
            if not 1 <= port.levels <= MOST_LEVELS:
                raise ValueError(f"'{port.name}' has {port.levels} levels, and the limit is {MOST_LEVELS}")
            for size in (port.capacity, port.sequences):
                if not isinstance(size, str) and not 1 <= size <= MOST_CAPACITY:
                    raise ValueError(f"'{port.name}' has a capacity of {size:,}, and the limit is {MOST_CAPACITY:,}")
