"""Examples that are well formed, but could be two things. Each check's error names the option that settles it.

A check applies only where the reader has had to guess, so an option that was given is never doubted.
"""

import collections
import itertools
import math
import re
from collections.abc import Callable

from fnets._examples import Dataset, first_with_label, forms_of, label_counts, mostly_distinct, repeats_a_label
from fnets._tables import WORD_NAMES, key_of, unchosen
from fnets.data._reading_plan import Reading
from fnets.runtime import BadCell, NumberReader, as_names, count_of, is_printed_list, show, show_all

_SAMPLE = 200  # Examples, for checks of their inputs.
_FEWEST_STEPS = 8  # Fewer numbers are more likely the channels of a frame.
_MOST_SCORES = 11  # Up to so many numbers with fractions, such as half stars, may well be meant as classes.
_SENTENCE_COLUMN = re.compile(r"(sent|sentence|doc|document|seq|sequence)(id|idx|index|no|nr|num|number)|sent(ence)?")
_PRINTED_LIST = re.compile(r"""[\[(](['"].*['"],?|np\..*|[\d., ]*\d[, ][\d., ]+|\d+)[\])]""")
_PRINTED_OBJECT = re.compile(r"""\{ ?['"].*\}|\[ ?[\[{(].*\]""")
_AS_CLASSES = "If each label is one class as it stands, give task='classify'"


class _Evidence:
    """What the checks look at."""

    def __init__(self, data: Dataset, reading: Reading) -> None:
        self.data = data
        self.reading = reading
        self.name = reading.table.name
        self.label_form = data.label_form
        self.input_form = "".join(forms_of(data))
        self.counts = collections.Counter[str]()
        if reading.has_named_labels:
            self.counts = label_counts(data)
        self.sample = data[:: math.ceil(len(data) / _SAMPLE)]
        self.unread = [str(reading.table.columns[n]) for n in unchosen(reading.table.columns, reading.choice)]
        has_columns = reading.table.choice is None or reading.table.format.startswith("conll")
        is_text_named = reading.wanted.inputs or reading.trained.text or reading.trained.model_task
        self.is_text_guessed = has_columns and not is_text_named

    def where(self, labels: list[str]) -> str:
        label, origin = first_with_label(self.data, set(labels))
        return f"{show(label)} in {origin}"


def _totals(seen: _Evidence) -> str | None:
    first_input = next(iter(seen.data.inputs.values()))
    last_cell = first_input[-1]
    if not isinstance(last_cell, str) or last_cell.strip(" :").lower() not in ("total", "sum"):
        return None
    if seen.reading.expected_form not in (None, "numbers") or seen.data.labels.count(seen.data.labels[-1]) > 1:
        return None
    if seen.reading.is_task_guessed:
        remedy = "give task='classify'"
    else:
        remedy = "move it further up"
    return (
        f"The last row, {seen.data.origin(-1)}, looks like a row of totals. Remove it or, if it is an example, {remedy}"
    )


def _no_text(seen: _Evidence) -> str | None:
    if not seen.is_text_guessed or seen.input_form not in ("text", "words", "ids"):
        return None
    if len(seen.data) < 2 or any(seen.data.texts):
        return None
    return f"Every text in {seen.name} is empty. Name the column of texts with text= (--text)"


def _counting_words(seen: _Evidence) -> str | None:
    if not seen.is_text_guessed or seen.input_form != "words":
        return None
    sentences = [words for words in seen.sample.texts if len(words) > 1]
    pairs = [pair for words in sentences for pair in itertools.pairwise(words)]
    steps = sum(a.isdecimal() and len(a) < 10 and b == str(int(a) + 1) for a, b in pairs)
    if not pairs or steps < 0.9 * len(pairs):
        return None
    return (
        f"The words of {seen.name} count upwards: {show_all(sentences[0], 3)}. Name the column of words with text= "
        "(--text)"
    )


def _word_rows(seen: _Evidence) -> str | None:
    columns = [column for column in seen.unread if _SENTENCE_COLUMN.fullmatch(key_of(column))]
    if seen.input_form != "text" or seen.label_form != "one" or not columns:
        return None
    if sum(len(text.split()) > 1 for text in seen.sample.texts) > len(seen.sample) / 10:
        return None
    return (
        f"The texts of {seen.name} are single words, beside the column {show(columns[0])}. If each row is a word of a "
        f"sentence, give sentence={show(columns[0])} (--sentence). If each is an example, give task='classify'"
    )


def _one_sentence(seen: _Evidence) -> str | None:
    if seen.input_form != "words" or len(seen.data) > 1:
        return None
    if not any(re.search(r"[^\d\s] +\S", word) for word in seen.data.texts[0]):  # "10 000" is one word.
        return None
    return (
        f"{seen.name} could be one sentence with tags, or texts and their labels. For a sentence, give task='tag' "
        "(--task tag). For texts, give each its own line"
    )


def _printed_labels(seen: _Evidence) -> str | None:
    lists = [name for name in seen.counts if _PRINTED_LIST.fullmatch(name) and is_printed_list(name)]
    if lists:
        return (
            f"The label {seen.where(lists)} is a printed list. To read the lists, give task='multilabel' or 'tag' "
            f"(--task), and for numbers label_names= (--label-names). {_AS_CLASSES}"
        )
    objects = [name for name in seen.counts if _PRINTED_OBJECT.fullmatch(name)]
    if objects:
        return (
            f"The label {seen.where(objects)} is JSON. Put the label in a column of its own, and name that with "
            f"label=. {_AS_CLASSES}"
        )
    return None


def _spaced_tags(seen: _Evidence) -> str | None:
    if seen.label_form != "one" or seen.input_form != "text":
        return None
    sizes = [(len(text.split()), len(label.split())) for text, label in seen.sample]
    equal = [words for words, tags in sizes if words == tags]
    has_tags = any(re.search(r"(^| )(O|[BI]-\S+)( |$)", label) for label in seen.counts) or len(set(equal)) > 2
    if len(equal) < 0.9 * len(sizes) or max(equal) < 2 or not has_tags:
        return None
    return (
        f"The labels of {seen.name}, such as {show(seen.data.labels[0])}, have as many words as their texts. If they "
        f"are tags, give task='tag' (--task tag). {_AS_CLASSES}"
    )


def _swapped(seen: _Evidence) -> str | None:
    names = seen.counts
    if seen.reading.wanted.labels or not mostly_distinct(len(names), names.total()):
        return None
    if sum(len(name.split()) for name in names) <= 4 * len(names):
        return None
    return (
        f"The labels of {seen.name} look like texts: most are long and occur once. If the columns are swapped, name "
        f"them with text= and label= (--text, --label). To write such texts, give task='generate'. {_AS_CLASSES}"
    )


def _lists_of_numbers(seen: _Evidence) -> str | None:
    if seen.input_form != "ids" or seen.label_form not in ("per word", "several"):
        return None
    if not seen.counts or not all(map(str.isdigit, seen.counts)):
        return None
    return (
        f"The inputs and the labels of {seen.name} are both lists of numbers. Say what they are with task='tag', "
        "'multilabel' or 'generate' (--task)"
    )


def _is_amount(label: str) -> bool:
    try:
        return bool(NumberReader.readings(label))
    except BadCell:
        return False


def _numbered_tags(seen: _Evidence) -> str | None:
    if seen.input_form != "words" or seen.label_form != "per word" or not seen.counts:
        return None
    if not all(name.removeprefix("-").isdigit() for name in seen.counts):
        return None
    return (
        f"The tags of {seen.name} are numbers, which do not say where a span begins or which words lie in none. Give "
        "their names, with label_names= (--label-names). If each number is a class of its own, give task='tag'"
    )


def _control_characters(seen: _Evidence) -> str | None:
    found = re.search("[\x01-\x08\x1c-\x1f]", "".join(seen.counts))
    if found is None or seen.reading.form == "one":
        return None
    return (
        f"The labels of {seen.name} hold the character {found[0]!r}. If it stands between tags, and between their "
        f"words, give task='tag' and label_separator={found[0]!r} (--task, --label-separator). A file with a "
        "sentence on each line is no CoNLL, so it needs format='tsv' and the columns' names or numbers"
    )


def _channels_first(seen: _Evidence) -> str | None:
    if "vectors" not in seen.input_form or seen.reading.trained.model_task or len(seen.data) < 2:
        return None
    kinds = itertools.chain(seen.reading.kinds, itertools.repeat(None))
    for (name, values), form, kind in zip(seen.sample.inputs.items(), forms_of(seen.data), kinds, strict=False):
        if form != "vectors" or kind is not None:
            continue
        shapes = {series.shape for series in values}
        frames, width = values[0].shape
        if len(shapes) == 1 and frames < width and width >= _FEWEST_STEPS:
            return (
                f"Every series in {seen.name} has {count_of(frames, 'frame')} of {width:,} numbers. The order of the "
                "axes must be [cases, steps, channels]. If it is [cases, channels, steps], swap the last two axes, as "
                "in X.transpose(0, 2, 1). If it is right, name the kind: inputs='vectors' in fit, or "
                f"inputs={{{show(name)}: 'vectors'}} in read"
            )
    return None


def _scores(seen: _Evidence) -> str | None:
    names = seen.counts
    if seen.label_form != "one" or len(names) <= _MOST_SCORES or not all(map(_is_amount, names)):
        return None
    if "category" in map(seen.reading.table.declared, seen.reading.choice.labels):
        return None
    if not any(re.search("[.,]", name) for name in names) and not mostly_distinct(len(names), len(seen.data)):
        return None
    return (
        f"The labels of {seen.name} are {len(names):,} different numbers. To predict a number, give task='regress' "
        f"(--task regress). {_AS_CLASSES}"
    )


def _tags_or_sets(seen: _Evidence) -> str | None:
    if seen.label_form != "several" or seen.input_form != "text":
        return None
    has_spans = "O" in seen.counts and any(re.match(r"[BI]-", label) for label in seen.counts)
    has_words = bool(WORD_NAMES & set(map(key_of, seen.unread)))
    if not (has_spans or (has_words and repeats_a_label(seen.data))):
        return None
    return (
        f"The labels of {seen.name}, such as {show_all(list(seen.counts), 3)}, could be tags. If there is one for each "
        "word, give task='tag' (--task tag). If they are for the whole text, give task='multilabel'"
    )


def _empty_lists(seen: _Evidence) -> str | None:
    """Older exports of doccano have no mark but the key "label"."""
    reading = seen.reading
    if seen.label_form != "several" or seen.data.soft_labels or reading.label_separator:
        return None
    lengths = list(map(len, seen.data.labels))
    has_its_key = reading.table.format.startswith("json") and reading.names_of(reading.choice.labels) == ("label",)
    may_be_of_doccano = reading.is_of_doccano or (has_its_key and max(lengths) == 1)
    if 0 not in lengths or not may_be_of_doccano:
        return None
    return (
        f"The list of labels in {seen.data.origin(lengths.index(0))} is empty. If that means that the text was not "
        "annotated, remove it or, for labels that exclude each other, give task='classify' (--task classify), which "
        "skips it. If it means that no label applies, give task='multilabel'"
    )


def _lists_of_one(seen: _Evidence) -> str | None:
    if seen.label_form != "several" or seen.data.soft_labels or seen.reading.label_separator:
        return None
    if len(seen.reading.wanted.labels) > 1 or any(len(labels) != 1 for labels in seen.data.labels):
        return None
    return (
        f"Every text in {seen.name} has a list of exactly one label. If the labels exclude each other, give "
        "task='classify' (--task classify), which is more accurate. If not, give task='multilabel'"
    )


def _joined_labels(seen: _Evidence) -> str | None:
    reading = seen.reading
    if reading.form not in (None, "several") or reading.label_separator or reading.trained.model_task:
        return None
    if seen.label_form == "per word" or any(len(as_names(label)) > 1 for label in seen.data.labels):
        return None

    def is_joined(name: str, mark: str) -> bool:
        parts = list(filter(None, map(str.strip, name.split(mark))))
        return len(parts) > 1 and (mark == "|" or any(part in seen.counts for part in parts))

    for mark in ",;|#":
        joined = [name for name in seen.counts if mark in name and is_joined(name, mark)]
        if joined:
            return (
                f"The label {seen.where(joined)} could be several. If it is, give the label separator {mark!r} "
                f"(label_separator=, --label-separator). {_AS_CLASSES}"
            )
    return None


def _near_labels(seen: _Evidence) -> str | None:
    if not seen.reading.merge_labels or seen.reading.trained.model_task:
        return None
    near = [name for name in seen.counts if re.search(r"\.0*$", name) and re.sub(r"\.0*$", "", name) in seen.counts]
    if not near:
        return None
    return (
        f"The label {seen.where(near)} also occurs without that ending. If the two are one class, spell them alike. If "
        "not, give merge_labels=False (--no-merge-labels)"
    )


_OF_ANY_READING = (_totals, _no_text, _counting_words, _channels_first)
_OF_A_GUESSED_TASK = (
    _numbered_tags,
    _word_rows,
    _one_sentence,
    _printed_labels,
    _spaced_tags,
    _swapped,
    _lists_of_numbers,
    _scores,
    _tags_or_sets,
    _empty_lists,
    _lists_of_one,
)
_OF_NAMES = (_control_characters, _joined_labels, _near_labels)


def refuse_ambiguities(data: Dataset, reading: Reading) -> None:
    seen = _Evidence(data, reading)
    checks: list[Callable[[_Evidence], str | None]] = list(_OF_ANY_READING)
    if reading.is_task_guessed:
        checks += _OF_A_GUESSED_TASK
    if reading.has_named_labels:
        checks += _OF_NAMES
    for check in checks:
        message = check(seen)
        if message is not None:
            raise ValueError(f"{message}.")
