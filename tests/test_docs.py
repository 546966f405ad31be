"""Every example in the README, the manual and the docstrings runs and gives what it shows, and every link leads on."""

import doctest
import importlib.util
import json
import pkgutil
import re
from pathlib import Path

import jax
import pytest

import fnets
from tests.manual import examples_in, pages_of, run_examples, run_python

ROOT = Path(__file__).resolve().parents[1]
PAGES = pages_of(ROOT)
MODULES = [found.name for found in pkgutil.walk_packages(fnets.__path__, "fnets.") if found.name != "fnets.__main__"]


@pytest.fixture(autouse=True)
def as_a_user_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples_in(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page):
    run_examples(page.read_text(), page)


@pytest.mark.parametrize("source", ["1 + 1  # → 3", "[0.5, 2]  # → [0.51, 2]", "[1]  # → [1, 1]", "'1'  # → 1"])
def test_a_wrong_result_is_noticed(source):
    with pytest.raises(AssertionError, match="line 1 gives"):
        run_python(source, "page", {})


@pytest.mark.thinned("fnets._core", "fnets.data", "fnets.metrics")
@pytest.mark.parametrize(
    "name", [name for name in MODULES if ">>>" in Path(importlib.util.find_spec(name).origin).read_text()]
)
def test_the_examples_of_docstrings_run(name):
    result = doctest.testmod(importlib.import_module(name))
    assert result.attempted and not result.failed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def markdown_of(page):
    if page.suffix == ".md":
        return page.read_text()
    cells = json.loads(page.read_text())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


@pytest.mark.parametrize(
    "page", sorted({*PAGES, *ROOT.glob("*.md"), *ROOT.glob("notebooks/*.ipynb")}), ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", markdown_of(page), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
