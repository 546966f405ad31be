"""The usual names of columns, and comparing names."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from fnets._tables.options import ColumnName, Wanted

WORD_NAMES = {"word", "words", "token", "tokens"}
SPAN_NAMES = {"spans", "ents", "entities"}
# A name wins over those of later ranks. Two names of the same rank are a tie, which the user settles.
USUAL_NAMES: dict[str, tuple[set[str], ...]] = {
    "text": (
        {"text", "texts"},
        {"review", "sentence", "content", "body", "message", "comment", "document", "tweet", "question", "utterance"}
        | {"reviewtext", "commenttext", "tweettext", "input", "tokens", "words", "ids", "inputids"},
        {"word", "token"},
    ),
    "label": (
        {"label", "labels"},
        {"class", "category", "categories", "sentiment", "target", "topic", "intent", "polarity", "rating", "stars"}
        | {"tag", "tags", "nertags", "postags", "chunktags"},
        {"cats", *SPAN_NAMES},
    ),
}
WRITTEN_NAMES = {"output", "translation", "transcript", "transcription", "answer", "response", "completion", "summary"}
WRITTEN_NAMES |= {"reference", "references", "ref", "tgt"}
PROMPT_NAMES = {"prompt", "instruction"}
PROMPT_PART_NAMES = {"input", "context", "system", "systemprompt"}
CONVERSATION_NAMES = {"messages", "conversation", "conversations"}
STEP_NAMES = {"step", "timestep", "frame", "t", "time", "timestamp", "date", "datetime"}
NEGATIVE_NAMES = {"negative", "negatives", "neg"}
SCORE_NAMES = {"score", "scores", "similarity", "label", "labels"}
_PAIR_NAME = re.compile(
    r"(text|sentence|question)[ab12]?|anchor|positive|negative|pos|neg|query|answer|passage|document"
)
_UNNAMED_INDEX = re.compile(r"|unnamed\d+|indexlevel\d+")
_ROW_NUMBER = re.compile(rf"{_UNNAMED_INDEX.pattern}|id|idx|index|row")


def key_of(name: object) -> str:
    """A name without its case, spacing and punctuation."""
    return re.sub(r"[\s_\-.:#\ufeff\u200b]", "", unicodedata.normalize("NFKC", str(name)).casefold())


def number_of(column: str | int | None) -> int | None:
    """The column's number, if it was given as one. The command line gives numbers as strings."""
    if column is not None and re.fullmatch(r"-?[0-9]{1,9}", str(column)):
        return int(column)
    return None


def is_row_number(name: object) -> bool:
    """Whether a column of this name only counts the rows."""
    return bool(_ROW_NUMBER.fullmatch(key_of(name)))


def is_name_of_a_text(name: object) -> bool:
    key = key_of(name)
    is_usual = any(key in rank for rank in USUAL_NAMES["text"][:2])
    return is_usual or bool(_PAIR_NAME.fullmatch(key))


def is_unnamed_index(name: object) -> bool:
    """Whether pandas or R would give this name to the index that they save with a table."""
    return bool(_UNNAMED_INDEX.fullmatch(key_of(name)))


def _keys_of_names(columns: Iterable[ColumnName]) -> set[str]:
    return {key_of(column) for column in columns if number_of(column) is None}


def _keys_for_role(role: str, asked: Iterable[ColumnName], trained: Iterable[str]) -> set[str]:
    """The keys of the names that the user gave, or else of a model's names and the usual names."""
    keys = _keys_of_names(asked)
    if keys:
        return keys
    return set(map(key_of, trained)).union(*USUAL_NAMES[role])


def roles_named(names: Sequence[object], wanted: Wanted) -> int:
    """How many of the two roles, text and label, these names would fill if they were a header."""
    keys = {key_of(str(name)[:200]) for name in names}
    if wanted.pairs:
        known = _keys_of_names([*wanted.inputs, *wanted.trained_inputs]) | SCORE_NAMES
        named = [key for key in keys if key in known or _PAIR_NAME.fullmatch(key)]
        return min(len(named), 2)
    texts = _keys_for_role("text", wanted.inputs, wanted.trained_inputs)
    labels = _keys_for_role("label", wanted.labels, wanted.trained_labels)
    if wanted.writes and not wanted.inputs:
        texts |= CONVERSATION_NAMES | PROMPT_NAMES
    if wanted.writes and not wanted.labels:
        labels |= WRITTEN_NAMES
    return bool(keys & texts) + bool(keys & labels)
