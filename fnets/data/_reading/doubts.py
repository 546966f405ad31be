"""One pass over examples that are well formed, whatever their source, for signs that they are something else.

Each check gives a warning that names the option which settles it, or None. An option that was given is not doubted.
"""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterator

from fnets._core import as_names, show, show_all
from fnets.data._dataset import Dataset, first_with_label, forms_of, label_counts
from fnets.data._reading.columns import WORD_NAMES, key_of
from fnets.data._reading.source import Request
from fnets.data._reading.structure import is_printed_list

_SAMPLE = 200  # Examples, for checks of their inputs.
_MOST_SCORES = 11  # Up to so many numbers with fractions, such as half stars, may well be meant as classes.
_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?")
_SENTENCE_COLUMN = re.compile(r"(sent|sentence|doc|document|seq|sequence)(id|idx|index|no|nr|num|number)|sent(ence)?")
_SECOND_TEXT = re.compile(r"(text|sentence|question|sent|input|review)(pair|[2b])|hypothesis")


def mostly_distinct(labels: int, examples: int) -> bool:
    """Whether there are too many labels for them to be classes."""
    return examples >= 20 and 2 * labels > examples


class _Seen:
    def __init__(self, data: Dataset, request: Request, name: str) -> None:
        self.data, self.request, self.name = data, request, name
        self.counts = collections.Counter[str]() if data.label_form == "tokens" else label_counts(data)
        self.form, self.inputs = data.label_form, "".join(forms_of(data))
        self.is_guessed = request.task is None and request.trained.model_task is None
        self.has_names = bool(request.label_names or request.found.class_names)
        read = {key_of(x) for x in (*request.found.columns.text, *as_names(request.found.columns.label or ()))}
        self.unread = [column for column in request.found.header if key_of(column) not in read]

    @functools.cached_property
    def sample(self) -> Dataset:
        return self.data[:: -(-len(self.data) // _SAMPLE)]

    def about(self, labels: list[str], what: str, remedy: str) -> str | None:
        """`what` has a field for those labels."""
        if not labels:
            return None
        where = first_with_label(self.data, set(labels))[1]
        return f"{what.format(show_all(labels, 3))}; the first is {where}. {remedy}."


def _totals(seen: _Seen) -> str | None:
    first, label = next(iter(seen.data.inputs.values()))[-1], seen.data.labels[-1]
    if not isinstance(first, str) or first.strip(" :").lower() not in ("total", "sum") or seen.form == "tokens":
        return None
    doubt = f"Read {seen.data.origin(-1)} as an example, but it looks like a row of totals. If it is, remove it."
    return doubt if seen.data.labels.count(label) == 1 else None


def _no_text(seen: _Seen) -> str | None:
    is_empty = seen.inputs in ("text", "words", "ids") and len(seen.data) > 1 and not any(seen.data.texts)
    return f"Every text in {seen.name} is empty. Name the column of texts with text= (--text)." if is_empty else None


def _one_sentence(seen: _Seen) -> str | None:
    if seen.inputs != "words" or len(seen.data) > 1:
        return None
    if not any(re.search(r"[^\d\s] +\S", word) for word in seen.data.texts[0]):  # "10 000" is one word.
        return None
    return f"Read {seen.name} as one sentence with tags. If those are texts and their labels, give each its own line."


def _counting_words(seen: _Seen) -> str | None:
    sentences = [words for words in seen.sample.texts if len(words) > 1] if seen.inputs == "words" else []
    pairs = [pair for words in sentences for pair in itertools.pairwise(words)]
    steps = sum(a.isdecimal() and len(a) < 10 and b == str(int(a) + 1) for a, b in pairs)
    if not pairs or steps < 0.9 * len(pairs):
        return None
    return (
        f"The words of {seen.name} count upwards: {show_all(sentences[0], 3)}. If that column numbers them, name the "
        "column of words with text= (--text)."
    )


def _word_rows(seen: _Seen) -> str | None:
    columns = [column for column in seen.unread if _SENTENCE_COLUMN.fullmatch(key_of(column))]
    if seen.inputs != "text" or seen.form != "one" or not columns:
        return None
    if sum(len(text.split()) > 1 for text in seen.sample.texts) > len(seen.sample) / 10:
        return None
    return (
        f"The texts of {seen.name} are single words, beside the column {show(columns[0])}. If each row is a word of a "
        f"sentence, give sentence={show(columns[0])} (--sentence)."
    )


def _second_text(seen: _Seen) -> str | None:
    columns = [column for column in seen.unread if _SECOND_TEXT.fullmatch(key_of(column))]
    if not columns or seen.request.text or seen.request.trained.text or seen.request.pairs:
        return None
    both = show_all([*seen.request.found.columns.text, columns[0]])
    return (
        f"Left out the column {show(columns[0])} of {seen.name}, which looks like a second text. To read both, give "
        f"inputs=[{both}] (--input, for each); to read one, name it with text= (--text)."
    )


def _unfiltered_answers(seen: _Seen) -> str | None:
    if not {"answer", "_task_hash"} <= set(seen.unread) or seen.request.found.is_filtered:
        return None
    return (
        f"Read every row of {seen.name}, though Prodigy's column 'answer' may reject some. Give Prodigy's own JSON "
        "Lines, or keep the accepted rows and drop that column."
    )


def _numbered_tags(seen: _Seen) -> str | None:
    if seen.form not in ("per word", "several") or seen.has_names or not seen.counts:
        return None
    if not all(map(str.isdigit, seen.counts)) or seen.request.trained.model_task is not None:
        return None
    remedy = "Give their names as label_names= (--label-names)"
    if seen.inputs == "ids" and seen.is_guessed:
        spans = f" Tags that are numbers have no spans. {remedy}." if seen.form == "per word" else ""
        return (
            f"The inputs and the labels of {seen.name} are both lists of numbers, and were read for the task "
            f"{seen.data.task!r}. Say which is meant with task='tag', 'multilabel' or 'generate' (--task).{spans}"
        )
    if seen.form == "per word" and seen.inputs == "words":
        return f"The tags of {seen.name} are numbers, so their spans cannot be found or scored. {remedy}."
    return None


def _single_lists(seen: _Seen) -> str | None:
    if seen.form != "several" or not seen.is_guessed or any(len(labels) != 1 for labels in seen.data.labels):
        return None
    return (
        f"Every text in {seen.name} has a list of exactly one label, and was read as if it might have several. If the "
        "labels exclude each other, give task='classify' (--task classify), which is more accurate; if not, "
        "task='multilabel'."
    )


def _scores(seen: _Seen) -> str | None:
    names = seen.counts
    if (
        seen.form != "one"
        or not seen.is_guessed
        or len(names) <= _MOST_SCORES
        or not all(map(_NUMBER.fullmatch, names))
    ):
        return None
    if not any("." in name for name in names) and not mostly_distinct(len(names), len(seen.data)):
        return None
    return (
        f"The labels of {seen.name} are {len(names):,} different numbers, each taken for a class of its own. To "
        "predict a number, give task='regress' (--task regress)."
    )


def _spaced_tags(seen: _Seen) -> str | None:
    if seen.form != "one" or seen.inputs != "text" or not seen.is_guessed:
        return None
    sizes = [(len(text.split()), len(label.split())) for text, label in seen.sample]
    equal = [words for words, tags in sizes if words == tags]
    has_tags = any(re.search(r"(^| )(O|[BI]-\S+)( |$)", label) for label in seen.counts) or len(set(equal)) > 2
    if len(equal) < 0.9 * len(sizes) or max(equal) < 2 or not has_tags:
        return None
    return (
        f"The labels of {seen.name}, such as {show(seen.data.labels[0])}, have as many words as their texts, but each "
        "was read as one class. If they are tags, give task='tag' (--task tag)."
    )


def _tags_as_sets(seen: _Seen) -> str | None:
    if seen.form != "several" or seen.inputs != "text" or not seen.is_guessed:
        return None
    has_spans = "O" in seen.counts and any(re.match(r"[BI]-", label) for label in seen.counts)
    has_repeats = any(isinstance(x, list) and len(set(x)) < len(x) for x in seen.data._as_written.values())
    if not (has_spans or (has_repeats and WORD_NAMES & set(map(key_of, seen.unread)))):
        return None
    return (
        f"The labels of {seen.name}, such as {show_all(list(seen.counts), 3)}, were read as several for each text. If "
        "there is one for each word, give task='tag' (--task tag); if not, task='multilabel'."
    )


def _structured_labels(seen: _Seen) -> str | None:
    printed = re.compile(r"""[\[(](['"].*['"],?|np\..*|[\d., ]*\d[, ][\d., ]+|\d+)[\])]""")
    lists = [name for name in seen.counts if printed.fullmatch(name) and is_printed_list(name)]
    remedy = "To read the lists, give task='multilabel' or 'tag' (--task), and for numbers label_names= (--label-names)"
    objects = [name for name in seen.counts if re.fullmatch(r"""\{ ?['"].*\}|\[ ?[\[{(].*\]""", name)]
    return seen.about(lists, "Read the printed list {} as one label", remedy) or seen.about(
        objects, "Read the JSON {} as one label", "Put the label in a column of its own, and name it with label="
    )


def _swapped(seen: _Seen) -> str | None:
    names = seen.counts
    if not mostly_distinct(len(names), names.total()) or sum(len(name.split()) for name in names) <= 4 * len(names):
        return None
    return (
        "The labels look like texts: most are long and occur once. Check that the columns are not swapped, and name "
        "them with text= and label= (--text, --label)."
    )


def _glued_labels(seen: _Seen) -> str | None:
    for mark in ",;:" if seen.request.found.format == "fasttext" and seen.request.separator is None else ():
        if len(seen.counts) > 1 and all(mark in name for name in seen.counts):
            remedy = f"If the text starts after it, give separator={mark!r} (--separator); if not, separator=' '"
            return seen.about(list(seen.counts), f"Every label holds {mark!r}: {{}}", remedy)
    return None


def _joined_labels(seen: _Seen) -> str | None:
    for mark in ",;|#":
        parts = {name: list(filter(None, map(str.strip, name.split(mark)))) for name in seen.counts if mark in name}
        if joined := [name for name, own in parts.items() if len(own) > 1 and any(x in seen.counts for x in own)]:
            remedy = f"If they are several, give the label separator {mark!r} (label_separator=, --label-separator)"
            return seen.about(joined, "Read {} as one label each", remedy)
    return None


def _near_labels(seen: _Seen) -> str | None:
    near = [name for name in seen.counts if (bare := re.sub(r"\.0*$", "", name)) != name and bare in seen.counts]
    what = "Kept {} apart from the same label without that ending"
    return seen.about(near, what, "If they are one class, spell them alike")


Check = Callable[[_Seen], str | None]
_OF_INPUTS: tuple[Check, ...] = (_totals, _no_text, _one_sentence, _counting_words, _word_rows, _second_text)
# The first that applies explains the labels, and the later ones would only be its echoes.
_OF_LABELS: tuple[Check, ...] = (_structured_labels, _spaced_tags, _swapped, _glued_labels, _numbered_tags, _scores)
_OF_LABELS += (_tags_as_sets, _joined_labels, _near_labels, _single_lists)


def doubts_about(data: Dataset, request: Request, name: str) -> Iterator[str]:
    seen = _Seen(data, request, name)
    yield from filter(None, (check(seen) for check in (*_OF_INPUTS, _unfiltered_answers)))
    if request.has_named_labels:
        yield from itertools.islice(filter(None, (check(seen) for check in _OF_LABELS)), 1)
