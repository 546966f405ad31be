"""The lines in which `fit` says what it has read."""

from fnets._examples import Dataset, columns_of, describe_labels, label_counts
from fnets._views import shortened
from fnets.runtime import count_of, show, show_all

_SHOWN = 80  # Characters of the first example.


def _first_example(data: Dataset) -> str:
    value, label = data[0]
    if data.label_form == "per word" and isinstance(value, list):
        tagged = (f"{word}/{tag}" for word, tag in zip(value[:_SHOWN], label, strict=False))
        return show(" ".join(tagged), _SHOWN)
    if label in (None, []):
        answer = "no label"
    elif isinstance(label, list):
        answer = show_all(label, 10)
    else:
        answer = show(label, _SHOWN)
    return f"{show(shortened(value, _SHOWN), _SHOWN + 1)}, with {answer}"


def describe_reading(data: Dataset) -> str:
    noun = "tag" if data.label_form == "per word" else "label"
    summary = f"Read {count_of(len(data), 'example')} with {describe_labels(data, noun)}"
    single = [label for label, count in label_counts(data).items() if count == 1]
    if single and data.label_form != "tokens":  # A model may well split its targets in another way.
        summary += f" ({show_all(single, 3)} only once)"
    columns = str(columns_of(data))
    if columns:
        summary += f"; {columns}"
    return f"{summary}.\nThe first, from {data.origin(0)}: {_first_example(data)}."
