"""Choosing a table's columns: by the user's options, else by a model's columns, else by their usual names."""

import collections
import dataclasses
import re
from collections.abc import Sequence
from typing import cast

from fnets._tables.header import Header
from fnets._tables.names import (
    CONVERSATION_NAMES,
    NEGATIVE_NAMES,
    PROMPT_NAMES,
    PROMPT_PART_NAMES,
    SCORE_NAMES,
    SPAN_NAMES,
    STEP_NAMES,
    USUAL_NAMES,
    WORD_NAMES,
    WRITTEN_NAMES,
    is_row_number,
    is_unnamed_index,
    key_of,
)
from fnets._tables.options import ALL_COLUMNS, ColumnName, Wanted
from fnets._tables.table import Choice, Table
from fnets.runtime import show, show_all

_SECOND_TEXT = re.compile(r"(text|sentence|question|sent|input|review)(pair|[2b])|hypothesis")


def choose_columns(table: Table, wanted: Wanted) -> Choice:
    """The role of each column that is to be read. Where that is not certain, the error lists the columns."""
    if table.choice is None:
        if table.label_column is not None and not wanted.labels:
            wanted = dataclasses.replace(wanted, labels=(table.label_column,))
        return choose_by_name(table.columns, wanted, table.name)
    unused = _options_that_need_columns(table, wanted)
    if unused and next(table.rows([]), None) is not None:
        raise ValueError(
            f"The rows of {table.name} have no named columns for {unused[0]} to choose from. Leave that out, or give a "
            "table, or a dict for each example."
        )
    if wanted.labelled and not (wanted.writes and wanted.without_label):
        return table.choice
    return Choice(table.choice.inputs)


def _options_that_need_columns(table: Table, wanted: Wanted) -> list[str]:
    given = {
        "sentence=": wanted.sentence is not None,
        "weight=": wanted.weight is not None,
        "series=": wanted.series is not None,
        "several labels": len(wanted.labels) > 1,
        "inputs='all'": wanted.all_others,
        "text=": "text" in wanted.by_options and wanted.inputs != ("text",) and not table.has_used_options,
        "label=": "label" in wanted.by_options and wanted.labels != ("label",) and not table.has_used_options,
    }
    return [option for option, is_given in given.items() if is_given]


def choose_by_name(names: Sequence[object], wanted: Wanted, source: str) -> Choice:
    """`choose_columns`, for the columns with these names."""
    header = Header(names, source)

    def optional(column: ColumnName | None) -> int | None:
        if column is None:
            return None
        return header.find(column)

    asked = Choice(
        inputs=_named_inputs(header, wanted),
        labels=list(map(header.find, wanted.labels)),
        sentence=optional(wanted.sentence),
        weight=optional(wanted.weight),
        series=optional(_series_column(header, wanted)),
    )
    if asked.series is not None or wanted.series is True or (wanted.is_wide and len(unchosen(names, asked)) > 2):
        choice = _complete_series(header, asked, wanted)
    elif wanted.all_others:
        choice = _complete_with_all(header, asked, wanted)
    elif wanted.pairs:
        choice = _complete_pairs(header, asked, wanted)
    elif wanted.writes:
        choice = _complete_without_targets(header, asked, wanted) or _complete(header, asked, wanted)
    else:
        choice = _complete(header, asked, wanted)
    for column, roles in collections.Counter(choice.columns).items():
        if roles > 1 and column in choice.inputs and column in choice.labels:
            raise ValueError(f"The column {show(names[column])} of {source} cannot be both the text and the label.")
        if roles > 1:
            raise ValueError(f"The column {show(names[column])} of {source} is named twice. Give each column one role.")
    if wanted.labelled:
        return choice
    return choice._replace(labels=())


def _named_inputs(header: Header, wanted: Wanted) -> list[int]:
    try:
        return list(map(header.find, wanted.inputs))
    except ValueError as error:
        if "text" in wanted.by_options or wanted.inputs != wanted.trained_inputs:
            raise
        raise ValueError(
            f"{error} The model's inputs are {show_all(wanted.inputs)}. Rename the columns, or give --text for each "
            "input, in that order."
        ) from None


def unchosen(names: Sequence[object], choice: Choice) -> list[int]:
    """The columns that have no role, apart from those that only count the rows."""
    taken = set(choice.columns)
    return [number for number, name in enumerate(names) if number not in taken and not is_row_number(name)]


def _with_label(header: Header, choice: Choice, wanted: Wanted) -> Choice:
    """With the label column of training or, failing that, one of a usual name, if there is any."""
    if choice.labels or wanted.without_label:
        return choice
    trained = header.find_present(wanted.trained_labels, choice.columns)[:1]
    return choice._replace(labels=trained or _by_usual_name(header, "label", choice, wanted))


def _series_column(header: Header, wanted: Wanted) -> ColumnName | None:
    if wanted.series is True:
        return None
    if wanted.series is None and isinstance(wanted.trained_series, str) and wanted.trained_series in header:
        return wanted.trained_series
    return wanted.series


def _complete_series(header: Header, choice: Choice, wanted: Wanted) -> Choice:
    """With the channels of a long table, or the steps of a wide one. By default they are all the other columns."""
    choice = _with_label(header, choice, wanted)
    has_names = any(isinstance(name, str) for name in header.names)
    if not choice.labels and (wanted.labelled or not (has_names or wanted.without_label or choice.inputs)):
        error = _unclear(header, ["label"], wanted)
        if wanted.labelled:
            raise error
        raise ValueError(f"{error} If there is none, give --no-label, or label=False.")
    if choice.series is None:
        return choice._replace(inputs=choice.inputs or unchosen(header.names, choice), is_wide=True)
    if not choice.inputs:
        choice = choice._replace(inputs=list(map(header.find, wanted.trained_inputs)))
    taken = set(choice.columns)
    choice = choice._replace(steps=[n for n, key in enumerate(header.keys) if key in STEP_NAMES and n not in taken])
    if wanted.all_others or not choice.inputs:
        choice = choice._replace(inputs=[*choice.inputs, *unchosen(header.names, choice)])
    if not choice.inputs:
        raise ValueError(f"No column of {header.source} is left for the series' values. Name them with inputs=.")
    return choice


def _complete_with_all(header: Header, choice: Choice, wanted: Wanted) -> Choice:
    """With every other column as an input, apart from an index that has no name."""
    if ALL_COLUMNS in header.names:
        raise ValueError(
            f"As an input, {ALL_COLUMNS!r} means every column, but {header.source} has a column of that name. Rename "
            "it, or give its number from 0."
        )
    choice = _with_label(header, choice, wanted)
    if not choice.labels and not wanted.pairs:
        raise _unclear(header, ["label"], wanted)
    taken = set(choice.columns)
    others = [n for n, name in enumerate(header.names) if n not in taken and not is_unnamed_index(name)]
    for column in others:
        header.find(cast(ColumnName, header.names[column]))  # It refuses a name that two columns have.
    if not others and not choice.inputs:
        raise ValueError(f"No column of {header.source} is left to be an input. Check separator= (--separator).")
    return choice._replace(inputs=[*choice.inputs, *others])


def _complete_without_targets(header: Header, choice: Choice, wanted: Wanted) -> Choice | None:
    """With the column of conversations or of plain texts. None if the table has targets."""
    if choice.labels or header.find_present(wanted.trained_labels, choice.columns):
        return None
    if wanted.without_label:
        return _complete(header, choice, dataclasses.replace(wanted, labelled=False))._replace(labels=())
    others = unchosen(header.names, choice)
    conversations = [column for column in others if header.keys[column] in CONVERSATION_NAMES]
    trained = header.find_present(wanted.trained_inputs, choice.columns)
    inputs = list(choice.inputs) or trained or conversations[:1] or others[:1]
    rest = [header.keys[column] for column in others if column not in inputs]
    if not inputs or any(key in WRITTEN_NAMES or key == "target" for key in rest):
        return None
    was_trained_without_targets = bool(trained) and not wanted.trained_labels
    is_only_column = not rest and not wanted.trained_labels
    if was_trained_without_targets or is_only_column or header.keys[inputs[0]] in CONVERSATION_NAMES:
        return choice._replace(inputs=inputs)
    return None


def _complete(header: Header, choice: Choice, wanted: Wanted) -> Choice:
    """With a text and a label. If only one column remains for one of them, that column is taken.

    A text to write could as well be the source, so it is taken only if the user has named the source.
    """
    if not choice.inputs:
        choice = choice._replace(inputs=header.find_present(wanted.trained_inputs, choice.columns))
    if not choice.labels and (wanted.labelled or not choice.inputs):
        choice = choice._replace(labels=header.find_present(wanted.trained_labels, choice.columns)[:1])
    may_be_swapped = wanted.writes and not choice.inputs
    if not choice.inputs:
        choice = choice._replace(inputs=_by_usual_name(header, "text", choice, wanted))
    if not choice.labels and (wanted.labelled or not choice.inputs):
        choice = choice._replace(labels=_by_usual_name(header, "label", choice, wanted))
    lacks_label = wanted.labelled and not choice.labels
    others = unchosen(header.names, choice)
    if lacks_label and may_be_swapped:
        raise _unclear(header, ["text", "label"], wanted)
    if len(others) == 1 and not choice.inputs and not lacks_label:
        choice = choice._replace(inputs=others)
    elif len(others) == 1 and choice.inputs and lacks_label:
        choice = choice._replace(labels=others)
    elif not choice.inputs and lacks_label:
        raise _unclear(header, ["text", "label"], wanted)
    elif not choice.inputs:
        raise _unclear(header, ["text"], wanted)
    elif lacks_label:
        raise _unclear(header, ["label"], wanted)
    if not wanted.inputs:
        _check_guessed_inputs(header, choice, wanted)
    return choice


def _check_guessed_inputs(header: Header, choice: Choice, wanted: Wanted) -> None:
    names = header.names
    source = header.source
    chosen = [names[column] for column in choice.inputs]
    others = [names[column] for column in unchosen(names, choice)]
    absent = [name for name in wanted.trained_inputs if name not in header]
    is_plain_text = key_of(chosen[0]) in USUAL_NAMES["text"][0]
    if absent and (len(wanted.trained_inputs) > 1 or (others and not is_plain_text)):
        raise ValueError(
            f"The model was trained on {show_all(absent)}, which {source} lacks. Its columns are: {show_all(names)}. "
            "Name the column of texts with text= (--text)."
        )
    parts_of_prompts = [name for name in others if key_of(name) in PROMPT_NAMES | PROMPT_PART_NAMES]
    has_prompts = wanted.writes and not PROMPT_NAMES.isdisjoint(header.keys)
    if parts_of_prompts and has_prompts and wanted.labelled and not wanted.trained_inputs:
        raise ValueError(
            f"The column {show(parts_of_prompts[0])} of {source} looks like part of the prompt. To join it to "
            f"{show(chosen[0])}, name both with text= (--text, for each); to leave it out, name only that one."
        )
    second_texts = [name for name in others if _SECOND_TEXT.fullmatch(key_of(name))]
    if second_texts and wanted.labelled and not wanted.trained_inputs:
        raise ValueError(
            f"The column {show(second_texts[0])} of {source} looks like a second text. To read both, give "
            f"inputs=[{show_all([*chosen, second_texts[0]])}] (--input, for each); to read one, name it with text= "
            "(--text)."
        )


def _complete_pairs(header: Header, choice: Choice, wanted: Wanted) -> Choice:
    """With the columns to compare, and with the column of scores if there is one."""
    names = header.names
    keys = header.keys
    if not choice.inputs and all(name in header for name in wanted.trained_inputs):
        choice = choice._replace(inputs=header.find_present(wanted.trained_inputs, choice.columns))
    if not choice.labels and not wanted.without_label:
        usual = [column for column, key in enumerate(keys) if key in SCORE_NAMES and column not in choice.columns]
        choice = choice._replace(labels=header.find_present(wanted.trained_labels, choice.columns) or usual)
        if len(choice.labels) > 1:
            raise _unclear(header, ["label"], wanted)
    others = unchosen(names, choice)
    if not choice.inputs and NEGATIVE_NAMES.issuperset(keys[column] for column in others[2:]):
        choice = choice._replace(inputs=others)
    if len(choice.inputs) < 2 or set(choice.labels) & set(choice.inputs):
        raise ValueError(
            f"This task takes pairs of texts, and no labels but scores. Cannot tell which two columns of "
            f"{header.source} hold them: {show_all(names)}. Name each with --input, or in Python with inputs=[...]."
        )
    return choice


def _ranked_names(role: str, keys: list[str], all_keys: set[str], wanted: Wanted) -> Sequence[set[str]]:
    """The usual names for a role, the likeliest first. `keys` are those of the columns that have no role yet."""
    ranks = USUAL_NAMES[role]
    if role == "label":
        is_of_fnets_predict = {"tags", "spans"} <= set(keys) and not WORD_NAMES & all_keys
        if is_of_fnets_predict:
            return [ranks[0], {"spans"}]
        if wanted.writes:
            return [ranks[0], {"target"}, WRITTEN_NAMES, *ranks[1:]]
        return ranks
    if wanted.writes:
        ranks = (*ranks, PROMPT_NAMES, CONVERSATION_NAMES)
    has_tags = any(key == "tag" or key.endswith("tags") for key in keys) or wanted.sentence is not None
    has_tags |= wanted.labelled and wanted.words and SPAN_NAMES.isdisjoint(all_keys)
    if not has_tags or SPAN_NAMES & set(map(key_of, wanted.labels)):
        return ranks
    # Tags belong to words, and not to a raw text.
    if "text" in keys:
        return [{"tokens", "words"}, *ranks]
    return [{"tokens", "words"}, WORD_NAMES, *ranks]


def _by_usual_name(header: Header, role: str, choice: Choice, wanted: Wanted) -> list[int]:
    """The one column that has a usual name for the role, or none."""
    taken = set(choice.columns)
    keys = ["" if column in taken else key for column, key in enumerate(header.keys)]
    for rank in _ranked_names(role, keys, set(header.keys), wanted):
        found = [column for column, key in enumerate(keys) if key in rank]
        if len(found) > 1:
            raise _unclear(header, [role], wanted)
        if found:
            return found
    return []


def _unclear(header: Header, roles: list[str], wanted: Wanted) -> ValueError:
    function = "fnets.read" if wanted.labelled else "fnets.data.read_texts"
    arguments = ", ".join(f"{role}=..." for role in roles)
    flags = " and ".join(f"--{role}" for role in roles)
    pronoun = "them" if len(roles) > 1 else "it"
    message = (
        f"Cannot tell which column of {header.source} holds the {' and which the '.join(roles)}. Its columns are: "
        f"{show_all(header.names)}. Name {pronoun} with {flags}, or in Python with {function}(source, {arguments})."
    )
    if wanted.labelled and wanted.writes:
        message += " For plain texts that have no targets, give --no-label, or label=False."
    elif wanted.labelled and "text" in roles:
        message += " For numbers, categories or several inputs, give --input for each or --input all, or inputs=."
    return ValueError(message)
