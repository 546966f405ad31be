"""Save artifacts under the oldest JAX that fnets supports and open them under the newest, and the other way round.

It makes both environments with uv. The newest JAX needs a newer Python than the oldest does; without one it skips.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON_FOR_THE_NEWEST = (3, 12)
LENGTHS = [9, 0, 130, 1, 40]


def own_function(params, ids, scale):
    from fnets import ops

    vectors = ops.embedding(ids, params["table"])
    return {"vectors": vectors, "greatest": ops.sequence_pool(vectors, "max") * scale[:, None]}


def write(folder):
    import jax
    import numpy as np

    import fnets
    from tests.export import specimens

    expected = {}
    for name in specimens.MODULES:
        model = specimens.built_in(name)
        fnets.save(model, folder / f"{name}.fnets")
        expected[name] = specimens.answers(model, specimens.texts(LENGTHS))
    inputs = {"ids": fnets.Ragged.from_sequences([[1]]), "scale": np.ones(1, np.float32)}
    table = np.array([[1, 6], [5, 2], [3, 4]], np.float32)
    fnets.export.save_function(own_function, {"table": table}, folder / "function.fnets", inputs=inputs)
    (folder / "expected.json").write_text(json.dumps({"jax": jax.__version__, "answers": expected}))


def read(folder):
    import jax

    import fnets
    from fnets._engine import Replicas
    from tests.export import specimens

    Replicas.compile = specimens.quick_compile  # Each program runs once.

    def only_the_program(manifest, _):
        manifest["model"]["module"] = None

    stored = json.loads((folder / "expected.json").read_text())
    if stored["jax"] == jax.__version__:
        sys.exit(f"Both environments have JAX {jax.__version__}, so this proves nothing.")
    for name, expected in stored["answers"].items():
        for change in (only_the_program, specimens.without(".jax", ".stablehlo")):
            model = fnets.load(specimens.altered(folder / f"{name}.fnets", folder / "altered.fnets", change))
            specimens.assert_same_answers(specimens.answers(model, specimens.texts(LENGTHS)), expected)
    bare = specimens.altered(folder / "function.fnets", folder / "bare.fnets", specimens.without(".jax"))
    for path in (folder / "function.fnets", bare):
        result = fnets.export.load_function(path)(ids=[[0, 1], [], [2]], scale=[1, 1, 10])
        assert result["greatest"].tolist() == [[5, 6], [0, 0], [30, 40]]
        assert result["vectors"].to_list() == [[[1, 6], [5, 2]], [], [[3, 4]]]
    print(f"JAX {stored['jax']} to {jax.__version__}: {', '.join(stored['answers'])} and a function agree.", flush=True)


def newer_python():
    """The newest Python at hand that the newest JAX supports, or None."""
    names = [f"python3.{minor}" for minor in range(PYTHON_FOR_THE_NEWEST[1], 20)]
    installed = [
        *Path.home().glob(".pyenv/versions/3.*/bin/python"),
        *Path.home().glob(".local/share/uv/python/*/bin/python"),
    ]
    found = {}
    for python in filter(None, [sys.executable, *map(shutil.which, names), *installed]):
        said = subprocess.run([python, "--version"], capture_output=True, text=True).stdout
        if version := re.fullmatch(r"Python (\d+)\.(\d+)\.\d+\s*", said):
            found.setdefault((int(version[1]), int(version[2])), python)
    return found[max(found)] if max(found, default=()) >= PYTHON_FOR_THE_NEWEST else None


def make_environment(folder, python, *requirements):
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    subprocess.run([uv, "venv", "--quiet", "--python", python, folder], check=True)
    subprocess.run(
        [uv, "pip", "install", "-q", "--compile-bytecode", "--python", folder / "bin/python", *requirements], check=True
    )
    return folder / "bin/python"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    if step := parser.parse_args().step:
        sys.path.append(str(ROOT))
        {"write": write, "read": read}[step[0]](Path(step[1]))
        return
    if (python := newer_python()) is None:
        print(f"Skipped: the newest JAX needs Python {'.'.join(map(str, PYTHON_FOR_THE_NEWEST))}, and there is none.")
        return
    floors = re.findall(r'"(jax|jaxlib)>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())
    with tempfile.TemporaryDirectory() as folder:
        oldest = make_environment(Path(folder, "oldest"), sys.executable, ROOT, *map("==".join, floors))
        newest = make_environment(Path(folder, "newest"), python, ROOT)
        for writer, reader in ((oldest, newest), (newest, oldest)):
            subprocess.run([writer, __file__, "--step", "write", folder], check=True)
            subprocess.run([reader, __file__, "--step", "read", folder], check=True)


if __name__ == "__main__":
    main()
