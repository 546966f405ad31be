"""Whether examples have one label, several or a tag for each word, and checking that all of them do."""

from collections.abc import Callable, Sequence
from typing import Any

from fnets._examples import Store
from fnets.data._reading_plan import Reading
from fnets.runtime import IGNORED_TAG, LabelForm, as_names, count_of


def with_one_form(
    labels: list[Any], stores: dict[str, Store], reading: Reading, place: Callable[[int], str]
) -> tuple[LabelForm, list[Any]]:
    """The labels' form, which they tell if the task does not, and the labels in that form."""
    if reading.wanted.pairs:
        return _form_of_scores(labels, place), labels
    if reading.has_no_targets:
        return "none", labels
    sequences = [store for store in stores.values() if store.form in ("words", "ids", "vectors")]
    form = reading.form or _form_of(sequences, labels)
    if form == "per word":
        tagged = max(sequences, key=lambda store: _rows_with_a_tag_each(store, labels), default=None)
        _check_tags(tagged or next(iter(stores.values())), labels, place)  # Other inputs may have any length.
    elif form == "several" and reading.has_named_labels:
        labels = _as_sets(labels, place)
        if reading.label_names or reading.class_names:  # The ignored tag stands for a negative number.
            labels = [[name for name in label if name != IGNORED_TAG] for label in labels]
    elif form == "one":
        listed = next((row for row, label in enumerate(labels) if isinstance(label, list)), None)
        if listed is not None:
            raise ValueError(
                f"There is a list of labels in {place(listed)}. Give one, or the task 'multilabel' or 'tag'."
            )
    return form, labels


def _form_of_scores(scores: Sequence[Any], place: Callable[[int], str]) -> LabelForm:
    missing = [row for row, score in enumerate(scores) if score is None]
    if 0 < len(missing) < len(scores):
        raise ValueError(f"The pair in {place(missing[0])} has no score, but others have. Fill it in, or remove it.")
    if missing:
        return "none"
    return "numbers"


def _form_of(sequences: list[Store], labels: list[Any]) -> LabelForm:
    if any(store.form == "words" for store in sequences):
        return "per word"
    if all(isinstance(label, str) for label in labels):
        return "one"
    # A few rows with too few tags are mistakes in tags, not sets of labels.
    is_tagged = any(_rows_with_a_tag_each(store, labels) > 0.75 * len(labels) for store in sequences)
    if is_tagged:
        return "per word"
    return "several"


def _rows_with_a_tag_each(inputs: Store, labels: list[Any]) -> int:
    return sum(isinstance(label, list) and len(label) == len(inputs[row]) for row, label in enumerate(labels))


def _check_tags(inputs: Store, labels: list[Any], place: Callable[[int], str]) -> None:
    if inputs.form in ("text", "number") and any(map(inputs.raw, range(len(labels)))):
        raise ValueError(
            f"Tags need a list of words, ids or frames, from {place(0)} on. Name the kind 'words' to split a text."
        )
    if inputs.form == "vectors":
        sentence = "sequence"
        word = "frame"
    else:
        sentence = "sentence"
        word = "word"
    for row, tags in enumerate(labels):
        words = len(inputs[row])
        if isinstance(tags, str) or len(tags) != words:
            found = "one label" if isinstance(tags, str) else count_of(len(tags), "tag")
            raise ValueError(
                f"The {sentence} in {place(row)} has {count_of(words, word)} but {found}. Give one tag for each "
                f"{word}. For several labels of the whole text, give the text as one string."
            )


def _as_sets(labels: list[Any], place: Callable[[int], str]) -> list[list[str]]:
    names = {name for label in labels for name in as_names(label)}
    lengths = {len(as_names(label)) for label in labels}
    are_flags = any(names <= flags for flags in ({"0", "1"}, {"0.0", "1.0"}, {"False", "True"}))
    if are_flags and len(lengths) == 1 and min(lengths) > 1:
        raise ValueError(
            f"The labels, from {place(0)} on, are rows of yes-or-no flags. Name their places with label_names= "
            "(--label-names), or list the names of the labels that apply."
        )
    return [list(dict.fromkeys(as_names(label))) for label in labels]
