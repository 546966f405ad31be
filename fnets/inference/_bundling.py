"""Writing a model's artifact out as a folder that runs without JAX."""

import compileall
import importlib.metadata
import py_compile
import shutil
from pathlib import Path
from typing import Any

from fnets._engine import LEAST_TOKENS
from fnets._export import Artifact, check_size, choose_shapes, write_programs
from fnets.inference._bundle_check import bundle_difference
from fnets.inference._loading import load
from fnets.inference._model import Model
from fnets.inference._storable import users_classes
from fnets.runtime import (
    Input,
    PathLike,
    Words,
    backend_for,
    check_folder,
    choose_processors,
    import_extra,
    is_bundle,
    is_ragged,
    name_of,
    write_description,
    write_folder_atomically,
)

_WHAT = "a bundle"
_PACKAGE = Path(__file__).parents[1]
# The runtime, and the reader, the server and the commands around it.
_COPIED = ("__init__.py", "_version.py", "runtime", "_tables", "_examples", "_views", "data", "_serving", "_commands")
_PINNED = ("iree-base-runtime", "tokenizers")  # Another version could give other answers, or none.
_UNPINNED = (
    "numpy>=2.0",
    "ml-dtypes!=0.7.0; python_version < '3.12'",  # IREE imports it, and that version is slow to import.
    "safetensors>=0.6.2",
    "markupsafe>=3",
    "starlette>=1.0",
    "uvicorn>=0.40",
    "httptools>=0.7",
    "uvloop>=0.21; sys_platform != 'win32'",
    "msgspec>=0.19",
    "prometheus-client>=0.21",
)
_DESCRIBED = ("task", "labels", "task_options", "columns", "inputs")
_IDS_FOR_A_WORD = 8  # A `Tagger` reads a word's id, and then its letters.
# One statement, so that a copy which is cut short is a syntax error, and does not end in silence as a success.
_MAIN = """\
try:  # A model that runs without JAX. Install requirements.txt, and run: python THIS_FOLDER --help
    import sys
    from pathlib import Path

    if sys.version_info < (3, 11):
        raise RuntimeError("it needs Python 3.11 or newer")
    from fnets._commands import run_bundle

    sys.exit(int(run_bundle(Path(__file__).parent)))
except Exception as error:
    remedy = "Install its requirements.txt, or copy it again"
    print(f"fnets: error: The bundle cannot start: {error}. {remedy}.", file=sys.stderr)
    sys.exit(2)
"""


def _refuse_unsuitable(model: Model, path: PathLike) -> None:
    kinds = users_classes(model.task_spec, model.inputs)
    if kinds:
        raise ValueError(
            f"{name_of(path)} needs your class {kinds[0].__name__}, but a bundle holds only the code of fnets. Run "
            "it with fnets.load."
        )
    if model.task_spec.searches and not model.task_spec.per_token:
        raise ValueError(
            f"{name_of(path)} searches for its answers, and IREE cannot compile a search. Run it with fnets serve."
        )


def _window_of(one: Input) -> int:
    """The most tokens in a window, if a long text comes in windows. Otherwise 0."""
    if isinstance(one, Words) and one.sentences is not None:
        return one.max_length or 0
    return 0


def _room_for(one: Input, max_tokens: int) -> int:
    """The capacity in which the longest example of this input fits."""
    probe = one.probes()[-1]
    max_length = getattr(one, "max_length", None)
    if not is_ragged(probe):
        return max_tokens
    if probe.levels == 1:
        return min(max_tokens, max_length or max_tokens)
    if _window_of(one):
        return max_tokens
    return max_tokens * _IDS_FOR_A_WORD


def _write_code(folder: Path) -> None:
    """Copy the code with its bytecode, so that the first answer is quick in a folder that cannot be written to."""
    for name in _COPIED:
        source = _PACKAGE / name
        files = sorted(source.rglob("*.py")) if source.is_dir() else [source]
        for file in files:
            target = folder / file.relative_to(_PACKAGE.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
    by_hash = py_compile.PycInvalidationMode.CHECKED_HASH  # A copy has other times.
    compileall.compile_dir(folder, quiet=2, stripdir=folder, invalidation_mode=by_hash)
    (folder / "__main__.py").write_text(_MAIN)
    pinned = [f"{name}=={importlib.metadata.version(name)}" for name in _PINNED]
    (folder / "requirements.txt").write_text("".join(f"{line}\n" for line in [*pinned, *_UNPINNED]))


def write_bundle(path: PathLike, folder: PathLike, *, max_tokens: int = 4096, cpu: str | None = None) -> None:
    """Write a saved model as a folder that runs without JAX: `python FOLDER predict` or `python FOLDER serve`.

    IREE compiles the program for a few shapes, and each is checked against the model. The folder appears whole or not
    at all, and replaces only an earlier bundle. It needs the extra `iree`.

    Args:
        path: an artifact of `save`. A model that searches, or has a task or an input of your own, is refused.
        max_tokens: the most tokens in a sequence, or words for a tagger. A longer one is an error. An encoder
            first cuts a text to its own `max_length` or, if it tags, reads a text of any length in windows.
        cpu: the oldest processor to run on: "x86-64-v2", "x86-64-v3", "x86-64-v4" or "arm64". On x86-64 the default
            is v3, which has AVX2. A large model is also compiled for this machine's own level, if that is newer.
    """
    check_size("max_tokens", max_tokens, 1)
    check_folder(folder, is_bundle, _WHAT)
    import_extra("iree.compiler", "iree", "Writing a bundle")
    model = load(path, platform="cpu", devices=1)
    _refuse_unsuitable(model, path)
    is_large = model.backend.weights.is_large
    processors = choose_processors(cpu, with_newest=is_large)
    artifact = Artifact.read(path)
    max_tokens = max(max_tokens, *map(_window_of, model.inputs.values()))
    room = max(_room_for(one, max_tokens) for one in model.inputs.values())
    shapes = choose_shapes(artifact.signature, room, max_tokens)
    if not artifact.signature.capacities:  # It was saved with a capacity.
        max_tokens = min(max_tokens, shapes[-1].capacity)
    description: dict[str, Any] = {
        "model": {key: artifact.manifest["model"][key] for key in _DESCRIBED},
        "signature": artifact.manifest["signature"],
        "shapes": shapes,
        "threaded": [shape for shape in shapes if is_large and shape.capacity <= LEAST_TOKENS],
        "max_tokens": max_tokens,
        "processors": processors,
        "iree": importlib.metadata.version("iree-base-runtime"),
    }
    input_parts = {name: data for name, data in artifact.parts.items() if "/" in name}
    with write_folder_atomically(folder, is_bundle, _WHAT) as draft:
        write_programs(artifact, shapes, processors, draft)
        _write_code(draft)
        write_description(draft, description, input_parts)
        backends = [backend_for(draft, description, processor) for processor in processors]
        difference = bundle_difference(model, backends, artifact)
        if difference:
            raise ValueError(
                f"{name_of(folder)} was not written, because IREE gives other answers than the model: {difference}. "
                "Run the model with fnets serve."
            )
