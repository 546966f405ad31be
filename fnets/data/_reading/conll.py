"""CoNLL and CoNLL-U: a word on each line with its tags, and an empty line after each sentence."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fnets._core import count_of, show, show_all
from fnets.data._limits import MAX_LENGTH, too_long
from fnets.data._reading.columns import WORD_NAMES, key_of, number_of
from fnets.data._reading.lines import Lines
from fnets.data._reading.source import Record, Request, Source, lines_of

_SPAN_TAG = re.compile(r"[BIESLUM][-_]\S+|\S+[-_][BIES]")
_CAPITAL_TAG = re.compile(r"[A-Z][A-Z0-9$|+*_-]*|[^\w\s]+|-[A-Z]+-")
_UNIVERSAL = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_DECLARATION = "# global.columns ="  # Of CoNLL-U Plus.
_TAG_NAME = re.compile(r"(ner?|[ux]?pos|chunk|bio|iob2?|entity)?(tag|label)s?|ner|[ux]?pos|chunk|bio|iob2?|entity")


class _Shape(NamedTuple):
    """What the first lines show, by which a comment is told from a word that starts with "#"."""

    width: int
    last_cells: frozenset[str]


def _split(line: str) -> list[str]:
    """Empty at the end of a sentence."""
    line = line.strip(" \t\r\n")
    if not line.strip() or line.startswith("-DOCSTART-"):
        return []
    return [cell.strip(" ") or cell for cell in line.split("\t" if "\t" in line else " ") if cell]


def _shape_of(head: list[str]) -> _Shape:
    rows = [cells for line in head if not line.startswith("#") and (cells := _split(line))]
    widths = collections.Counter(map(len, rows or filter(None, map(_split, head)))).most_common(1)
    return _Shape(widths[0][0] if widths else 0, frozenset(row[-1] for row in rows))


def _rows(lines: Iterable[str], shape: _Shape) -> Iterator[tuple[int, list[str]]]:
    """The number and the cells of each line that is no comment."""
    in_sentence = False
    for number, line in enumerate(lines, 1):
        cells = _split(line)
        if line.startswith("#") and (not in_sentence or line.startswith("# ")):
            is_tagged = cells[-1] in shape.last_cells or cells[-1] == "O" or _SPAN_TAG.fullmatch(cells[-1])
            if len(cells) != shape.width or (line.startswith("# ") and not (in_sentence or is_tagged)):
                continue
        if line.startswith(" ") and 0 < len(cells) == shape.width - 1:  # The word is a space.
            cells = [" ", *cells]
        in_sentence = bool(cells)
        yield number, cells


def _holds_spans(column: tuple[str, ...]) -> bool:
    spans = sum(bool(_SPAN_TAG.fullmatch(tag)) for tag in column)
    return spans > 0 and spans + column.count("O") >= 0.9 * len(column)


def _is_numbered(rows: list[list[str]]) -> bool:
    """Whether the first column counts each sentence's words. CoNLL-U also has ranges, such as 1-2, and decimals."""
    sentences = [[row[0] for row in own] for filled, own in itertools.groupby(rows, bool) if filled]
    if not sentences or not all(re.fullmatch(r"\d{1,9}([-.]\d+)?", x) for own in sentences for x in own):
        return False
    counts = [[int(x) for x in own if x.isdigit()] for own in sentences]
    return all(own == list(range(own[0], own[0] + len(own))) and own[0] <= 1 for own in counts if own)


def _columns(head: list[str], shape: _Shape, request: Request, name: str) -> tuple[int, int, bool]:
    """Those of the words and the tags, and whether the lines are CoNLL-U's."""
    rows = [cells for _, cells in _rows(head, shape)]
    declared = head[0].removeprefix(_DECLARATION).lower().split() if "".join(head[:1]).startswith(_DECLARATION) else []
    is_universal = shape.width == len(_UNIVERSAL) and all(re.fullmatch(r"[\d.-]+", row[0]) for row in rows if row)
    names = declared or list(_UNIVERSAL if is_universal else ())
    columns = list(zip(*(row for row in rows if len(row) == shape.width), strict=True))
    word, tag = int(shape.width > 1 + request.labelled and _is_numbered(rows)), -1
    spans = [number for number, column in enumerate(columns) if number > word and _holds_spans(column)]
    if "form" in names:
        word, tag = names.index("form"), names.index("upos") if "upos" in names else -1
    elif word and spans and not request.text:  # Any later ones have nested spans, or notes.
        tag = spans[0]
    elif spans and spans[-1] != shape.width - 1 and request.labelled and request.label is None:
        request.notices.add(
            f"Read the tags from the last column of {name}, but column {spans[0]} has tags of spans. Choose with "
            f"label={spans[0]} or label=-1 (--label)."
        )

    def asked(column: str | int | None, default: int) -> int:
        if column is not None and str(column).lower() in names:
            return names.index(str(column).lower())
        if (number := default if column is None else number_of(column)) is None:
            known = f"are {show_all(names)}, and not" if names else "have no names, such as"
            raise ValueError(f"The CoNLL columns of {name} {known} {show(column)}. Give a number, from 0.")
        return number

    return asked(next(iter(request.text), None), word), asked(request.label, tag), names[:1] == ["id"]


def read_conll(lines: Lines, request: Request) -> Source:
    if len(request.text) > 1 or request.more_labels:
        raise ValueError(f"The words or tags of {lines.name} cannot be joined from several CoNLL columns. Give one.")
    shape = _shape_of(lines.head())
    word, tag, is_universal = _columns(lines.head(), shape, request, lines.name)

    def check_columns(number: int, width: int) -> None:
        wanted = (word, tag) if request.labelled else (word,)
        if any(not -width <= c < width for c in wanted) or len({c % width for c in wanted}) < len(wanted):
            raise ValueError(
                f"Line {number} of {lines.name} has {count_of(width, 'column')}, so the word cannot be "
                f"in column {word}{f' and the tag in column {tag}' if request.labelled else ''}. Columns count from 0."
            )

    def records() -> Iterator[Record]:
        words, tags, start, width, size = list[str](), list[str](), 0, 0, 0
        for number, cells in _rows(itertools.chain(lines, [""]), shape):
            if not cells and words:
                yield start, words, tags if request.labelled else None
                words, tags, size = [], [], 0
            if not cells or (is_universal and re.fullmatch(r"\d+[-.]\d+", cells[0])):
                continue
            if not width:
                check_columns(number, width := len(cells))
                if key_of(cells[word]) in {"text", "form", *WORD_NAMES} and any(
                    map(_TAG_NAME.fullmatch, map(key_of, cells))
                ):
                    continue
            if len(cells) != width:
                raise ValueError(
                    f"Line {number} of {lines.name} has {count_of(len(cells), 'column')}, but the lines above have "
                    f"{width}. Give each word all its columns, with tabs between them if a word holds a space."
                )
            start, size = start if words else number, size + len(cells[word]) + 1
            if size > MAX_LENGTH:
                raise too_long(f"The sentence that starts on line {start} of {lines.name}")
            words.append(cells[word])
            tags.append(cells[tag] if request.labelled else "")

    return Source(lines.name, records(), lines_of(lines.name))


def looks_like_conll(head: list[str]) -> bool:
    """Whether nearly all lines are a word and then the same number of columns, of which one holds tags."""
    shape = _shape_of(head)
    parsed = [cells for _, cells in _rows(head, shape)]
    rows = [cells for cells in parsed if cells]
    columns = list(zip(*(row for row in rows if len(row) == shape.width), strict=True))
    if len(columns) < 2 or len(columns[0]) < 0.8 * len(rows) or sum(" " in x for x in columns[0]) > len(rows) / 10:
        return False
    breaks = sum(bool(before) and not after for before, after in itertools.pairwise(parsed[:-1]))
    has_sentences = 0 < breaks < len(rows) / 2 and len(rows) >= 10
    return any(
        _holds_spans(column)
        or (breaks and column.count("O") >= 0.9 * len(column))
        or (has_sentences and all(map(_CAPITAL_TAG.fullmatch, column)) and any(x[1:].isalpha() for x in column))
        for column in columns[1:]
    )
