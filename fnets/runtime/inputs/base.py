"""What every kind of input does."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np

from fnets.runtime.calling import from_known_keys
from fnets.runtime.messages import describe
from fnets.runtime.notation import PLAIN, Notation
from fnets.runtime.printed import BadCell
from fnets.runtime.ragged import Ragged

CellForm = Literal["text", "words", "ids", "number", "date", "category", "vectors"]
T = TypeVar("T")

ALL_NUMBERS = "all_numbers"
ALL_CATEGORIES = "all_categories"

INPUTS: dict[str, type["Input"]] = {}
"""Each subclass of `Input` that has a name of its own, by that name."""


class Input:
    """How one column's raw values become an array or a Ragged, on the host. An artifact stores it.

    A subclass sets `name` and `samples`, and defines `encode`. Defining the class is what makes its name known to
    `fit` and `load`.

    Attributes:
        name: what `fit`'s option and artifacts call it.
        samples: a few synthetic raw values, on which `save` tries the model. What they encode to goes into the file.
        default_name: what a model calls it, if it has no other input.
        default_model: what is trained for it where no model is named, if not the task's.
        size: the rows that an embedding of it needs, which `fit` puts into a module's field `vocab_size`.
        form: what `parse` gives: "text", "words", "ids", "number", "date", "category" or "vectors". With None, the
            cells tell.
        joined_in: the name of the array in which it reaches the net beside other columns, if it has none of its own.
        notation: how its numbers or dates were written in training.
    """

    name: ClassVar[str]
    samples: Sequence[Any]
    default_name: ClassVar[str] = "x"
    default_model: ClassVar[str | None] = None
    size: int | None = None
    form: ClassVar[CellForm | None] = None
    joined_in: str | None = None
    notation: Notation = PLAIN

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            INPUTS[cls.name] = cls

    @classmethod
    def parse(cls, cell: Any) -> Any:
        """For `fnets.read`: the raw value in a cell of its column. A file of text has only strings in its cells."""
        return cell

    @classmethod
    def learn(cls, values: Sequence[Any]) -> Self:
        """Build the input from the training values.

        It may also take `held_out`, `vocab_size`, `tokenizer`, `module`, `limits` (a recipe's `reading_limits`) and
        `min_count`. An input that stores values should keep only those that `min_count` examples have, and take that
        argument in `grown` too.
        """
        return cls()

    def grown(self, values: Sequence[Any], most: int | None) -> Self:
        """For `start_from`: the input with up to `most` more ids, for what is new in these values.

        The new ids follow all the present ids.
        """
        return self

    @property
    def unknown_id(self) -> int | None:
        """The id that unknown values get, or None. A new id's embedding starts as a copy of this id's embedding."""
        return None

    def encode(self, values: Iterable[Any], first: int = 0) -> Ragged | np.ndarray:
        """A Ragged or an array with an entry for each value. Messages count the values from `first`."""
        raise NotImplementedError

    def check_examples(self, encoded: Any, origin: Callable[[int], str]) -> None:
        """Before training, refuse examples that the model cannot take. `origin(i)` says where example i came from."""

    def is_blank(self, encoded: Any) -> bool:
        """Whether these training examples hold nothing to learn from."""
        return False

    def warn(self, encoded: Any, first: int) -> None:
        """Before predicting, warn of values for which the answer will be a guess."""

    def unknown_examples(self, encoded: Any) -> np.ndarray | None:
        """The positions of the examples whose value is new to this input, or None if the input does not report them.

        A record lists such inputs under `unknown`.
        """
        return None

    def probes(self) -> list[Any]:
        """Encoded synthetic batches, with which an artifact checks itself. `save` takes the first that runs."""
        return [self.encode(self.samples)]

    @property
    def options(self) -> dict[str, Any]:
        """The constructor's arguments, as JSON can hold them."""
        return {}

    @property
    def files(self) -> dict[str, bytes]:
        """The files that an artifact must keep besides the `options`, by name."""
        return {}

    @classmethod
    def from_stored(cls, options: Mapping[str, Any], files: Mapping[str, bytes]) -> Self:
        """Rebuild the input from its stored `options` and `files`."""
        return from_known_keys(cls, options)

    def __repr__(self) -> str:
        if self.size is None:
            return f"{type(self).__name__}()"
        return f"{type(self).__name__}(size={self.size})"


def parse_each(parse: Callable[[Any], T], values: Iterable[Any], first: int = 0) -> list[T]:
    if isinstance(values, str | bytes | Mapping) or hasattr(values, "columns") or not isinstance(values, Iterable):
        raise TypeError(f"Expected a value for each example, but got {describe(values)}. For one, pass [value].")
    found: list[T] = []
    try:
        found.extend(map(parse, values))
    except BadCell as error:
        raise ValueError(f"Example {first + len(found)} (from 0) {error}.") from None
    return found
