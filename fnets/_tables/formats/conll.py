"""CoNLL and CoNLL-U: a word on each line with its tags, and an empty line after each sentence."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fnets._tables.formats.base import Format
from fnets._tables.names import WORD_NAMES, key_of, number_of
from fnets._tables.options import ColumnName, Query, Wanted
from fnets._tables.table import Row, Table, labelled_texts, lines_of
from fnets.runtime import MAX_LENGTH, Lines, count_of, show, show_all, too_long

_SPAN_TAG = re.compile(r"[BIESLUM][-_]\S+|\S+[-_][BIES]")
_CAPITAL_TAG = re.compile(r"[A-Z][A-Z0-9$|+*_-]*|[^\w\s]+|-[A-Z]+-")
_UNIVERSAL = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_DECLARATION = "# global.columns ="  # Of CoNLL-U Plus.
_TAG_NAME = re.compile(r"(ner?|[ux]?pos|chunk|bio|iob2?|entity)?(tag|label)s?|ner|[ux]?pos|chunk|bio|iob2?|entity")


class _LineShape(NamedTuple):
    """What the first lines show, by which a comment is told from a word that starts with "#"."""

    width: int
    last_cells: frozenset[str]


def _split(line: str) -> list[str]:
    """The line's cells. A line that ends a sentence has none."""
    line = line.strip(" \t\r\n")
    if not line.strip() or line.startswith("-DOCSTART-"):
        return []
    separator = "\t" if "\t" in line else " "
    return [cell.strip(" ") or cell for cell in line.split(separator) if cell]


def _shape_of(head: list[str]) -> _LineShape:
    split_lines = (_split(line) for line in head if not line.startswith("#"))
    rows = [cells for cells in split_lines if cells]
    last_cells = frozenset(row[-1] for row in rows)
    if not rows:  # Every word may start with "#".
        rows = [cells for cells in map(_split, head) if cells]
    widths = collections.Counter(map(len, rows))
    usual_width = max(widths, key=lambda width: widths[width], default=0)
    return _LineShape(usual_width, last_cells)


def _rows(lines: Iterable[str], shape: _LineShape) -> Iterator[tuple[int, list[str]]]:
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


def _columns_of(rows: list[list[str]], width: int) -> list[tuple[str, ...]]:
    """The columns of the rows that have this width."""
    whole_rows = [row for row in rows if len(row) == width]
    return list(zip(*whole_rows, strict=True))


def _holds_spans(column: tuple[str, ...]) -> bool:
    spans = sum(bool(_SPAN_TAG.fullmatch(tag)) for tag in column)
    return spans > 0 and spans + column.count("O") >= 0.9 * len(column)


def _holds_tags(column: tuple[str, ...]) -> bool:
    are_capitals = all(map(_CAPITAL_TAG.fullmatch, column)) and 2 * len(set(column)) <= len(column)
    return _holds_spans(column) or are_capitals


def _is_numbered(rows: list[list[str]]) -> bool:
    """Whether the first column counts each sentence's words. CoNLL-U also has ranges, such as 1-2, and decimals."""
    sentences = [list(sentence) for is_filled, sentence in itertools.groupby(rows, bool) if is_filled]
    return bool(sentences) and all(map(_counts_its_words, sentences))


def _counts_its_words(sentence: list[list[str]]) -> bool:
    first_cells = [row[0] for row in sentence]
    if not all(re.fullmatch(r"\d{1,9}([-.]\d+)?", cell) for cell in first_cells):
        return False
    numbers = [int(cell) for cell in first_cells if cell.isdigit()]
    from_0 = list(range(len(numbers)))
    from_1 = list(range(1, len(numbers) + 1))
    return numbers in (from_0, from_1)


def looks_like_conll(head: list[str]) -> bool:
    """Whether nearly all lines are a word and then the same number of columns, of which one holds tags."""
    shape = _shape_of(head)
    parsed = [cells for _, cells in _rows(head, shape)]
    rows = [cells for cells in parsed if cells]
    columns = _columns_of(rows, shape.width)
    if len(columns) < 2:
        return False
    words = columns[0]
    words_with_spaces = sum(" " in word for word in words)
    if len(words) < 0.8 * len(rows) or words_with_spaces > len(rows) / 10:
        return False
    breaks = sum(bool(before) and not after for before, after in itertools.pairwise(parsed[:-1]))
    if breaks and _holds_spans(words):  # The tags come first.
        return True
    has_sentences = 0 < breaks < len(rows) / 2 and len(rows) >= 10
    for column in columns[1:]:
        is_mostly_outside = column.count("O") >= 0.9 * len(column)
        are_parts_of_speech = all(map(_CAPITAL_TAG.fullmatch, column)) and any(tag[1:].isalpha() for tag in column)
        if _holds_spans(column) or (breaks and is_mostly_outside) or (has_sentences and are_parts_of_speech):
            return True
    return False


class _WordColumns(NamedTuple):
    word: int
    tag: int
    is_universal: bool  # The lines are CoNLL-U's.


def _column_names(head: list[str], shape: _LineShape, rows: list[list[str]]) -> list[str]:
    if head and head[0].startswith(_DECLARATION):
        return head[0].removeprefix(_DECLARATION).lower().split()
    if shape.width == len(_UNIVERSAL) and all(re.fullmatch(r"[\d.-]+", row[0]) for row in rows if row):
        return list(_UNIVERSAL)
    return []


def _choose_columns(head: list[str], shape: _LineShape, wanted: Wanted, name: str) -> _WordColumns:
    rows = [cells for _, cells in _rows(head, shape)]
    names = _column_names(head, shape, rows)
    columns = _columns_of(rows, shape.width)
    needed_columns = 2 if wanted.labelled else 1
    word = 0
    if shape.width > needed_columns and _is_numbered(rows):
        word = 1
    tag = -1
    spans = [number for number, column in enumerate(columns) if number > word and _holds_spans(column)]
    if columns and not (names or wanted.inputs) and _holds_tags(columns[word]) and not _holds_tags(columns[-1]):
        raise ValueError(
            f"The first column of {name} looks like tags, but in CoNLL the word comes first. Give the columns' numbers "
            f"from 0, as in text={shape.width - 1}, label={word} (--text, --label)."
        )
    if "form" in names:
        word = names.index("form")
        if "upos" in names:
            tag = names.index("upos")
    elif word and spans and not wanted.inputs:  # Any later columns have nested spans, or notes.
        tag = spans[0]
    elif spans and spans[-1] != shape.width - 1 and wanted.labelled and not wanted.labels:
        raise ValueError(
            f"Cannot tell which column of {name} has the tags: usually the last does, but column {spans[0]} has tags "
            f"of spans. Choose with label={spans[0]} or label=-1 (--label)."
        )

    def asked(columns: Sequence[ColumnName], default: int) -> int:
        if not columns:
            return default
        if str(columns[0]).lower() in names:
            return names.index(str(columns[0]).lower())
        number = number_of(columns[0])
        if number is None:
            known = f"are {show_all(names)}, and not" if names else "have no names, such as"
            raise ValueError(f"The CoNLL columns of {name} {known} {show(columns[0])}. Give a number, from 0.")
        return number

    return _WordColumns(asked(wanted.inputs, word), asked(wanted.labels, tag), names[:1] == ["id"])


def _check_width(columns: _WordColumns, labelled: bool, width: int, where: str) -> None:
    wanted = [columns.word]
    if labelled:
        wanted.append(columns.tag)
    are_present = all(-width <= column < width for column in wanted)
    are_different = len({column % width for column in wanted}) == len(wanted)
    if are_present and are_different:
        return
    tag = f" and the tag in column {columns.tag}" if labelled else ""
    raise ValueError(
        f"{where} has {count_of(width, 'column')}, so the word cannot be in column {columns.word}{tag}. Columns count "
        "from 0."
    )


def _is_header(cells: list[str], word: int) -> bool:
    names_the_words = key_of(cells[word]) in {"text", "form", *WORD_NAMES}
    names_the_tags = any(_TAG_NAME.fullmatch(key_of(cell)) for cell in cells)
    return names_the_words and names_the_tags


def _sentences(lines: Lines, shape: _LineShape, columns: _WordColumns, labelled: bool) -> Iterator[Row]:
    words: list[str] = []
    tags: list[str] = []
    start = 0
    width = 0
    characters = 0
    for number, cells in _rows(itertools.chain(lines, [""]), shape):
        if not cells and words:
            yield start, (words, tags)
            words = []
            tags = []
            characters = 0
        if not cells or (columns.is_universal and re.fullmatch(r"\d+[-.]\d+", cells[0])):
            continue
        if not width:
            width = len(cells)
            _check_width(columns, labelled, width, f"Line {number} of {lines.name}")
            if _is_header(cells, columns.word):
                continue
        if len(cells) != width:
            raise ValueError(
                f"Line {number} of {lines.name} has {count_of(len(cells), 'column')}, but the lines above have "
                f"{width}. Give each word all its columns, with tabs between them if a word holds a space."
            )
        if not words:
            start = number
        characters += len(cells[columns.word]) + 1
        if characters > MAX_LENGTH:
            raise too_long(f"The sentence that starts on line {start} of {lines.name}")
        words.append(cells[columns.word])
        if labelled:
            tags.append(cells[columns.tag])


def read_conll(lines: Lines, query: Query) -> Table:
    wanted = query.wanted
    if len(wanted.inputs) > 1 or len(wanted.labels) > 1:
        raise ValueError(f"The words or tags of {lines.name} cannot be joined from several CoNLL columns. Give one.")
    shape = _shape_of(lines.head())
    columns = _choose_columns(lines.head(), shape, wanted, lines.name)
    table = labelled_texts(lines.name, _sentences(lines, shape, columns, wanted.labelled), lines_of(lines.name))
    return dataclasses.replace(table, has_used_options=True)


FORMATS = [
    Format("conll", read_conll, suffixes=(".conll", ".iob", ".iob2", ".bio"), has_lines=looks_like_conll, priority=1),
    Format("conllu", read_conll, suffixes=(".conllu", ".conllup")),
]
