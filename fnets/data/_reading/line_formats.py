"""The formats with a text on each line: fastText, and plain texts."""

import re
from collections.abc import Iterator

from fnets.data._reading.columns import key_of, roles_named
from fnets.data._reading.lines import Lines
from fnets.data._reading.source import Record, Request, Source, lines_of

_MOST_LINES_TO_A_HEADER = 5


def read_plain(lines: Lines, request: Request) -> Source:
    if request.labelled:
        raise ValueError(f"Plain lines of text have no labels, so {lines.name} cannot be read as examples that way.")

    def records() -> Iterator[Record]:
        unsure = request.format is None
        for number, line in enumerate(lines, 1):
            if unsure and number <= _MOST_LINES_TO_A_HEADER and (format := _table_format(line, number, request)):
                unsure = False
                request.notices.add(
                    f"Read each line of {lines.name} as one text, but line {number} looks like part of a table. If it "
                    f"is one, give the format {format!r} (--format {format}); if not, 'lines'."
                )
            yield number, line.rstrip("\r\n"), None

    return Source(lines.name, records(), lines_of(lines.name))


def _table_format(line: str, number: int, request: Request) -> str | None:
    """The format in which this line would name a text column."""
    if re.match(r'\s*\{\s*"[^"]*"\s*:', line):
        return "jsonl"
    cells = [cell.strip('"') for cell in re.split("[,\t;|]", line[:1000].strip())]
    named = roles_named(cells, request)
    if len(cells) == 1:
        is_header = number == 1 and key_of(cells[0]) in ("text", *map(key_of, request.trained.text))
    else:
        is_header = named == 2 or (named == 1 and not any(cell.startswith(" ") for cell in cells))
    return ("tsv" if "\t" in line else "csv") if is_header else None


def read_fasttext(lines: Lines, request: Request) -> Source:
    end = re.escape(request.separator or " ")
    marked = re.compile(rf"(?<![^\s{end}])__label__([^\s{end}]*)[ \t]*{end}?[ \t]*")

    def records() -> Iterator[Record]:
        for number, line in enumerate(lines, 1):
            if line.strip() or not request.labelled:
                labels = marked.findall(line)
                label = labels if len(labels) > 1 else "".join(labels)
                yield number, marked.sub("", line).strip(), label if request.labelled else None

    return Source(lines.name, records(), lines_of(lines.name))
