"""The names of the columns that examples came from."""

import collections
from typing import NamedTuple

from fnets.runtime.calling import as_names
from fnets.runtime.messages import show, show_all
from fnets.runtime.notation import Notation
from fnets.runtime.outputs import Output

_MOST_OF_A_KIND = 100  # More columns of one kind are described together.


class Columns(NamedTuple):
    """The names of the columns that examples came from, if they had names, and how they were read."""

    text: tuple[str, ...] = ()
    label: str | tuple[str, ...] | None = None
    kinds: tuple[str | None, ...] = ()  # Of inputs that are kept apart. Without any, the columns are joined.
    task: str | None = None
    # The task and the labels of a model that was or will be trained on these columns. A task that is given as a class
    # spares the import of `fnets.tasks`.
    model_task: str | type[Output] | None = None
    model_labels: tuple[str, ...] = ()
    series: str | bool | None = None  # The option of `read`. `text` then has the channels of the one input.
    notations: tuple[Notation, ...] = ()  # Of each input.

    def _inputs(self) -> str:
        if self.series is True:
            return "a series from each row"
        if self.series is not None:
            return f"a series for each {show(self.series)}, of {show_all(self.text)}"
        if not self.kinds:
            return f"texts from {' + '.join(map(show, self.text))}"
        columns = list(zip(self.text, self.kinds, strict=False))
        commonest, count = collections.Counter(self.kinds).most_common(1)[0]
        if count <= _MOST_OF_A_KIND:
            return "inputs " + ", ".join(f"{show(name)} ({kind})" for name, kind in columns)
        listed = [f"{show(name)} ({kind})" for name, kind in columns if kind != commonest]
        names = [name for name, kind in columns if kind == commonest]
        listed.append(f"{count:,} from {show(names[0])} to {show(names[-1])} ({commonest})")
        return "inputs " + ", ".join(listed)

    def __str__(self) -> str:
        parts = []
        if self.text or self.series:
            parts.append(self._inputs())
        if self.label:
            parts.append(f"labels from {show_all(as_names(self.label))}")
        return ", ".join(parts)


UNNAMED = Columns()
