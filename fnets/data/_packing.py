"""Having an input parse its cells, and packing the values end to end."""

import array
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from fnets._examples import Store, StoredForm, pack_frames
from fnets.runtime import (
    MAX_LENGTH,
    PLAIN,
    BadCell,
    Input,
    Notation,
    Spool,
    ids_of,
    is_conversation,
    not_unicode,
    parse_conversation,
    parse_frames,
    plain,
    show,
    too_long,
)

_FORMS = {
    "text": "one string",
    "words": "a list of words",
    "ids": "a list of ids",
    "vectors": "a list of floats",
    "messages": "a list of messages",
}


def _holds_frames(value: Any) -> bool:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.size > 0 and (value.ndim > 1 or value.dtype.kind == "f") and value.dtype.kind in "biuf"
    if not isinstance(value, list) or not value or isinstance(value[0], str):
        return False
    return isinstance(value[0], list | tuple | np.ndarray) or any(isinstance(x, float | np.floating) for x in value)


class ColumnPacker:
    """Checks the cells of one input, and packs them.

    Args:
        name: its column, if the caller named it.
        kind: its class. With None, or with a class that has no form, the cells tell what they are.
        takes_messages: whether a cell may be a conversation.
    """

    def __init__(
        self, name: str | None, kind: type[Input] | None, place: Callable[[int], str], *, takes_messages: bool = False
    ) -> None:
        self._takes_messages = takes_messages
        self.name = name
        self._kind = kind
        self._place = place
        self._declared = None if kind is None else kind.form
        stored_form = "text" if self._declared == "category" else self._declared
        self.form = cast(StoredForm | None, stored_form)
        self.noun = "series" if self._declared == "vectors" else "text"
        self._width: int | None = None
        self._offsets = array.array("q", [0])
        self.spool = Spool()

    def where(self, position: int) -> str:
        thing = self.noun if self.name is None else f"input {show(self.name)}"
        return f"The {thing} in {self._place(position)}"

    def _check(self, cell: Any, position: int, *, keeps_words: bool) -> tuple[Any, StoredForm | None, bytes]:
        """The cell's value, which is None if it is missing; its form, unless it could be of any; and its bytes."""
        try:
            value = cell if self._kind is None else self._kind.parse(cell)
            if self._takes_messages and is_conversation(value):
                messages = parse_conversation(value)
                return messages, "messages", json.dumps(messages, ensure_ascii=False, default=str).encode()
            if not (self._declared or type(value) is str or _holds_frames(value)):
                value = plain(value)
            if self._declared == "vectors" or _holds_frames(value):
                frames = parse_frames(value, self._width)
                self._width = frames.shape[1] or None
                return frames, "vectors", pack_frames(frames)
            form, data = self._pack_tokens(value, position, keeps_words and self._kind is None)
            return value, form, data
        except BadCell as error:
            raise ValueError(f"{self.where(position)} {error}.") from None
        except UnicodeEncodeError:
            raise not_unicode(self.where(position)) from None

    def _pack_tokens(self, value: Any, position: int, keeps_words: bool) -> tuple[StoredForm | None, bytes]:
        if isinstance(value, str):
            if len(value) > MAX_LENGTH:
                raise too_long(self.where(position))
            return "text", value.encode()
        if not value:
            return None, b""
        ids = ids_of(value)
        if ids is not None:
            return "ids", ids.tobytes()
        _, joined = self._pack_tokens(" ".join(value), position, keeps_words)
        if keeps_words or self._declared == "words":
            return "words", json.dumps(value, ensure_ascii=False).encode()
        return "text", joined

    def add(self, cell: Any, position: int, *, keeps_words: bool) -> bool:
        """Returns whether the cell had a value. Without `keeps_words`, a list of words is a text that was split."""
        value, form, data = self._check(cell, position, keeps_words=keeps_words)
        self.form = self.form or form
        if form and self.form and form != self.form:
            remedy = "Give them all in one form."
            if "vectors" in (form, self.form):
                remedy += " If all are series of numbers, name the kind 'vectors'."
            raise ValueError(
                f"{self.where(position)} is {_FORMS[form]}, but the first one is {_FORMS[self.form]}. {remedy}"
            )
        self.spool.write(data)
        self._offsets.append(self._offsets[-1] + len(data))
        return value is not None

    def add_all(self, cells: Sequence[Any], positions: Sequence[int], keeps_words: Sequence[bool]) -> None:
        for cell, position, keeps in zip(cells, positions, keeps_words, strict=True):
            self.add(cell, position, keeps_words=keeps)

    def add_ascii(self, texts: Sequence[str]) -> None:
        """`add_all`, for texts that need no checking."""
        self.form = "text"
        self.spool.write("".join(texts).encode())
        start = self._offsets.pop()
        self._offsets.extend(itertools.accumulate(map(len, texts), initial=start))

    def survey(self, cell: Any) -> None:
        """Before `value_of`, take note of any cell that is at hand."""

    def value_of(self, cell: Any, position: int) -> Any:
        """For a row that is not kept: the cell's value, checked as `add` would check it. None if it is missing."""
        return self._check(cell, position, keeps_words=True)[0]

    @property
    def notation(self) -> Notation:
        """After `finish`, how its numbers or dates were written."""
        return PLAIN

    def finish(self, positions: Sequence[int]) -> Store:
        return Store(
            self.form or "text",
            self.spool.contents(),
            np.array(self._offsets),
            kind=None if self._kind is None else self._kind.name,
            width=self._width or 0,
            is_category=self._declared == "category",
        )
