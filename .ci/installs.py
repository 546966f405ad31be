"""Install fnets as a user would, in new environments outside the checkout, and run the demo and each task there.

From a built wheel with every direct dependency at its lower bound; and from git, on the newest Python here, beside
Transformers.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from across_jax import newer_python

ROOT = Path(__file__).resolve().parents[1]
UV = Path(sys.executable).with_name("uv")


def run(*command, cwd):
    subprocess.run(command, cwd=cwd, check=True, env=os.environ | {"XDG_CACHE_HOME": str(Path(cwd, "cache"))})


def try_out(folder, python, *requirements):
    subprocess.run([UV, "venv", "--quiet", "--python", python, folder], check=True)
    subprocess.run([UV, "pip", "install", "--quiet", "--python", folder / "bin/python", *requirements], check=True)
    assert list(folder.glob("lib/*/site-packages/fnets/py.typed")), "py.typed is missing"
    run(folder / "bin/fnets", "demo", cwd=folder)
    run(folder / "bin/python", ROOT / ".ci/each_task.py", cwd=folder)


if __name__ == "__main__":
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
        try_out(folder / "oldest", sys.executable, *folder.glob("*.whl"), *(need.replace(">=", "==") for need in needs))
        try_out(folder / "newest", newer_python() or sys.executable, f"git+{ROOT.as_uri()}", "transformers")
