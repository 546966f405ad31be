"""What the artifacts of models and of functions share: checked writing, reading, and finding a way to run them."""

import concurrent.futures
import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnets._artifacts._archive import DamagedFile, damaged, dtype_named, name_of, read_archive, stream_archive
from fnets._artifacts._programs import PLATFORMS, PROGRAMS, Program, first_line, from_envelope, from_stablehlo
from fnets._artifacts._signature import MOST_CAPACITY, Signature, Slot
from fnets._artifacts._trees import Layout, Weights, unpack_weights
from fnets._engine._places import get_places
from fnets._files import PathLike, write_atomically
from fnets._inference._ladder import LEAST_TOKENS
from fnets._ragged import is_ragged
from fnets._version import __version__

KIND, VERSION = "artifact", 1
WEIGHTS = "weights.safetensors"


def check_options(platforms: Sequence[str], capacity: int | None) -> list[str]:
    """The programs to store."""
    if isinstance(platforms, str) or "cpu" not in platforms or set(platforms) - set(PLATFORMS):
        raise ValueError(f"platforms must be ['cpu'] or ['cpu', 'gpu'], but got {platforms!r}.")
    check_size("capacity", capacity, LEAST_TOKENS)
    return [program for platform, program in PROGRAMS.items() if platform in platforms]


def check_size(name: str, size: int | None, least: int) -> None:
    if size is not None and (type(size) is not int or not least <= size <= MOST_CAPACITY):
        raise ValueError(f"{name} must be a whole number from {least} to {MOST_CAPACITY:,}, but got {size!r}.")


def real_arrays(result: Any) -> dict[str, np.ndarray]:
    """A result's arrays by name, without filler."""
    arrays = {}
    for name, x in Layout(result, "result").flatten(result).items():
        if is_ragged(x):
            count = len(x)
            for level, offsets in enumerate(map(np.asarray, x.offsets)):
                arrays[f"{name}.offsets{level}"], count = offsets[: count + 1], int(offsets[count])
            arrays[f"{name}.values"] = np.asarray(x.values)[:count]
        else:
            arrays[name] = np.asarray(x)
    return arrays


@dataclasses.dataclass
class Artifact:
    """The contents of a file whose checksums have been verified."""

    source: PathLike | bytes
    manifest: dict[str, Any]
    parts: dict[str, bytes]

    @classmethod
    def read(cls, source: PathLike | bytes) -> "Artifact":
        return cls(source, *read_archive(source, KIND, VERSION))

    @classmethod
    def gather(cls, path: PathLike, weights: Weights, manifest: dict[str, Any], parts: dict[str, bytes]) -> "Artifact":
        description, data = weights.pack()
        manifest = {"versions": {"fnets": __version__, "jax": jax.__version__}, **manifest, "weights": description}
        return cls(path, json.loads(json.dumps(manifest)), {**parts, WEIGHTS: data})

    def write(self, check: Callable[[], None]) -> None:
        """Write the file while `check` runs, and let it appear if that raises nothing."""
        assert not isinstance(self.source, bytes)
        with write_atomically(self.source) as file, concurrent.futures.ThreadPoolExecutor(1) as pool:
            writing = pool.submit(stream_archive, file, KIND, VERSION, self.manifest, self.parts)
            check()
            writing.result()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """For code that interprets the contents: what does not fit the format is damage."""
        try:
            yield
        except DamagedFile:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError, OverflowError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise damaged(self.source, KIND, reason) from None

    @property
    def signature(self) -> Signature:
        with self.reading():
            return Signature.from_json(self.manifest["signature"])

    def weights(self) -> Any:
        with self.reading():
            tree = unpack_weights(self.manifest["weights"], self.parts[WEIGHTS])
            found = [Slot.of(*pair)[::2] for pair in Weights(tree).arrays.items()]
            if found != [slot[::2] for slot in self.signature.weights]:
                raise ValueError("its weights do not fit its program")
            return tree

    @staticmethod
    def local_places(platform: str | None) -> list[Any]:
        return [place for place in get_places(platform=platform) if place.process_index == jax.process_index()]

    def places(self, platform: str | None) -> list[Any]:
        """This process's devices of that platform, or of the best one for which there is a program."""
        places = self.local_places(platform)
        with self.reading():
            has_cuda = "cuda" in self.manifest["programs"]
        if places[0].platform == "cpu" or (has_cuda and "cuda" in places[0].client.platform_version.lower()):
            return places
        if platform is not None:
            raise ValueError(f"{name_of(self.source)} has no program for {platform!r}. Pass platform='cpu'.")
        return self.places("cpu")

    def open_program(self, place: Any, try_out: Callable[[Program], None]) -> tuple[Program | None, str]:
        """The program, or None and the reasons. `try_out` is for whatever this very version of JAX did not check."""
        signature = self.signature
        with self.reading():
            dtypes = {dtype_named(slot.dtype) for slot in (*signature.arguments, *signature.results)}
            saved_by = self.manifest["versions"]["jax"]
        if any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in dtypes):
            raise ValueError(f"{name_of(self.source)} computes in 64 bits. Set JAX_ENABLE_X64=1 to load it.")
        reasons: list[str] = []
        for opener, what in ((from_envelope, "its export"), (from_stablehlo, "its StableHLO")):
            try:
                program = Program(self.manifest, self.parts, opener)
                program.exported("cpu" if place.platform == "cpu" else "cuda").mlir_module()
                if reasons or saved_by != jax.__version__:
                    try_out(program)
                return program, ""
            except Exception as error:  # JAX promises nothing about how it refuses.
                reasons.append(f"{what} ({first_line(error)})")
        history = f"{name_of(self.source)} was saved with JAX {saved_by}, and JAX {jax.__version__}"
        return None, f"{history} can run neither {' nor '.join(reasons)}"

    def difference(self, expected: dict[str, np.ndarray], found: dict[str, np.ndarray], place: Any) -> str | None:
        """How two results differ by more than rounding, if they do."""
        coarse = place.platform != "cpu" or self.manifest["programs"]["cpu"]["short_floats"]  # A GPU uses TF32.
        for name, wanted in expected.items():
            got = found.get(name)
            if got is None or got.shape != wanted.shape:
                return f"'{name}' has the shape {None if got is None else list(got.shape)}, not {list(wanted.shape)}"
            if jnp.issubdtype(wanted.dtype, jnp.inexact):
                wanted, got = wanted.astype(np.complex128), got.astype(np.complex128)
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                wrong = ~np.isclose(got, wanted, rtol=0, atol=(3e-2 if coarse else 1e-4) * scale + 1e-6, equal_nan=True)
            else:
                wrong = got != wanted
            if wrong.any():
                at = tuple(np.argwhere(wrong)[0].tolist())
                return f"'{name}' has {found[name][at]} at {list(at)}, not {expected[name][at]}"
        return None
