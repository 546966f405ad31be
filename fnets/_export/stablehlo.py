"""Writing an artifact out as a folder of standard files, for compilers other than XLA."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import jax

from fnets._core import MissingInJax, Weights
from fnets._engine import LEAST_TOKENS
from fnets._export.artifact import Artifact, check_size
from fnets._export.programs import PROGRAMS
from fnets._export.signature import Signature
from fnets.runtime import (
    TOKENIZER_FILE,
    PathLike,
    dtype_named,
    first_line,
    input_files,
    name_of,
    pack_arrays,
    stored_names,
    write_atomically,
)

_FORMAT = "fnets stablehlo"
_VERSION = 1


def _choose_sizes(signature: Signature, capacity: int | None, sizes: Mapping[str, int]) -> dict[str, int]:
    check_size("capacity", capacity, LEAST_TOKENS)
    for name, size in sizes.items():
        if name not in signature.symbols:
            found = ", ".join(signature.symbols) or "none"
            raise ValueError(f"The artifact has no size called {name!r} that can vary. Those that can: {found}.")
        check_size(name, size, LEAST_TOKENS if name in signature.capacities else 1)
    chosen = {"batch": 1}
    if capacity is not None:
        chosen |= dict.fromkeys(signature.capacities, capacity)
    chosen.update(sizes)
    missing = [name for name in signature.symbols if name not in chosen]
    if missing:
        if missing[0] in signature.capacities:
            remedy = "a capacity"
        else:
            remedy = f"sizes={{'{missing[0]}': N}}"
        raise ValueError(f"To fix any size is to fix all, but '{missing[0]}' is left open. Give {remedy}.")
    return chosen


def _earlier_files(folder: PathLike) -> set[str]:
    """What an earlier export may have left in the folder. In any other, files of these names are the user's own."""
    try:
        convention = json.loads(Path(folder, "signature.json").read_bytes())
        listed = {name for entry in convention.get("encodings", ()) for name in entry["files"].values()}
        if convention["format"] == _FORMAT:
            return {TOKENIZER_FILE, "labels.json", *listed}
        return set()
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return set()


def write_stablehlo(
    path: PathLike,
    folder: PathLike,
    *,
    capacity: int | None = None,
    sizes: Mapping[str, int] | None = None,
    platform: str = "cpu",
) -> None:
    """Write an artifact out as `model.mlir`, `weights.safetensors` and `signature.json`, the calling convention.

    A model also gets `labels.json` and its inputs' files. IREE needs fixed sizes, which `capacity` gives.

    Args:
        capacity: fix the tokens of one call at this number, and the size "batch" at 1 unless `sizes` names it.
        sizes: numbers for the artifact's other symbolic sizes, such as `{"batch": 8}`.
        platform: whose program to write, "cpu" or "gpu".
    """
    from fnets._export.rewriting import fixed_module, open_module

    artifact = Artifact.read(path)
    if artifact.has_program_set:
        raise ValueError(
            f"{name_of(path)} is a language model, which has several programs and no one model.mlir. Take the members "
            "*.stablehlo out of it with unzip, or write it for other runtimes with fnets transformers."
        )
    signature = artifact.signature
    arrays = Weights(artifact.weights()).arrays
    if platform not in PROGRAMS:
        raise ValueError(f"platform must be 'cpu' or 'gpu', but got {platform!r}.")
    program = PROGRAMS[platform]
    if f"{program}.stablehlo" not in artifact.parts:
        raise ValueError(f"{name_of(path)} has no program for {platform!r}. Try 'cpu'.")
    fixed = capacity is not None or sizes or not signature.symbols
    if fixed:
        signature = signature.at(_choose_sizes(signature, capacity, sizes or {}))
    try:
        if fixed:
            module, signature = fixed_module(artifact, program, signature)
        else:
            module = open_module(artifact, program)
    except MissingInJax:
        raise
    except Exception as error:  # JAX promises nothing about how it refuses.
        raise ValueError(
            f"JAX {jax.__version__} cannot rewrite the StableHLO in {name_of(path)}: {first_line(error)}. Load it, "
            "save it again, and try the new file."
        ) from error
    convention = {"format": _FORMAT, "version": _VERSION, "entry": "main", **signature.to_json()}
    convention["checks_array"] = signature.results[-1]._asdict()
    weights = zip(signature.weights, arrays.values(), strict=True)
    files = {
        "model.mlir": module.encode(),
        "weights.safetensors": pack_arrays({s.name: a.astype(dtype_named(s.dtype), copy=False) for s, a in weights}),
    }
    with artifact.reading():
        about = artifact.manifest.get("model")
        if about:
            convention |= {key: about[key] for key in ("task", "task_options")}
            files["labels.json"] = json.dumps(about["labels"]).encode()
            entries = about["inputs"]
            prefixes = stored_names([entry["name"] for entry in entries])
            for entry, prefix, own in zip(entries, prefixes, input_files(entries, artifact.parts), strict=True):
                names = {name: re.sub(r"[^\w.-]", ".", f"{prefix}.{name}") for name in own}
                if len(signature.inputs) == 1 and TOKENIZER_FILE in names:
                    names[TOKENIZER_FILE] = TOKENIZER_FILE
                files |= dict(zip(names.values(), own.values(), strict=True))
                convention.setdefault("encodings", []).append(entry | {"files": names})
    files["signature.json"] = json.dumps(convention, indent=1).encode()
    _write_folder(folder, files)


def _write_folder(folder: PathLike, files: Mapping[str, bytes]) -> None:
    """Write the files, and remove any others that an earlier export left there."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise type(error)(f"Cannot make the folder '{folder}': {error.strerror}. Choose another place.") from None
    stale = _earlier_files(folder) - set(files)
    for left in list(Path(folder).iterdir()):  # So no name in signature.json can reach outside the folder.
        if left.name in stale:
            left.unlink(missing_ok=True)
    for name, data in files.items():
        with write_atomically(Path(folder, name)) as file:
            file.write(data)
