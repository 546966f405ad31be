"""Cells that hold a list of messages."""

from collections.abc import Iterator

from fnets._tables import CONVERSATION_NAMES, key_of
from fnets.data._reading_plan import RawExample, Reading
from fnets.runtime import ASSISTANT, BadCell, is_conversation, parse_conversation, structure_in


def _only_answer(label: object, where: str) -> str:
    try:
        messages = parse_conversation(label)
    except BadCell as error:
        raise ValueError(f"The target in {where} {error}.") from None
    if [message["role"] for message in messages] != [ASSISTANT]:
        raise ValueError(
            f"The target in {where} is not one message of the {ASSISTANT}. Give its text, or put the whole "
            "conversation into one column 'messages'."
        )
    return messages[0]["content"]


def with_conversations(examples: Iterator[RawExample], reading: Reading) -> Iterator[RawExample]:
    """A column that is named for conversations may have them printed, as in a CSV. A target may be one message."""
    may_be_printed = any(key_of(name) in CONVERSATION_NAMES for name in reading.names_of(reading.choice.inputs))
    for example in examples:
        if may_be_printed:
            example.input = structure_in(example.input)
            if isinstance(example.input, str) and example.input.lstrip().startswith("[{"):
                raise ValueError(
                    f"The messages in {reading.place(example.position)} cannot be read. Write them as JSON."
                )
        if reading.wanted.labelled and is_conversation(example.label):
            example.label = _only_answer(example.label, reading.place(example.position))
        yield example
