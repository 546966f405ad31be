"""The calling convention of a stored program: which flat arrays it takes and gives. docs/format.md specifies it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fnets._artifacts._archive import dtype_named, from_known_keys
from fnets._inference._checks import Check
from fnets._inference._ladder import LEAST_TOKENS
from fnets._lookups import dictionary
from fnets._ragged import Ragged, is_dictionary, is_ragged, store_of
from fnets._shapes import is_static

Dimension = int | str  # A string is a symbolic size, or an expression of some.

MOST_LEVELS = 8
MOST_CAPACITY = 1 << 24


class Slot(NamedTuple):
    """One argument or result of the program."""

    name: str
    dtype: str
    shape: Sequence[Dimension]

    @classmethod
    def of(cls, name: str, array: Any) -> "Slot":
        shape = [int(size) if is_static(size) else str(size) for size in array.shape]
        return cls(name, jax.dtypes.canonicalize_dtype(array.dtype).name, shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


class Port(NamedTuple):
    """An input or an output. Its `form` says what its arrays are.

    "dense": the array. "ragged": the values, then the offsets of each level. "ids": the distinct ids, the place among
    them of each token, then the offsets of each level.
    """

    name: str
    form: str
    slots: Sequence[Slot]

    @classmethod
    def of(cls, name: str, x: Any) -> "Port":
        if not is_ragged(x):
            return cls(name, "dense", [Slot.of(name, x)])
        roles = ["distinct", "index"] if is_dictionary(x) else ["values"]
        roles += [f"offsets{level}" for level in range(x.levels)]
        slots = [Slot.of(f"{name}.{role}", array) for role, array in zip(roles, arrays_of(x), strict=True)]
        return cls(name, "ids" if is_dictionary(x) else "ragged", slots)

    @classmethod
    def ragged(
        cls, name: str, dtype: str, row_shape: Sequence[int], levels: int, count: Dimension, capacity: int | None
    ) -> "Port":
        """An input of `count` sequences. Its other sizes are `capacity`, or else symbolic."""

        def size(role: str) -> Dimension:
            return capacity or f"{name}_{role}"

        counts = [count, *(size(f"level{level}") for level in range(1, levels))]
        offsets = [
            Slot(f"{name}.offsets{level}", "int32", [f"{n} + 1" if isinstance(n, str) else n + 1])
            for level, n in enumerate(counts)
        ]
        if row_shape or not jnp.issubdtype(dtype_named(dtype), jnp.integer):
            return cls(name, "ragged", [Slot(f"{name}.values", dtype, [size("tokens"), *row_shape]), *offsets])
        coded = [Slot(f"{name}.distinct", dtype, [size("distinct")]), Slot(f"{name}.index", "int32", [size("tokens")])]
        return cls(name, "ids", [*coded, *offsets])

    @property
    def levels(self) -> int:
        return len(self.slots) - (2 if self.form == "ids" else 1)

    @property
    def capacity(self) -> Dimension:
        return self.slots[self.form == "ids"].shape[0]

    @property
    def sequences(self) -> Dimension:
        size = self.slots[-self.levels].shape[0]
        return size.removesuffix(" + 1") if isinstance(size, str) else size - 1

    def assemble(self, arrays: Iterator[Any]) -> Any:
        """The array or Ragged that the next few of `arrays` make."""
        values = dictionary(next(arrays), next(arrays)) if self.form == "ids" else next(arrays)
        return values if self.form == "dense" else Ragged(values, tuple(next(arrays) for _ in range(self.levels)))

    def __str__(self) -> str:
        if self.form == "dense":
            return str(self.slots[0])
        row = list(self.slots[0].shape[1:]) or ""
        nesting = f" in {self.levels} levels" if self.levels > 1 else ""
        return f"Ragged[{self.sequences}] of {self.slots[0].dtype}{row}{nesting}"


def arrays_of(x: Any) -> list[Any]:
    if not is_ragged(x):
        return [x]
    store = store_of(x)
    return [*((*store.tables, *store.indices) if is_dictionary(x) else (x.values,)), *x.offsets]


@dataclasses.dataclass
class Signature:
    """The program takes the weights and then the inputs, and gives the outputs and then the table of its checks."""

    weights: list[Slot]
    inputs: list[Port]
    outputs: list[Port] = dataclasses.field(default_factory=list)
    output_tree: Any = None
    checks: list[Check] = dataclasses.field(default_factory=list)

    @property
    def arguments(self) -> list[Slot]:
        return [*self.weights, *(slot for port in self.inputs for slot in port.slots)]

    @property
    def results(self) -> list[Slot]:
        table = [max(len(self.checks), 1), 1 + max((len(check.fields) for check in self.checks), default=0)]
        return [*(slot for port in self.outputs for slot in port.slots), Slot("checks", "int32", table)]

    @property
    def symbols(self) -> list[str]:
        """The names of the sizes that may vary."""
        sizes = (size for slot in self.arguments for size in slot.shape if isinstance(size, str))
        return list(dict.fromkeys(size.removesuffix(" + 1") for size in sizes))

    @property
    def capacities(self) -> list[str]:
        """The symbols that measure room, which may hold filler: all of a Ragged's but its number of sequences."""
        ragged = (port for port in self.inputs if port.form != "dense")
        sizes = (slot.shape[0] for port in ragged for slot in port.slots if slot is not port.slots[-port.levels])
        return [size.removesuffix(" + 1") for size in sizes if isinstance(size, str)]

    def at(self, sizes: Mapping[str, int]) -> "Signature":
        """The signature with numbers for the symbols of its inputs."""
        values = {**sizes, **{f"{name} + 1": size + 1 for name, size in sizes.items()}}

        def fix(slot: Slot) -> Slot:
            return slot._replace(shape=[values[size] if isinstance(size, str) else size for size in slot.shape])

        return dataclasses.replace(self, inputs=[p._replace(slots=list(map(fix, p.slots))) for p in self.inputs])

    @property
    def constraints(self) -> list[str]:
        """What the program may assume of its sizes, beyond that each is at least 1."""
        capacities = (port.capacity for port in self.inputs if port.form != "dense")
        return [f"{size} >= {LEAST_TOKENS}" for size in capacities if isinstance(size, str)]

    def abstract(self, slots: Sequence[Slot]) -> list[jax.ShapeDtypeStruct]:
        """These slots with symbolic sizes, all in one scope."""
        scope = jax.export.SymbolicScope(self.constraints)
        shapes = (jax.export.symbolic_shape(", ".join(map(str, slot.shape)), scope=scope) for slot in slots)
        return [jax.ShapeDtypeStruct(shape, dtype_named(slot.dtype)) for shape, slot in zip(shapes, slots, strict=True)]

    def to_json(self) -> dict[str, Any]:
        def ports(ports: list[Port]) -> list[Any]:
            return [{"name": p.name, "form": p.form, "arrays": [slot._asdict() for slot in p.slots]} for p in ports]

        return {
            "weights": [slot._asdict() for slot in self.weights],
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
                Port(p["name"], p["form"], [from_known_keys(Slot, slot) for slot in p["arrays"]]) for p in stored[key]
            ]

        weights, checks = (
            [from_known_keys(Slot, slot) for slot in stored["weights"]],
            [from_known_keys(Check, check) for check in stored["checks"]],
        )
        signature = cls(weights, ports("inputs"), ports("outputs"), stored["output_tree"], checks)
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
