"""Settings that a library must leave alone, but a program that owns its process may choose."""

import os
import re
from pathlib import Path

import jax

from fnets._commands import write_utf8
from fnets._engine import keep_memory
from fnets.runtime import cache_folder

_MOST_CACHED_BYTES = 256 << 20  # JAX looks at every entry before it adds one.
_TORN_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '([^'/]+)'")
_LOST_TIME_OF_USE = re.compile(r"Error writing persistent compilation cache entry .*FileNotFoundError.*-atime")


def own_the_process() -> None:
    keep_memory()
    write_utf8()
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            folder = cache_folder() / "compiled"
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError):  # With nowhere to keep them, compilations are only repeated.
            return
        jax.config.update("jax_compilation_cache_max_size", _MOST_CACHED_BYTES)
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def heal_compilation_cache(warning: str) -> bool:
    """If this is JAX's warning of what a killed process left in the cache, remove that. JAX then writes it again."""
    folder = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    if not (folder and os.path.isdir(folder)):
        return False
    torn = _TORN_ENTRY.match(warning)
    if torn:
        broken = [path for path in Path(folder).iterdir() if path.name.startswith(f"{torn[1]}-")]
    elif _LOST_TIME_OF_USE.match(warning):
        broken = [path for path in Path(folder).glob("*-cache") if not _time_of_use(path).exists()]
    else:
        return False
    try:
        for path in broken:
            path.unlink(missing_ok=True)
    except OSError:
        return False
    return True


def _time_of_use(entry: Path) -> Path:
    return entry.with_name(entry.name.removesuffix("-cache") + "-atime")
