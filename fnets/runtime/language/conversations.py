"""A conversation is a list of messages, each a dict with a `role` and a `content`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fnets.runtime.cells import is_list
from fnets.runtime.printed import BadCell

Message = dict[str, Any]

ASSISTANT = "assistant"
_FORM = "Give each message as {'role': 'user', 'content': 'Hello.'}"


def is_conversation(cell: Any) -> bool:
    """Whether the cell is a list that starts with a dict."""
    return is_list(cell) and len(cell) > 0 and isinstance(cell[0], Mapping)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _plain(value: Any) -> Any:
    """Arrow gives lists as arrays, and gives each message the keys of all the others, with None."""
    if isinstance(value, Mapping):
        return {key: _plain(entry) for key, entry in value.items() if entry is not None}
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_plain, value))
    return value


def _parse_message(given: Any, number: int) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise BadCell(f"has no role in its message {number} (from 0). {_FORM}")
    message = _plain(given)
    content = message.get("content")
    if content is None and "tool_calls" in message:
        content = ""
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadCell(f"has no text as the content of its message {number} (from 0). {_FORM}")
    return message | {"role": message["role"].strip().lower(), "content": content}


def parse_conversation(cell: Any) -> list[Message]:
    """The messages, with their roles in lower case. A content that is a list of text parts is joined."""
    return [_parse_message(message, number) for number, message in enumerate(cell)]
