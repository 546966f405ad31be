"""Finding the text and label columns among a table's names."""

import re
import unicodedata
from collections.abc import Sequence

from fnets._messages import count_of, show, show_all
from fnets.data._source import Request

# A name of the first rank wins over those of the second. Two names of the same rank are a tie, which the user settles.
_NAMES = {
    "text": (
        {"text", "texts"},
        {"review", "sentence", "content", "body", "message", "comment", "document", "tweet", "question", "utterance"}
        | {"reviewtext", "commenttext", "tweettext", "input", "tokens", "words", "ids", "inputids"},
    ),
    "label": (
        {"label", "labels"},
        {"class", "category", "categories", "sentiment", "target", "topic", "intent", "polarity", "rating", "stars"}
        | {"tag", "tags", "nertags", "postags", "chunktags"},
    ),
}
_ROW_NUMBER = re.compile(r"|id|idx|index|row|unnamed\d+|indexlevel\d+")


def key_of(name: object) -> str:
    """A name without its case, spacing and punctuation."""
    return re.sub(r"[\s_\-.:#\ufeff\u200b]", "", unicodedata.normalize("NFKC", str(name)).casefold())


def roles_named(names: Sequence[object], request: Request) -> int:
    """How many of the two columns these names would account for, if they were a header."""
    keys = {key_of(name[:200] if isinstance(name, str) else name) for name in names}
    found = 0
    for role, asked in (("text", request.text), ("label", request.label)):
        known = set().union(*_NAMES[role])
        found += bool(keys & (known if asked is None or number_of(asked) is not None else {key_of(asked)}))
    return found


def number_of(column: str | int | None) -> int | None:
    """The column's number, if it was given as one. The command line gives numbers as strings."""
    return int(column) if column is not None and re.fullmatch(r"-?[0-9]{1,9}", str(column)) else None


def find_columns(names: Sequence[object], request: Request, source: str) -> tuple[int, int | None]:
    """The indices of the text column and, if the request is for labels, of the label column."""
    text = _asked_for(names, request.text, source)
    label = _asked_for(names, request.label, source)
    if text is None:
        text = _by_name(names, "text", label, source)
    if label is None and (request.labelled or text is None):
        label = _by_name(names, "label", text, source)
    others = [i for i, name in enumerate(names) if i not in (text, label) and not _ROW_NUMBER.fullmatch(key_of(name))]
    if len(others) == 1 and text is None and (label is not None or not request.labelled):
        text = others[0]
    elif len(others) == 1 and label is None and text is not None:
        label = others[0]
    if text is None or (label is None and request.labelled):
        missing = ["text"] * (text is None) + ["label"] * (label is None and request.labelled)
        raise _unclear(names, missing, source)
    if text == label:
        raise ValueError(f"The column {show(names[text])} of {source} cannot be both the text and the label.")
    return text, label if request.labelled else None


def _asked_for(names: Sequence[object], asked: str | int | None, source: str) -> int | None:
    if asked is None:
        return None
    found = [i for i, name in enumerate(names) if name == asked]
    if not found and isinstance(asked, str):
        found = [i for i, name in enumerate(names) if key_of(name) == key_of(asked)]
    if len(found) > 1:
        raise ValueError(f"There are {len(found)} columns named {show(asked)} in {source}. Rename all but one.")
    if found:
        return found[0]
    number = number_of(asked)
    if number is not None and -len(names) <= number < len(names):
        return number % len(names)
    counted = ", counted from 0" if number is not None else ""
    raise ValueError(
        f"There is no column {show(asked)} in {source}. It has {count_of(len(names), 'column')}{counted}: "
        f"{show_all(names)}."
    )


def _by_name(names: Sequence[object], role: str, taken: int | None, source: str) -> int | None:
    keys = [key_of(name) if i != taken else "" for i, name in enumerate(names)]
    ranks: Sequence[set[str]] = _NAMES[role]
    if role == "text" and any(key.endswith("tags") for key in keys):  # Tags belong to the words, not to the raw text.
        ranks = [{"tokens", "words"}, *ranks]
    for rank in ranks:
        found = [i for i, key in enumerate(keys) if key in rank]
        if len(found) > 1:
            raise _unclear(names, [role], source)
        if found:
            return found[0]
    return None


def _unclear(names: Sequence[object], roles: list[str], source: str) -> ValueError:
    return ValueError(
        f"Cannot tell which column of {source} holds the {' and which the '.join(roles)}. Its columns are: "
        f"{show_all(names)}. Name {'them' if len(roles) > 1 else 'it'} with {' and '.join(f'{r}=' for r in roles)} "
        f"({' and '.join(f'--{r}' for r in roles)} on the command line)."
    )
