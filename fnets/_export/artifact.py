"""A stored function with its weights: exporting it, writing and reading its file, and finding a way to run it."""

import concurrent.futures
import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple, TypeVar

import jax

from fnets._core import COARSE_TOLERANCE, TOLERANCE, Weights, unpack_weights
from fnets._engine import LEAST_TOKENS, Deferred, choose_places, local_places
from fnets._export.programs import (
    PLATFORMS,
    PROGRAMS,
    Program,
    ProgramSet,
    export_programs,
    from_envelope,
    from_stablehlo,
    is_readable,
)
from fnets._export.shards import pack_shards, take_shards
from fnets._export.signature import MOST_CAPACITY, ArraySpec, Port, Signature
from fnets._version import __version__
from fnets.runtime import (
    ARTIFACT_VERSION,
    MISFITS,
    DamagedFile,
    PathLike,
    damaged,
    dtype_named,
    first_line,
    misfit,
    name_of,
    read_artifact,
    stream_archive,
    write_atomically,
)

T = TypeVar("T")

KIND = "artifact"
_WEIGHTS = "weights.safetensors"


class Traceable(NamedTuple):
    """`function(weights, *inputs)`, with weights of the right shapes."""

    function: Callable[..., Any]
    weights: Any
    inputs: list[Port]


def _new_manifest(entries: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps({"versions": {"fnets": __version__, "jax": jax.__version__}, **entries}))


def check_options(platforms: Sequence[str], capacity: int | None) -> list[str]:
    """Check the options for saving, and return the names of the programs to store."""
    if isinstance(platforms, str) or "cpu" not in platforms or set(platforms) - set(PLATFORMS):
        raise ValueError(f"platforms must be ['cpu'] or ['cpu', 'gpu'], but got {platforms!r}.")
    check_size("capacity", capacity, LEAST_TOKENS)
    return [program for platform, program in PROGRAMS.items() if platform in platforms]


def check_size(name: str, size: int | None, least: int) -> None:
    if size is not None and (type(size) is not int or not least <= size <= MOST_CAPACITY):
        raise ValueError(f"{name} must be a whole number from {least} to {MOST_CAPACITY:,}, but got {size!r}.")


@dataclasses.dataclass
class Artifact:
    """The contents of a file whose checksums have been verified, or of one that is about to be written."""

    source: PathLike | bytes
    manifest: dict[str, Any]
    parts: dict[str, bytes]
    stored_version: int = ARTIFACT_VERSION

    @classmethod
    def read(cls, source: PathLike | bytes) -> "Artifact":
        return cls(source, *read_artifact(source))

    @classmethod
    def export(
        cls,
        function: Callable[..., Any],
        weights: Any,
        inputs: list[Port],
        platforms: Sequence[str],
        path: PathLike,
        least_capacity: int = LEAST_TOKENS,
    ) -> "Artifact":
        """The artifact of `function(weights, *inputs)`."""
        weights = Weights(weights)
        manifest, parts = export_programs(function, weights, inputs, platforms, least_capacity)
        description, data = weights.pack()
        return cls(path, _new_manifest(manifest | {"weights": description}), parts | {_WEIGHTS: data})

    @classmethod
    def export_set(
        cls,
        functions: Mapping[str, Traceable],
        weights: Any,
        inputs: list[Port],
        platforms: Sequence[str],
        path: PathLike,
    ) -> "Artifact":
        """The artifact of a model with these `inputs` whose functions each take a part of its float32 `weights`."""
        entries = {}
        parts: dict[str, bytes] = {}
        for name, (function, own_weights, ports) in functions.items():
            entries[name], own = export_programs(function, Weights(own_weights), ports, platforms, LEAST_TOKENS)
            parts |= {f"{name}.{part}": data for part, data in own.items()}
        weights = Weights(weights)
        specs = [ArraySpec(name, "float32", list(array.shape)) for name, array in weights.arrays.items()]
        description, shards = pack_shards(weights)
        manifest = {
            "signature": Signature(specs, inputs).to_json(),
            "programs": next(iter(entries.values()))["programs"],
            "functions": entries,
            "weights": description,
        }
        return cls(path, _new_manifest(manifest), parts | shards)

    @property
    def has_program_set(self) -> bool:
        """Whether it has several programs, and its weights in shards."""
        return "functions" in self.manifest

    def _program(self, opener: Callable[..., Any]) -> Program | ProgramSet:
        kind = ProgramSet if self.has_program_set else Program
        return kind(self.manifest, self.parts, opener)

    def with_weights(self, weights: Any) -> "Artifact":
        """The artifact with other weights of the same shapes, or with its own again after `take_weights`."""
        if self.has_program_set:
            parts = pack_shards(Weights(weights))[1]
        else:
            parts = {_WEIGHTS: Weights(weights).pack()[1]}
        return dataclasses.replace(self, parts=self.parts | parts)

    def stream(self, file: BinaryIO) -> None:
        stream_archive(file, KIND, ARTIFACT_VERSION, self.manifest, self.parts)

    def write(self, compare: Callable[[Any], str | None], remedy: str) -> None:
        """Write the file while the stored program is tried, and let it appear if `compare` finds no difference."""
        assert not isinstance(self.source, bytes)
        with write_atomically(self.source) as file, concurrent.futures.ThreadPoolExecutor(1) as pool:
            writing = pool.submit(self.stream, file)
            difference = compare(self._program(from_envelope))
            if difference:
                raise ValueError(
                    f"{name_of(self.source)} was not written, because it gives other answers than the "
                    f"code in memory: {difference}. {remedy}."
                )
            writing.result()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """For code that interprets the contents: what does not fit the format is damage."""
        try:
            yield
        except DamagedFile:
            raise
        except MISFITS as error:
            raise damaged(self.source, KIND, misfit(error)) from None

    @property
    def signature(self) -> Signature:
        with self.reading():
            return Signature.from_json(self.manifest["signature"])

    def weights(self) -> Any:
        return dataclasses.replace(self, parts=dict(self.parts)).take_weights()

    def take_weights(self) -> Any:
        """`weights`, after which the artifact no longer holds their bytes."""
        with self.reading():
            if self.has_program_set:
                return take_shards(self.manifest["weights"], self.signature.weights, self.parts)
            tree = unpack_weights(self.manifest["weights"], self.parts.pop(_WEIGHTS))
            found = [(name, list(array.shape)) for name, array in Weights(tree).arrays.items()]
            if found != [(spec.name, spec.shape) for spec in self.signature.weights]:
                raise ValueError("its weights do not fit its program")
            return tree

    def places(self, platform: str | None, devices: Any = None) -> list[Any]:
        """This process's devices of that platform, or of the best one for which there is a program."""
        places = local_places(choose_places(devices, platform))
        with self.reading():
            has_cuda = "cuda" in self.manifest["programs"]
        if places[0].platform == "cpu" or (has_cuda and "cuda" in places[0].client.platform_version.lower()):
            return places
        if platform is not None or isinstance(devices, list | tuple):
            raise ValueError(f"{name_of(self.source)} has no program for {places[0].platform!r}. Pass platform='cpu'.")
        return self.places("cpu", devices)

    def tolerance(self, *places: Any) -> float:
        """For a comparison of results from these devices."""
        with self.reading():
            coarse = self.manifest["programs"]["cpu"]["short_floats"] or any(p.platform != "cpu" for p in places)
        if coarse:
            return COARSE_TOLERANCE
        return TOLERANCE

    def defer(self, open_on_devices: Callable[[], T], platform: str | None) -> Deferred[T]:
        """Put off what starts JAX until the first use, so that a process may still fork. What must fail, fails now."""
        signature = self.signature
        deferred = Deferred(open_on_devices)
        with self.reading():
            dtypes = {dtype_named(spec.dtype) for spec in (*signature.arguments, *signature.results)}
        if any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in dtypes):
            raise ValueError(f"{name_of(self.source)} computes in 64 bits. Set JAX_ENABLE_X64=1 to load it.")
        module = next((data for name, data in self.parts.items() if name.endswith("cpu.stablehlo")), b"")
        if platform not in (None, "cpu") or not is_readable(module):
            deferred()
        return deferred

    def open_program(self, platform: str, try_out: Callable[[Any], None]) -> tuple[Any, str]:
        """The program, or None and the reasons. `try_out` is for whatever this very version of JAX did not check."""
        with self.reading():
            saved_by = self.manifest["versions"]["jax"]
        reasons: list[str] = []
        for opener, what in ((from_envelope, "its export"), (from_stablehlo, "its StableHLO")):
            try:
                program = self._program(opener)
                program.check_readable(PROGRAMS[platform])
                if reasons or saved_by != jax.__version__:
                    try_out(program)
                return program, ""
            except Exception as error:  # JAX promises nothing about how it refuses.
                reasons.append(f"{what} ({first_line(error)})")
        history = f"{name_of(self.source)} was saved with JAX {saved_by}, and JAX {jax.__version__}"
        return None, f"{history} can run neither {' nor '.join(reasons)}"
