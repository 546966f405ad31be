"""Finding the text and label columns among a table's names."""

import difflib
import re
import unicodedata
from collections.abc import Sequence

from fnets._core import as_names, count_of, show, show_all
from fnets.data._dataset import Columns
from fnets.data._reading.source import Request

WORD_NAMES = {"word", "words", "token", "tokens"}
_SPAN_NAMES = {"spans", "ents", "entities"}
# A name wins over those of later ranks. Two names of the same rank are a tie, which the user settles.
_NAMES = {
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
        {"cats", *_SPAN_NAMES},
    ),
}
_SCORE_NAMES = {"score", "scores", "similarity", "label", "labels"}
_SIDE_NAME = re.compile(r"(text|sentence|question)[ab12]?|anchor|positive|negative|query|answer|passage|document")
_ROW_NUMBER = re.compile(r"|id|idx|index|row|unnamed\d+|indexlevel\d+")


def key_of(name: object) -> str:
    """A name without its case, spacing and punctuation."""
    return re.sub(r"[\s_\-.:#\ufeff\u200b]", "", unicodedata.normalize("NFKC", str(name)).casefold())


def roles_named(names: Sequence[object], request: Request) -> int:
    """How many of the two columns these names would account for, if they were a header."""
    keys = {key_of(name[:200] if isinstance(name, str) else name) for name in names}
    if request.pairs:
        known = {key_of(name) for name in (*request.text, *request.trained.text) if number_of(name) is None}
        return min(sum(key in known or key in _SCORE_NAMES or bool(_SIDE_NAME.fullmatch(key)) for key in keys), 2)
    found = 0
    for role, asked, trained in (
        ("text", request.text, request.trained.text),
        ("label", [request.label], as_names(request.trained.label or ())),
    ):
        wanted = {key_of(column) for column in asked if column is not None and number_of(column) is None}
        found += bool(keys & (wanted or {key_of(name) for name in trained if name}.union(*_NAMES[role])))
    return found


def number_of(column: str | int | None) -> int | None:
    """The column's number, if it was given as one. The command line gives numbers as strings."""
    return int(column) if column is not None and re.fullmatch(r"-?[0-9]{1,9}", str(column)) else None


def find_columns(names: Sequence[object], request: Request, source: str) -> tuple[list[int], int | None]:
    """The indices of the text columns with any further ones and, if the request is for labels, of the label column."""
    further = [_asked_for(names, column, source) for column in request.further_columns]
    texts = [_asked_for(names, column, source) for column in request.text]
    label = None if request.label is None else _asked_for(names, request.label, source)
    if request.pairs:
        return _note_columns(names, *_pair_columns(names, texts, label, request, source), [], request)
    texts = texts or _as_in_training(names, request.trained.text, [label], source)
    absent = [] if request.text else [n for n in request.trained.text if key_of(n) not in map(key_of, names)]
    if label is None and (request.labelled or not texts):
        label = next(iter(_as_in_training(names, as_names(request.trained.label or ()), texts, source)), None)
    if not texts and (named := _by_name(names, "text", [label, *further], request, source)) is not None:
        texts = [named]
    if label is None and (request.labelled or not texts):
        label = _by_name(names, "label", [*texts, *further], request, source)
    taken = (*texts, label, *further)
    others = [i for i, name in enumerate(names) if i not in taken and not _ROW_NUMBER.fullmatch(key_of(name))]
    if len(others) == 1 and not texts and (label is not None or not request.labelled):
        texts = [others.pop()]
    elif len(others) == 1 and label is None and texts and request.labelled:
        label = others.pop()
    is_missing = {"text": not texts, "label": label is None and request.labelled}
    if missing := [role for role in is_missing if is_missing[role]]:
        raise _unclear(names, missing, request, source)
    if label in texts:
        raise ValueError(f"The column {show(names[label])} of {source} cannot be both the text and the label.")
    if twice := [i for i in further if (*texts, label, *further).count(i) > 1]:
        raise ValueError(f"The column {show(names[twice[0]])} of {source} is named twice. Give each column one role.")
    label, chosen = label if request.labelled else None, [names[i] for i in texts]
    if absent and (len(request.trained.text) > 1 or (others and key_of(chosen[0]) not in _NAMES["text"][0])):
        request.notices.add(
            f"Read the texts from {show_all(chosen)}, since {source} lacks {show_all(absent)}, on which the model was "
            "trained. If that is wrong, name the text column."
        )
    return _note_columns(names, texts, label, further, request)


def _pair_columns(
    names: Sequence[object], texts: list[int], label: int | None, request: Request, source: str
) -> tuple[list[int], int | None]:
    """The columns to compare, and that of any scores."""
    keys = list(map(key_of, names))
    if not texts and set(keys).issuperset(map(key_of, request.trained.text)):
        texts = _as_in_training(names, request.trained.text, [label], source)
    if label is None:
        named = [i for i, key in enumerate(keys) if key in _SCORE_NAMES and i not in texts]
        scores = _as_in_training(names, as_names(request.trained.label or ()), texts, source) or named
        if len(scores) > 1:
            raise _unclear(names, ["label"], request, source)
        label = next(iter(scores), None)
    others = [i for i, key in enumerate(keys) if i not in (*texts, label) and not _ROW_NUMBER.fullmatch(key)]
    if not texts and (len(others) == 2 or {keys[i] for i in others[2:]} == {"negative"}):
        texts, others = others, []
    if len(texts) < 2 or label in texts:
        raise ValueError(
            f"The task {request.task!r} takes pairs of texts, and no labels but scores. Cannot tell which two columns "
            f"of {source} hold them: {show_all(names)}. Name each with --input, or in Python with inputs=[...]."
        )
    if label is None and others:
        request.notices.add(
            f"Read every pair of {source} as a match, and left out {show_all([names[i] for i in others], 3)}. If a "
            "column scores the pairs, name it as the label."
        )
    return texts, label


def _note_columns(
    names: Sequence[object], texts: list[int], label: int | None, further: list[int], request: Request
) -> tuple[list[int], int | None]:
    def named(columns: list[int]) -> tuple[str, ...]:
        return (
            tuple(str(names[i]) for i in columns)
            if all(names[i] and type(names[i]) is not int for i in columns)
            else ()
        )

    labels = () if label is None else named([label, *further] if request.more_labels else [label])
    request.found.header = list(map(str, names))
    request.found.columns = Columns(named(texts), labels if len(labels) > 1 else next(iter(labels), None))
    return texts + further, label


def _as_in_training(
    names: Sequence[object], trained: Sequence[str | None], taken: Sequence[int | None], source: str
) -> list[int]:
    keys = set(map(key_of, names))
    found = (_asked_for(names, name, source) for name in trained if name and key_of(name) in keys)
    return [i for i in found if i not in taken]


def _asked_for(names: Sequence[object], asked: str | int, source: str) -> int:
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
        f"{show_all(names)}.{_near_miss(names, asked) if number is None else ''}"
    )


def _near_miss(names: Sequence[object], asked: object) -> str:
    keys, key = {key_of(name): name for name in names}, key_of(asked)[:200]
    if "," in key and keys.keys() >= set(key.split(",")):
        return " For several, give a list, or repeat --text to join them, or --input to keep them apart."
    close = [other for other in keys if key and key in other] or difflib.get_close_matches(key, keys, 1)
    return f" Did you mean {show(keys[close[0]])}?" if len(close) == 1 else ""


def _by_name(
    names: Sequence[object], role: str, taken: Sequence[int | None], request: Request, source: str
) -> int | None:
    keys = [key_of(name) if i not in taken else "" for i, name in enumerate(names)]
    ranks: Sequence[set[str]] = _NAMES[role]
    has_tags = any(key == "tag" or key.endswith("tags") for key in keys) or request.sentence is not None
    has_tags |= request.labelled and request.expected_form == "per word" and _SPAN_NAMES.isdisjoint(map(key_of, names))
    if role == "text" and has_tags and key_of(request.label) not in _SPAN_NAMES:  # Tags are of words, not of raw text.
        ranks = [{"tokens", "words"}, *([WORD_NAMES] if "text" not in keys else []), *ranks]
    if role == "label" and {"tags", "spans"} <= set(keys) and not WORD_NAMES & set(map(key_of, names)):
        ranks = [ranks[0], {"spans"}]  # As `fnets predict --csv` writes them.
    for rank in ranks:
        found = [i for i, key in enumerate(keys) if key in rank]
        if (
            len({keys[i] for i in found}) == 1 < len(found)
            and len(exact := [i for i in found if names[i] in rank]) == 1
        ):
            request.notices.add(
                f"Of the columns {show_all([names[i] for i in found])} of {source}, read the {role} from "
                f"{show(names[exact[0]])}. To choose, give {role}= (--{role})."
            )
            found = exact
        if len(found) > 1:
            raise _unclear(names, [role], request, source)
        if found:
            return found[0]
    return None


def _unclear(names: Sequence[object], roles: list[str], request: Request, source: str) -> ValueError:
    call = f"fnets.{'read' if request.labelled else 'data.read_texts'}(source, {', '.join(f'{r}=...' for r in roles)})"
    apart = " For numbers, categories or several inputs, give --input for each, or inputs=."
    return ValueError(
        f"Cannot tell which column of {source} holds the {' and which the '.join(roles)}. Its columns are: "
        f"{show_all(names)}. Name {'them' if len(roles) > 1 else 'it'} with {' and '.join(f'--{r}' for r in roles)}, "
        f"or in Python with {call}.{apart if request.labelled and 'text' in roles else ''}"
    )
