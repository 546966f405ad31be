"""Run the whole suite under the newest JAX, which is what Python 3.12 and later install.

The tests that the arguments name run under the compiler that users get, and the others under the quick settings.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from across_jax import PYTHON_FOR_THE_NEWEST, ROOT, make_environment, newer_python

if __name__ == "__main__":
    if not (kernels := sys.argv[1:]):
        sys.exit("Name the tests that need the compiler that users get, as `make test-newest` does.")
    if (python := newer_python()) is None:
        sys.exit(f"The newest JAX needs Python {'.'.join(map(str, PYTHON_FOR_THE_NEWEST))} or later. Install one.")
    with tempfile.TemporaryDirectory() as folder:
        python = make_environment(Path(folder, "newest"), python, "--editable", f"{ROOT}[dev]")
        subprocess.run([python, "-c", "import jax; print('JAX', jax.__version__)"], check=True)
        pytest = [python, "-m", "pytest", "-q", "-n", "2", "--dist", "worksteal"]
        stock = subprocess.run([*pytest, *kernels], cwd=ROOT, env=os.environ | {"FNETS_TEST_COMPILER": "stock"})
        quick = subprocess.run([*pytest, *(f"--ignore={path}" for path in kernels)], cwd=ROOT)
        sys.exit(stock.returncode or quick.returncode)
