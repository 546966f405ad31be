"""The parser, and the flags that `fnets` and a bundle have in common."""

import argparse
import itertools
from argparse import Namespace
from typing import Any, NoReturn

from fnets._serving import Limits
from fnets.runtime import Columns, printable, show_all

_READING: tuple[str, ...] = ("text", "label", "sentence", "encoding", "format", "separator", "quoting", "header")
_READING += ("label_separator", "label_names", "merge_labels")
_READING += ("series", "sheet", "decimal", "day_first", "offsets", "overlaps")

PREDICT_SUMMARY = "print one result for each text, in order"
SERVE_SUMMARY = "answer requests over HTTP"


class Parser(argparse.ArgumentParser):
    takes_parallel_files = False

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)  # Otherwise any new flag could break a script.

    def parse_known_args(self, *arguments: Any, **options: Any) -> Any:
        parsed, rest = super().parse_known_args(*arguments, **options)
        if self.takes_parallel_files:
            rest = self._gather_files(parsed, rest)
        elif rest and getattr(parsed, "file", "") is None:  # Python 3.11 gives up on an optional FILE at a flag.
            late = argparse.ArgumentParser(add_help=False)
            late.add_argument("file", nargs="?")
            parsed, rest = late.parse_known_args(rest, parsed)
        if rest:  # Here, and not in the top parser, so that the message points to the command's own help.
            self.error(f"unrecognized arguments: {' '.join(rest)}")
        return parsed, rest

    def _gather_files(self, parsed: argparse.Namespace, rest: list[str]) -> list[str]:
        """Make each source one path, or a tuple of several. Returns the arguments that remain."""
        late = list(itertools.takewhile(lambda argument: not argument.startswith("-"), rest))
        sources = {name: getattr(parsed, name, None) or [] for name in ("file", "valid", "test")}
        sources["file"] = [*sources["file"], *late]
        several = [paths for paths in sources.values() if len(paths) > 1]
        if not sources["file"] and len(several) == 1 and len(several[0]) == 2:  # As in: --test TEST FILE.
            sources["file"].append(several[0].pop())
        if not sources["file"]:
            self.error("the following arguments are required: FILE")
        for name, paths in sources.items():
            if paths:
                source = tuple(paths) if len(paths) > 1 else paths[0]
                setattr(parsed, name, source)
        return rest[len(late) :]

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fnets: error: {printable_lines(message)}. See '{self.prog} --help'.\n")


def printable_lines(message: object) -> str:
    return "\n".join(map(printable, str(message).split("\n")))


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def add_reading(parser: argparse.ArgumentParser, *, labelled: bool = True) -> None:
    group = parser.add_argument_group("reading the file (needed only where fnets cannot tell)")
    texts = (
        "the column of texts, by name or by number from 0; repeat it to join several or, for a trained model with "
        "several inputs, to name the column of each"
    )
    group.add_argument("--text", metavar="COLUMN", action="append", help=texts)
    labels = "a column of labels, to leave out of a series"
    no_label = "the file has no column of labels"
    if labelled:
        labels = "the column of labels; with --task multilabel or regress, repeat it for several columns"
        no_label = "there are no labels: every pair is a match, or the texts to generate have no prompts"
    label = group.add_mutually_exclusive_group()
    label.add_argument("--label", metavar="COLUMN", action="append", help=labels)
    label.add_argument("--no-label", dest="label", action="store_const", const=False, help=no_label)
    if labelled:
        group.add_argument("--label-separator", metavar="S", help="the separator between several labels in one cell")
        group.add_argument(
            "--label-names", metavar="A,B", type=_names, help="the names of the labels or tags 0, 1 and so on"
        )
        apart = "keep apart labels that differ only in case or spacing"
        group.add_argument("--no-merge-labels", dest="merge_labels", action="store_false", help=apart)
        group.add_argument(
            "--offsets", choices=("characters", "utf-16"), help="the unit that the offsets of spans count"
        )
        group.add_argument("--overlaps", choices=("longest",), help="where spans overlap, keep the longest")
    series = "if each row is a frame, the column that names its series; without COLUMN, each row is a series"
    group.add_argument("--series", metavar="COLUMN", nargs="?", const=True, help=series)
    group.add_argument("--sheet", metavar="NAME", help="a workbook's sheet, by name or by number from 0")
    group.add_argument("--decimal", metavar="C", choices=(".", ","), help="the decimal mark, '.' or ','")
    group.add_argument(
        "--day-first",
        action=argparse.BooleanOptionalAction,
        help="read 01/02/2024 as 1 February, or with --no-day-first as January 2",
    )
    group.add_argument("--sentence", metavar="COLUMN", help="if each row is a word, the column that names its sentence")
    group.add_argument("--encoding", metavar="NAME", help="the file's encoding, such as cp1252 (default: UTF-8)")
    formats = "csv, tsv, json, jsonl, parquet, workbook, fasttext, conll or ts"
    if not labelled:
        formats += "; or lines, for one text per line"
    group.add_argument("--format", metavar="NAME", help=formats)
    group.add_argument("--separator", metavar="S", help="the separator between cells, such as ';' or 'tab'")
    group.add_argument("--quoting", metavar="C", help="the quotation mark around cells, or 'none'")
    header = group.add_mutually_exclusive_group()
    header.add_argument("--header", metavar="LINE", type=int, help="the number of the header's line, from 1")
    header.add_argument(
        "--no-header",
        dest="header",
        action="store_const",
        const=False,
        help="there is no header: the first row is an example",
    )


def reading_options(options: Namespace, trained: Columns, task: str | None = None) -> dict[str, Any]:
    """The options of `read` that the flags give. Several --label need a task or a model that can take them."""
    reading = {name: value for name, value in vars(options).items() if name in _READING}
    labels = reading.get("label")
    if labels and not (task or trained.task or isinstance(trained.label, tuple)):
        if len(labels) > 1:
            raise ValueError(
                f"--label names {show_all(labels)}, but the task takes one column. Give one, or add --task multilabel "
                "or --task regress."
            )
        reading["label"] = labels[0]
    return reading


def add_predicting(parser: argparse.ArgumentParser) -> None:
    sources = "a table, a file with one text per line, or a folder with a file for each text (default: standard input)"
    parser.add_argument("file", metavar="FILE", nargs="?", help=sources)
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print one JSON object per line")
    form.add_argument(
        "--csv", action="store_true", help="print CSV: the input's columns, then the answer and any probabilities"
    )
    add_reading(parser, labelled=False)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give a whole number of at least 1, not {text!r}")
    return int(text)


def add_serving(parser: argparse.ArgumentParser, *, limits_tokens: bool) -> None:
    anyone = "the address to listen on; with 0.0.0.0, anyone who reaches this machine can call the model"
    parser.add_argument("--host", metavar="ADDRESS", default="127.0.0.1", help=f"{anyone} (default: %(default)s)")
    parser.add_argument(
        "--port", metavar="N", type=int, default=8000, help="the port; 0 takes a free port (default: %(default)s)"
    )
    usual = Limits()
    limits: dict[str, tuple[int | None, str]] = {
        "--max-bytes": (usual.bytes, "the most bytes in a request's body"),
        "--max-examples": (usual.examples, "the most examples in a request"),
        "--max-queue": (usual.queue, "the most requests that are accepted and not yet answered"),
    }
    if limits_tokens:
        limits["--max-tokens"] = (usual.tokens, "the most tokens in an example, after any cut that the model makes")
    group = parser.add_argument_group("limits, past which a request is refused")
    for flag, (default, meaning) in limits.items():
        group.add_argument(flag, metavar="N", type=_count, default=default, help=f"{meaning} (default: %(default)s)")
