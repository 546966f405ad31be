"""The files of a bundle, and the description that vouches for them. docs/format.md specifies both.

A bundle carries the code that reads it, so its format has no older versions to migrate.
"""

import concurrent.futures
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnets.runtime.archive import DamagedFile, read_archive, write_archive
from fnets.runtime.bundles.backend import IreeBackend
from fnets.runtime.bundles.processors import best_processor
from fnets.runtime.bundles.programs import Programs, Shape
from fnets.runtime.files import PathLike, file_checksum
from fnets.runtime.messages import show, show_path
from fnets.runtime.model import HostModel
from fnets.runtime.stored import input_files, stored_columns, stored_inputs, stored_output

WEIGHTS_FILE = "weights.irpa"
_DESCRIPTION_FILE = "bundle.zip"
_KIND = "bundle"
_VERSION = 1
_EDITABLE = {"requirements.txt"}  # Users add their own packages.
_KNOWN_BY_HASH = (3).to_bytes(4, "little")  # The flags in the header of a .pyc file.
_RUNTIME = "iree-base-runtime"


def program_file(processor: str, shape: Shape) -> str:
    return f"programs/{processor}-{shape.slots}x{shape.capacity}.vmfb"


def _files_in(folder: Path) -> set[str]:
    """All but the description, and what Python and file browsers leave behind."""
    names = {path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir()}
    kept = {name for name in names if "__pycache__" not in name.parts and name.name != ".DS_Store"}
    return {name.as_posix() for name in kept} - {_DESCRIPTION_FILE}


def write_description(folder: Path, description: Mapping[str, Any], parts: dict[str, bytes]) -> None:
    """Complete a folder that has all its other files. `parts` are the files of the model's inputs."""
    checksums = {name: file_checksum(folder / name) for name in sorted(_files_in(folder) - _EDITABLE)}
    bytecode = {path.relative_to(folder).as_posix(): file_checksum(path) for path in sorted(folder.rglob("*.pyc"))}
    listing = {"files": checksums, "bytecode": bytecode}
    write_archive(folder / _DESCRIPTION_FILE, _KIND, _VERSION, {**description, **listing}, parts)


def is_bundle(folder: Path) -> bool:
    """Whether the folder holds a bundle, sound or not, and no other file."""
    try:
        description, _ = read_archive(folder / _DESCRIPTION_FILE, _KIND, _VERSION)
    except (OSError, ValueError):
        return False
    return _files_in(folder) <= {*description["files"], *_EDITABLE}


def _is_shipped_bytecode(path: Path) -> bool:
    """A copy may leave the bytecode out, and Python then writes its own, which it knows by a time and not a hash."""
    try:
        with open(path, "rb") as file:
            return file.read(8)[4:] == _KNOWN_BY_HASH
    except OSError:
        return False


def _check_files(folder: Path, description: Mapping[str, Any]) -> None:
    bytecode = {name: own for name, own in description["bytecode"].items() if _is_shipped_bytecode(folder / name)}
    checksums = description["files"] | bytecode
    # Hashing a large file leaves other threads free to run, so the weights go first, while the tokenizer loads.
    for name in sorted(checksums, key=lambda name: name != WEIGHTS_FILE):
        if not (folder / name).is_file():
            finding = "is missing"
        elif file_checksum(folder / name) != checksums[name]:
            finding = "does not match its checksum"
        else:
            continue
        raise DamagedFile(f"The bundle {show_path(folder)} is damaged: {show(name, 80)} {finding}. Copy it again.")


def _check_runtime(wanted: str) -> None:
    """A compiled program suits only the version of IREE's runtime that came with its compiler."""
    try:
        found = importlib.metadata.version(_RUNTIME)
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if found != wanted:
        raise ImportError(f"This bundle needs {_RUNTIME} {wanted}, but found {found}. Install its requirements.txt.")


def backend_for(folder: Path, description: Mapping[str, Any], processor: str) -> IreeBackend:
    """The backend with the programs for this processor. It runs nothing until it is called."""
    shapes = [Shape(*shape) for shape in description["shapes"]]
    threaded = [Shape(*shape) for shape in description["threaded"]]
    bytecodes = {shape: (folder / program_file(processor, shape)).read_bytes() for shape in shapes}
    programs = Programs(bytecodes, folder / WEIGHTS_FILE, threaded)
    return IreeBackend(programs, description["signature"], description["max_tokens"])


def load_bundle(folder: PathLike) -> HostModel:
    """The model in a folder that `fnets bundle` wrote, which runs with IREE. It is code: load only what you trust."""
    folder = Path(folder)
    description, parts = read_archive(folder / _DESCRIPTION_FILE, _KIND, _VERSION)
    about = description["model"]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:  # A tokenizer takes as long to load as weights to check.
        checking = pool.submit(_check_files, folder, description)
        try:
            _check_runtime(description["iree"])
            inputs = stored_inputs(about["inputs"], input_files(about["inputs"], parts))
        finally:
            checking.result()
    backend = backend_for(folder, description, best_processor(description["processors"]))
    output = stored_output(about["task"], about["labels"], about["task_options"])
    return HostModel(inputs, backend, output, stored_columns(about["columns"]))
