"""fastText: a text on each line, among words such as `__label__pos`."""

import re
from collections.abc import Iterator

from fnets._tables.formats.base import Format
from fnets._tables.options import Query
from fnets._tables.table import Row, Table, labelled_texts, lines_of
from fnets.runtime import Lines, show_all


def read_fasttext(lines: Lines, query: Query) -> Table:
    if len(query.options.separator or "") > 1:
        raise ValueError("For fastText, the separator is the one character that ends a label. Give one.")
    end = re.escape(query.options.separator or " ")
    marked = re.compile(rf"(?<![^\s{end}])__label__([^\s{end}]*)[ \t]*{end}?[ \t]*")
    if query.options.separator is None and query.wanted.labelled:
        _refuse_glued_labels({label for line in lines.head() for label in marked.findall(line)}, lines.name)

    def rows() -> Iterator[Row]:
        for number, line in enumerate(lines, 1):
            if line.strip() or not query.wanted.labelled:
                labels = marked.findall(line)
                text = marked.sub("", line).strip()
                if len(labels) > 1:
                    yield number, (text, labels)
                else:
                    yield number, (text, "".join(labels))

    return labelled_texts(lines.name, rows(), lines_of(lines.name))


def _refuse_glued_labels(labels: set[str], name: str) -> None:
    for mark in ",;:":
        if len(labels) > 1 and all(mark in label for label in labels):
            raise ValueError(
                f"Every label at the start of {name} holds {mark!r}: {show_all(sorted(labels), 3)}. If the text starts "
                f"after it, give separator={mark!r} (--separator); if not, separator=' '."
            )


def _has_labels(head: list[str]) -> bool:
    filled = [line for line in head if line.strip()]
    labelled = [line for line in filled if re.search(r"(?<!\S)__label__", line)]
    return 2 * len(labelled) > len(filled)


FORMATS = [Format("fasttext", read_fasttext, options=("encoding", "separator"), has_lines=_has_labels, priority=2)]
