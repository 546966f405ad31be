"""Running the examples on a page of the manual, today's or a release's, and checking the results that they show."""

import ast
import csv
import itertools
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import fnets

RESULT = "# → "
HUB_NAME = re.compile(r"(?:sentence-transformers|cross-encoder|HuggingFaceTB)/[\w-]+")


def names_in_the_reference(checkout):
    """Such as "fnets.ops.dropout" and "fnets.Model.predict"."""
    names = []
    for line in (checkout / "docs/api.md").read_text().splitlines():
        if heading := re.fullmatch(r"## `(.+)`", line):
            module = heading[1]
        elif entry := re.match(r"- `(\w+)", line):
            owner = f"{module}.{entry[1]}"
            names.append(owner)
        elif line.startswith("  - `."):
            members = re.findall(r"(?:- |`, )`(\.\w+)", line.partition("`: ")[0])
            names += [owner + member for member in members]
    return names


def pages_of(checkout):
    return [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]


def blocks(text):
    return list(re.finditer(r"^```(python|sh)\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def examples_in(page):
    """The lines of a page's blocks of code, with their fences."""
    return [line for block in blocks(page.read_text()) for line in block[0].splitlines()]


def agrees(actual, shown):
    """A float that is shown may be rounded to two places."""
    actual = actual.tolist() if hasattr(actual, "tolist") else actual
    if isinstance(shown, list | tuple):
        return isinstance(actual, list | tuple) and len(actual) == len(shown) and all(map(agrees, actual, shown))
    return abs(actual - shown) < 0.005 if isinstance(shown, float) else actual == shown


def run_python(source, page, names):
    lines, checked = source.splitlines(), 0
    for statement in ast.parse(source).body:
        if shown := lines[statement.end_lineno - 1].partition(RESULT)[2]:
            actual = eval(compile(ast.Expression(statement.value), page, "eval"), names)
            assert agrees(actual, ast.literal_eval(shown)), f"line {statement.lineno} gives {actual!r}"
            checked += 1
        else:
            exec(compile(ast.Module([statement], []), page, "exec"), names)
    assert checked == source.count(RESULT), "A result stands inside a statement."


def run_shell(source):
    """The commands of `make` and `pip` have checks of their own in .ci/run."""
    script = "\n".join(line for line in source.splitlines() if not line.startswith(("make ", "pip ")))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    settings = {"PATH": path, "PORT": str(port), "XDG_CACHE_HOME": str(Path("../cache").resolve())}
    settings["HF_HOME"] = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    if compiled := jax.config.jax_compilation_cache_dir:
        settings["JAX_COMPILATION_CACHE_DIR"] = compiled
    command = ["bash", "-euo", "pipefail", "-c", script]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for shown in re.findall(f"{RESULT}(.*)", script):
        assert any(line.startswith(shown) for line in result.stdout.splitlines()), result.stdout


def write_table(name, *rows):
    with open(name, "w", newline="") as file:
        csv.writer(file).writerows(rows)


def write_synthetic_files():
    """Those that the manual names."""
    train, rng = fnets.data.sample("train"), np.random.default_rng(0)
    write_table("reviews.csv", ("review", "label"), *train)
    write_table("held-out.csv", ("review", "label"), *fnets.data.sample("test"))
    write_table("few.csv", ("review", "label"), *train[:8])

    buyers = zip(rng.uniform(10, 50, 600), rng.choice(["toys", "books", "garden"], 600), strict=True)
    sales = [(rng.choice(["Fine.", "It came."]), age, kind, age / 10 + (kind == "toys")) for age, kind in buyers]
    write_table("shop.csv", ("review", "age", "department", "rating"), *sales)

    words = ["".join(letters) for letters in itertools.product("abcd", repeat=3)]
    write_table("words.csv", ("source", "target"), *[(word, " ".join(word[::-1].upper())) for word in words] * 2)

    people = ["Ann B-PER\nLee I-PER", "Bo B-PER", "Cy B-PER\nDay I-PER", "Eve B-PER"]
    pairs = itertools.product(people, ["Rome", "Lima", "Oslo"])
    Path("names.conll").write_text("".join(f"{who}\nlives O\nin O\n{where} B-LOC\n\n" for who, where in pairs) * 2)


def download_or_skip(name):
    try:
        fnets.pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def run_examples(text, name):
    """In the current folder. Tracebacks give this name, with the lines of the text."""
    for model in set(HUB_NAME.findall("".join(block[2] for block in blocks(text)))):
        download_or_skip(model)
    write_synthetic_files()
    names = {"__name__": "__main__"}
    for block in blocks(text):
        if block[1] == "sh":
            run_shell(block[2])
        else:
            run_python("\n" * text.count("\n", 0, block.start(2)) + block[2], name, names)
