"""Choosing a table's columns: those that the user named, or else a model's, or else those with a usual name."""

import dataclasses
import difflib
import re
from collections.abc import Sequence

from fnets._tables.names import SCORE_NAMES, SPAN_NAMES, USUAL_NAMES, WORD_NAMES, is_row_number, key_of, number_of
from fnets._tables.options import ColumnName, Wanted
from fnets._tables.table import Choice, Table
from fnets.runtime import count_of, show, show_all

_SECOND_TEXT = re.compile(r"(text|sentence|question|sent|input|review)(pair|[2b])|hypothesis")


def choose_columns(table: Table, wanted: Wanted) -> Choice:
    """The role of each column that is to be read. Where that is not certain, the error lists the columns."""
    if table.choice is None:
        if table.label_column is not None and not wanted.labels:
            wanted = dataclasses.replace(wanted, labels=(table.label_column,))
        return choose_by_name(table.columns, wanted, table.name)
    if wanted.sentence is not None or wanted.weight is not None or len(wanted.labels) > 1:
        if next(table.rows([]), None) is None:
            raise ValueError(f"There are no examples in {table.name}: it is empty.")
        raise ValueError(
            f"The rows of {table.name} have no named columns for sentence=, weight= or several labels to choose from. "
            "Give a table, or a dict for each example."
        )
    if wanted.labelled:
        return table.choice
    return Choice(table.choice.inputs)


def choose_by_name(names: Sequence[object], wanted: Wanted, source: str) -> Choice:
    """`choose_columns`, for the columns with these names."""

    def optional(column: ColumnName | None) -> int | None:
        if column is None:
            return None
        return _asked_for(names, column, source)

    asked = Choice(
        inputs=[_asked_for(names, column, source) for column in wanted.inputs],
        labels=[_asked_for(names, column, source) for column in wanted.labels],
        sentence=optional(wanted.sentence),
        weight=optional(wanted.weight),
    )
    complete = _complete_pairs if wanted.pairs else _complete
    choice = complete(names, asked, wanted, source)
    for column in choice.columns:
        if column in choice.inputs and column in choice.labels:
            raise ValueError(f"The column {show(names[column])} of {source} cannot be both the text and the label.")
        if choice.columns.count(column) > 1:
            raise ValueError(f"The column {show(names[column])} of {source} is named twice. Give each column one role.")
    if wanted.labelled:
        return choice
    return choice._replace(labels=())


def unchosen(names: Sequence[object], choice: Choice) -> list[int]:
    """The columns that have no role, apart from those that only count the rows."""
    return [number for number, name in enumerate(names) if number not in choice.columns and not is_row_number(name)]


def _complete(names: Sequence[object], choice: Choice, wanted: Wanted, source: str) -> Choice:
    """With a text and a label. If only one column remains for one of them, that column is taken."""
    if not choice.inputs:
        choice = choice._replace(inputs=_as_in_training(names, wanted.trained_inputs, choice, source))
    if not choice.labels and (wanted.labelled or not choice.inputs):
        choice = choice._replace(labels=_as_in_training(names, wanted.trained_labels, choice, source)[:1])
    if not choice.inputs:
        choice = choice._replace(inputs=_by_usual_name(names, "text", choice, wanted, source))
    if not choice.labels and (wanted.labelled or not choice.inputs):
        choice = choice._replace(labels=_by_usual_name(names, "label", choice, wanted, source))
    lacks_label = wanted.labelled and not choice.labels
    others = unchosen(names, choice)
    if len(others) == 1 and not choice.inputs and not lacks_label:
        choice = choice._replace(inputs=others)
    elif len(others) == 1 and choice.inputs and lacks_label:
        choice = choice._replace(labels=others)
    elif not choice.inputs or lacks_label:
        roles = ["text"] * (not choice.inputs) + ["label"] * lacks_label
        raise _unclear(names, roles, wanted, source)
    if not wanted.inputs:
        _check_guessed_inputs(names, choice, wanted, source)
    return choice


def _check_guessed_inputs(names: Sequence[object], choice: Choice, wanted: Wanted, source: str) -> None:
    chosen = [names[column] for column in choice.inputs]
    others = [names[column] for column in unchosen(names, choice)]
    keys = set(map(key_of, names))
    absent = [name for name in wanted.trained_inputs if key_of(name) not in keys]
    is_plain_text = key_of(chosen[0]) in USUAL_NAMES["text"][0]
    if absent and (len(wanted.trained_inputs) > 1 or (others and not is_plain_text)):
        raise ValueError(
            f"The model was trained on {show_all(absent)}, which {source} lacks. Its columns are: {show_all(names)}. "
            "Name the column of texts with text= (--text)."
        )
    second_texts = [name for name in others if _SECOND_TEXT.fullmatch(key_of(name))]
    if second_texts and wanted.labelled and not wanted.trained_inputs:
        raise ValueError(
            f"The column {show(second_texts[0])} of {source} looks like a second text. To read both, give "
            f"inputs=[{show_all([*chosen, second_texts[0]])}] (--input, for each); to read one, name it with text= "
            "(--text)."
        )


def _complete_pairs(names: Sequence[object], choice: Choice, wanted: Wanted, source: str) -> Choice:
    """With the columns to compare, and that of any scores."""
    keys = list(map(key_of, names))
    if not choice.inputs and set(keys).issuperset(map(key_of, wanted.trained_inputs)):
        choice = choice._replace(inputs=_as_in_training(names, wanted.trained_inputs, choice, source))
    if not choice.labels and not wanted.without_label:
        usual = [column for column, key in enumerate(keys) if key in SCORE_NAMES and column not in choice.columns]
        choice = choice._replace(labels=_as_in_training(names, wanted.trained_labels, choice, source) or usual)
        if len(choice.labels) > 1:
            raise _unclear(names, ["label"], wanted, source)
    others = unchosen(names, choice)
    if not choice.inputs and (len(others) == 2 or {keys[column] for column in others[2:]} == {"negative"}):
        choice = choice._replace(inputs=others)
    if len(choice.inputs) < 2 or set(choice.labels) & set(choice.inputs):
        raise ValueError(
            f"This task takes pairs of texts, and no labels but scores. Cannot tell which two columns of {source} hold "
            f"them: {show_all(names)}. Name each with --input, or in Python with inputs=[...]."
        )
    return choice


def _as_in_training(names: Sequence[object], trained: Sequence[str], taken: Choice, source: str) -> list[int]:
    keys = set(map(key_of, names))
    found = [_asked_for(names, name, source) for name in trained if key_of(name) in keys]
    return [column for column in found if column not in taken.columns]


def _asked_for(names: Sequence[object], asked: ColumnName, source: str) -> int:
    found = [column for column, name in enumerate(names) if name == asked]
    if not found and isinstance(asked, str):
        found = [column for column, name in enumerate(names) if key_of(name) == key_of(asked)]
    if len(found) > 1:
        raise ValueError(f"There are {len(found)} columns named {show(asked)} in {source}. Rename all but one.")
    if found:
        return found[0]
    absent = f"There is no column {show(asked)} in {source}. It has {count_of(len(names), 'column')}"
    number = number_of(asked)
    if number is None:
        raise ValueError(f"{absent}: {show_all(names)}.{_near_miss(names, asked)}")
    if not -len(names) <= number < len(names):
        raise ValueError(f"{absent}, counted from 0: {show_all(names)}.")
    return number % len(names)


def _near_miss(names: Sequence[object], asked: object) -> str:
    by_key = {key_of(name): name for name in names}
    key = key_of(asked)[:200]
    if "," in key and by_key.keys() >= set(key.split(",")):
        return " For several, give a list, or repeat --text to join them, or --input to keep them apart."
    close = [other for other in by_key if key and key in other] or difflib.get_close_matches(key, by_key, 1)
    if len(close) != 1:
        return ""
    return f" Did you mean {show(by_key[close[0]])}?"


def _ranked_names(role: str, keys: list[str], all_keys: set[str], wanted: Wanted) -> Sequence[set[str]]:
    """The usual names for a role, the likeliest first. `keys` are those of the columns that have no role yet."""
    ranks = USUAL_NAMES[role]
    if role == "label":
        is_of_fnets_predict = {"tags", "spans"} <= set(keys) and not WORD_NAMES & all_keys
        if is_of_fnets_predict:
            return [ranks[0], {"spans"}]
        return ranks
    has_tags = any(key == "tag" or key.endswith("tags") for key in keys) or wanted.sentence is not None
    has_tags |= wanted.labelled and wanted.words and SPAN_NAMES.isdisjoint(all_keys)
    if not has_tags or SPAN_NAMES & set(map(key_of, wanted.labels)):
        return ranks
    # Tags belong to words, and not to a raw text.
    if "text" in keys:
        return [{"tokens", "words"}, *ranks]
    return [{"tokens", "words"}, WORD_NAMES, *ranks]


def _by_usual_name(names: Sequence[object], role: str, taken: Choice, wanted: Wanted, source: str) -> list[int]:
    """The one column that has a usual name for the role, or none."""
    keys = ["" if column in taken.columns else key_of(name) for column, name in enumerate(names)]
    for rank in _ranked_names(role, keys, set(map(key_of, names)), wanted):
        found = [column for column, key in enumerate(keys) if key in rank]
        if len(found) > 1:
            raise _unclear(names, [role], wanted, source)
        if found:
            return found
    return []


def _unclear(names: Sequence[object], roles: list[str], wanted: Wanted, source: str) -> ValueError:
    function = "fnets.read" if wanted.labelled else "fnets.data.read_texts"
    arguments = ", ".join(f"{role}=..." for role in roles)
    flags = " and ".join(f"--{role}" for role in roles)
    message = (
        f"Cannot tell which column of {source} holds the {' and which the '.join(roles)}. Its columns are: "
        f"{show_all(names)}. Name {'them' if len(roles) > 1 else 'it'} with {flags}, or in Python with "
        f"{function}(source, {arguments})."
    )
    if wanted.labelled and "text" in roles:
        message += " For numbers, categories or several inputs, give --input for each, or inputs=."
    return ValueError(message)
