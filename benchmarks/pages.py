"""Putting measured tables into the manual."""

import re
from pathlib import Path

from fnets.runtime.files import write_atomically

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGE = DOCS / "results.md"


def table_of(rows):
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def print_table(rows):
    print(f"\n{table_of(rows)}\n", flush=True)


def publish(name, rows):
    """Print a table, and write it between `<!-- name -->` and `<!-- end -->` in the page of results."""
    print_table(rows)
    table = table_of(rows)
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    text, found = pattern.subn(lambda match: f"{match[1]}{table}\n{match[2]}", PAGE.read_text())
    if not found:
        raise ValueError(f"{PAGE} has no place marked <!-- {name} --> for this table.")
    with write_atomically(PAGE) as file:
        file.write(text.encode())
