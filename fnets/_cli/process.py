"""Settings that a library must leave alone, but a program that owns its process may choose."""

import contextlib
import io
import os
import re
import sys
from pathlib import Path

import jax

from fnets._core import cache_folder
from fnets._engine import keep_memory

_MOST_CACHED_BYTES = 1 << 30
_TORN_ENTRY = re.compile(r"Error reading persistent compilation cache entry for '([^'/]+)'")


def own_the_process() -> None:
    keep_memory()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A terminal has its own encoding. Files and pipes get UTF-8.
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            folder = cache_folder() / "compiled"
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError):  # With nowhere to keep them, compilations are only repeated.
            return
        _trim(folder)
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _trim(folder: Path) -> None:
    """Keep the compilations that were used last, up to the limit."""
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        entries, total = [(entry.stat(), entry.path) for entry in os.scandir(folder)], 0
        for about, path in sorted(entries, key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime)):
            if (total := total + about.st_size) > _MOST_CACHED_BYTES:
                os.unlink(path)


def heal_compilation_cache(warning: str) -> bool:
    """If this is JAX's warning of a torn entry, remove that function's entries, which JAX then writes again."""
    folder, torn = jax.config.jax_compilation_cache_dir, _TORN_ENTRY.match(warning)  # type: ignore[attr-defined]
    if not (torn and folder and os.path.isdir(folder)):
        return False
    try:
        for path in Path(folder).iterdir():
            if path.name.startswith(f"{torn[1]}-"):
                path.unlink(missing_ok=True)
    except OSError:
        return False
    return True
