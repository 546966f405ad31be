"""The names of the columns that examples came from."""

from typing import NamedTuple

from fnets.runtime import as_names, show, show_all


class Columns(NamedTuple):
    """The names of the columns that examples came from, if they had names, and how they were read."""

    text: tuple[str, ...] = ()
    label: str | tuple[str, ...] | None = None
    kinds: tuple[str | None, ...] = ()  # Of inputs that are kept apart. Without any, the columns are joined.
    task: str | None = None
    model_task: str | None = None  # With its labels, of a model that was or will be trained on these columns.
    model_labels: tuple[str, ...] = ()

    def __str__(self) -> str:
        found = f"texts from {' + '.join(map(show, self.text))}"
        if self.kinds:
            found = "inputs " + ", ".join(
                f"{show(name)} ({kind})" for name, kind in zip(self.text, self.kinds, strict=False)
            )
        labels = [f"labels from {show_all(as_names(self.label))}"] if self.label else []
        return ", ".join([found, *labels] if self.text else labels)


UNNAMED = Columns()
