"""The tiers of docs/architecture.md, and the public names."""

import ast
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
TIERS = [
    "_concurrency _extras _files _ids _inputs _lookups _markup _names _ragged _ragged_views _shapes _version "
    "_watch _messages _tags concurrency",
    "_backward _engine data metrics ops optimizers",
    "layers parallel",
    "_inference inference models",
    "_artifacts _pretrained export plots training",
    "__init__ __main__ _cli _commands _predictions",
]
TIER = {part: number for number, parts in enumerate(TIERS) for part in parts.split()}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    "part",
    sorted({path.stem for path in ROOT.glob("fnets/*") if path.suffix == ".py" or (path / "__init__.py").exists()}),
)
def test_imports_point_down(part):
    for path in [*ROOT.glob(f"fnets/{part}.py"), *ROOT.glob(f"fnets/{part}/*.py")]:
        for name in imports(path):
            package, _, rest = name.partition(".")
            assert package != "pickle" and not name.startswith("jax._src"), (path, name)
            assert package != "flax" or part in ("layers", "models"), (path, name)
            if package == "fnets":
                other = rest.partition(".")[0] or "__init__"
                assert TIER[other] <= TIER[part], (path, name)
                assert other != "training" or part not in ("export", "_artifacts"), (path, name)


def test_the_reference_lists_todays_public_names():
    expected = runpy.run_path(str(ROOT / "docs/api.py"))["reference"]()
    assert (ROOT / "docs/api.md").read_text() == expected, "Run: python docs/api.py"


def test_importing_changes_no_setting_and_starts_no_backend():
    program = """
import os, jax
before = dict(jax.config.values), dict(os.environ)
import fnets
for name in fnets.__all__:
    getattr(fnets, name)
assert {name: jax.config.values[name] for name in before[0]} == before[0] and dict(os.environ) == before[1]
assert len(fnets.parallel.get_places(3)) == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True)
