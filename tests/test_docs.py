"""Every example in the README, the manual and the docstrings runs, and every link leads somewhere."""

import doctest
import importlib.util
import pkgutil
import re
from pathlib import Path

import jax
import pytest

import fnets

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [found.name for found in pkgutil.walk_packages(fnets.__path__, "fnets.") if found.name != "fnets.__main__"]


def blocks(page):
    return list(re.finditer(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.fixture(autouse=True)
def as_a_user_has_it(tmp_path, monkeypatch, shared_compilations):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize(
    "page",
    [PAGES[0], *(pytest.param(page, marks=pytest.mark.slow) for page in PAGES[1:] if blocks(page))],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run(page):
    names = {"__name__": "__main__"}
    for block in blocks(page):
        lines_before = block.string.count("\n", 0, block.start(1))
        exec(compile("\n" * lines_before + block[1], page, "exec"), names)


@pytest.mark.parametrize(
    "name", [name for name in MODULES if ">>>" in Path(importlib.util.find_spec(name).origin).read_text()]
)
def test_the_examples_of_docstrings_run(name):
    result = doctest.testmod(importlib.import_module(name))
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", prose):
        assert (page.parent / target).exists(), target
