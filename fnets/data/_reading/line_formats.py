"""The formats that go line by line: JSON Lines, fastText, CoNLL and plain texts."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from fnets._core import count_of, show
from fnets.data._limits import MAX_LENGTH, too_long
from fnets.data._reading.columns import key_of, number_of, roles_named
from fnets.data._reading.lines import Lines
from fnets.data._reading.source import Record, Request, Source, lines_of, rows_of
from fnets.data._reading.tables import item_records

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S*)[ \t]*")
_SPAN_TAG = re.compile(r"[BIESLU][-_]\S+")
_CAPITAL_TAG = re.compile(r"[A-Z][A-Z0-9$|+*_-]*|[^\w\s]+|-[A-Z]+-")
_MOST_LINES_TO_A_HEADER = 5
_HEADINGS = (
    {"word", "words", "token", "tokens", "text"},
    {"tag", "tags", "label", "labels", "ner", "nertag", "nertags"},
)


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
    def records() -> Iterator[Record]:
        for number, line in enumerate(lines, 1):
            if line.strip() or not request.labelled:
                labels = _FASTTEXT_LABEL.findall(line)
                label = labels if len(labels) > 1 else "".join(labels)
                yield number, _FASTTEXT_LABEL.sub("", line).strip(), label if request.labelled else None

    return Source(lines.name, records(), lines_of(lines.name))


def read_json(lines: Lines, request: Request) -> Source:
    """JSON Lines, or one JSON array of objects."""
    rest = iter(lines)
    numbered = ((number, line) for number, line in enumerate(rest, 1) if line.strip())
    first = next(numbered, None)
    items: Iterator[tuple[int, Any]]
    place = lines_of(lines.name)
    if first and re.match(r"\s*\[\s*(\{|$)", first[1]):
        items, place = enumerate(_parse(first[1] + "".join(rest), first[0], lines.name)), rows_of(lines.name)
    else:
        items = (
            (n, _parse(line.rstrip(), n, lines.name)) for n, line in itertools.chain([first] if first else [], numbered)
        )
    return Source(lines.name, item_records(items, request, lines.name, place), place)


def _parse(text: str, line: int, name: str) -> Any:
    try:
        return json.loads(text.lstrip("\ufeff"), strict=False)
    except json.JSONDecodeError as error:
        line, cause = line + error.lineno - 1, f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (RecursionError, ValueError):
        cause = "It nests too deeply, or has a number that is too long"
    raise ValueError(
        f"Line {line} of {name} is not valid JSON. {cause}. "
        'Write one object on each line, such as {"text": "A fine film.", "label": "pos"}.'
    )


def read_conll(lines: Lines, request: Request) -> Source:
    """A word on each line with its tag, and an empty line after each sentence."""
    rows = [fields for line in lines.head() if (fields := _conll_fields(line))]
    universal = bool(rows) and all(len(row) == 10 and re.fullmatch(r"[\d.-]+", row[0]) for row in rows)
    if len(request.text) > 1:
        raise ValueError(f"The words of {lines.name} cannot be joined from several CoNLL columns. Give one.")
    word = _conll_column(request.text[0] if request.text else None, 1 if universal else 0, lines.name)
    tag = _conll_column(request.label, 3 if universal else -1, lines.name)

    def records() -> Iterator[Record]:
        words: list[str] = []
        tags: list[str] = []
        start = width = size = 0
        for number, line in enumerate(itertools.chain(lines, [""]), 1):
            fields = _conll_fields(line)
            if fields == [] and words:
                yield start, words, tags if request.labelled else None
                words, tags, size = [], [], 0
            if not fields or (universal and not fields[0].isdigit()):
                continue
            if not width:
                width = len(fields)
                wanted = (word, tag) if request.labelled else (word,)
                if any(not -width <= c < width for c in wanted) or len({c % width for c in wanted}) < len(wanted):
                    raise ValueError(
                        f"Line {number} of {lines.name} has {count_of(width, 'column')}, so the word cannot be "
                        f"in column {word}{f' and the tag in column {tag}' * request.labelled}. Columns count from 0."
                    )
                if key_of(fields[word]) in _HEADINGS[0] and key_of(fields[tag]) in _HEADINGS[1]:
                    continue
            if len(fields) != width:
                raise ValueError(
                    f"Line {number} of {lines.name} has {count_of(len(fields), 'column')}, but the lines above have "
                    f"{width}. Give each word all its columns, with tabs between them if a word holds a space."
                )
            start = start if words else number
            size += len(fields[word]) + 1
            if size > MAX_LENGTH:
                raise too_long(f"The sentence that starts on line {start} of {lines.name}")
            words.append(fields[word])
            tags.append(fields[tag] if request.labelled else "")

    return Source(lines.name, records(), lines_of(lines.name))


def _conll_column(asked: str | int | None, default: int, name: str) -> int:
    number = default if asked is None else number_of(asked)
    if number is None:
        raise ValueError(f"The CoNLL columns of {name} have no names, such as {show(asked)}. Give a number, from 0.")
    return number


def _conll_fields(line: str) -> list[str] | None:
    """The columns of a line: none at the end of a sentence, and None for a comment."""
    line = line.strip(" \t\r\n")
    if not line.strip() or line.startswith("-DOCSTART-"):
        return []
    if "\t" in line:
        return [field.strip(" ") for field in line.split("\t") if field] if not line.startswith("# id ") else None
    if line.startswith("# ") and re.match(r"# (\S+( \S+)? ?= |newdoc|newpar|id )", line):
        return None
    return [field for field in line.split(" ") if field]  # "# # B-NP" is the word "#", not a comment.


def looks_like_conll(head: list[str]) -> bool:
    """Whether nearly all lines are a word and then the same number of columns, of which one holds tags."""
    parsed = [fields for line in head if (fields := _conll_fields(line)) is not None]
    rows = [fields for fields in parsed if fields]
    widths = sorted(map(len, rows))
    if not rows or (width := widths[len(widths) // 2]) < 2 or widths.count(width) < 0.8 * len(rows):
        return False
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
    if sum(" " in word for word in columns[0]) > len(rows) / 10:
        return False
    breaks = sum(bool(before) and not after for before, after in itertools.pairwise(parsed[:-1]))
    for column in columns[1:]:
        spans = sum(bool(_SPAN_TAG.fullmatch(tag)) for tag in column)
        if (spans or breaks) and spans + column.count("O") >= 0.9 * len(column):
            return True
        capitals = sum(bool(_CAPITAL_TAG.fullmatch(tag)) for tag in column)
        if (
            0 < breaks < len(rows) / 2
            and len(rows) >= 10
            and capitals == len(column)
            and any(len(t) > 1 and t.isalpha() for t in column)
        ):
            return True
    return False
