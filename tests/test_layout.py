"""The layout of docs/architecture.md, and the public names."""

import ast
import graphlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import fnets

ROOT = Path(__file__).resolve().parents[1]
# From the bottom. A part imports only from the lines before its own.
TIERS = [
    "_version runtime",
    "_views _tables _serving",
    "_core _examples",
    "_concurrency inputs ops metrics optimizers",
    "_engine concurrency layers plots",
    "_export models parallel tasks training",
    "data recipes",
    "inference _commands",
    "export fitting",
    "_cli sklearn",
    "__init__ __main__",
]
TIER = {part: number for number, parts in enumerate(TIERS) for part in parts.split()}
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in sorted(ROOT.glob("fnets/**/*.py"))
}


def imports(tree):
    """The dotted name of all that is imported anywhere in the file."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    """`from package import name` gives the name that the package exports, even if it has a file of that name."""
    sources = (node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module != "fnets")
    packages = (name for name in imports(tree) if name.count(".") == 1 and name in SOURCES)
    plain = (alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names)
    return {name for name in (*sources, *packages, *plain) if name.startswith("fnets.")}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def without_type_checking(tree):
    """An import that only a type checker follows is no dependency."""
    for_types = [node for node in tree.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"]
    return ast.Module([node for node in tree.body if node not in for_types], [])


def faults(sources):
    sources = {module: without_type_checking(tree) for module, tree in sources.items()}
    for module, tree in sources.items():
        for other in own_imports(tree):
            if part_of(other) != part_of(module) and TIER[part_of(other)] >= TIER[part_of(module)]:
                yield f"{module} imports {other}, which is not below it"
            if not f"{module}.".startswith(other.rpartition(".")[0] + "."):
                yield f"{module} reaches past an __init__.py for {other}"
    try:
        graphlib.TopologicalSorter({module: own_imports(tree) for module, tree in sources.items()}).prepare()
    except graphlib.CycleError as error:
        yield f"a cycle: {error.args[1]}"


def test_imports_point_down_through_packages_and_in_no_cycle():
    assert list(faults(SOURCES)) == []


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("module", "line", "fault"),
    [
        ("fnets.data._vectors", "from fnets.fitting import fit", "not below it"),
        ("fnets.parallel", "from fnets._engine.runner import Runner", "reaches past"),
        ("fnets.data._vectors", "from fnets.runtime.lines import Lines", "reaches past"),
        ("fnets._engine.packing", "from fnets._engine.runner import Runner", "a cycle"),
    ],
)
def test_each_kind_of_fault_is_found(module, line, fault):
    assert any(fault in found for found in faults(SOURCES | {module: ast.parse(line)}))


def test_flax_and_the_private_parts_of_jax_stay_where_they_belong():
    for module, tree in SOURCES.items():
        for name in imports(tree):
            assert name != "pickle" and not name.startswith("jax._src"), module
            assert not name.startswith("flax") or part_of(module) in ("layers", "models"), module


def test_only_compat_names_what_jax_may_change():
    unstable = re.compile(r"jax\.(_src|core|experimental|extend|interpreters|lib)\b")
    for module, tree in SOURCES.items():
        used = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        assert module == "fnets._core.compat" or not list(filter(unstable.match, [*imports(tree), *used])), module


@pytest.mark.parametrize(
    ("part", "unknown"),
    [
        ("_tables", "Task Input TASKS INPUTS Dataset"),
        ("training", "Task Input Dataset Tokenizer Model Recipe"),
        ("models", "Task Dataset Recipe"),
    ],
)
def test_a_part_imports_nothing_that_it_should_not_know(part, unknown):
    trees = [tree for module, tree in SOURCES.items() if part_of(module) == part]
    imported = {name.rpartition(".")[2] for tree in trees for name in imports(tree)}
    assert trees and not imported & set(unknown.split())


def private_names(tree):
    """Those that a file defines or assigns, and those that it uses on anything but `self`, `cls` and `super()`."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.ImportFrom):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            used.add(node.attr)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            defined.add(node.attr)
    return [{name for name in names if re.fullmatch(r"_[a-zA-Z]\w*", name)} for names in (defined, used)]


def test_no_file_reaches_into_the_private_names_of_another():
    names = {module: private_names(tree) for module, tree in SOURCES.items()}
    names["fnets._core.ragged"][0] |= {"_store", "_offsets"}  # A Ragged inherits these.
    own = set().union(*(defined for defined, _ in names.values())) - {"_replace"}  # Every named tuple has that.
    reached = {module: (used - defined) & own for module, (defined, used) in names.items()}
    assert {module: found for module, found in reached.items() if found} == {}


def test_no_other_file_tests_for_the_name_of_a_task_or_an_input():
    kinds = [*fnets.tasks.TASKS.values(), *fnets.runtime.INPUTS.values()]
    names = {kind.name for kind in kinds if kind.__module__.startswith("fnets")}
    for module, tree in SOURCES.items():
        for test in (node for node in ast.walk(tree) if isinstance(node, ast.Compare)):
            constants = {node.value for node in ast.walk(test) if isinstance(node, ast.Constant)}
            subjects = {getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(test)}
            is_about_a_name = subjects & {"task", "task_spec", "input", "name"} and "methods" not in subjects
            assert not (constants & names and is_about_a_name), (module, test.lineno)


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
