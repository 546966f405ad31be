"""What `to_transformers` adds to a config.json, so that fnets need not guess when it reads the model back."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from fnets.models._pretrained.families import Config
from fnets.models._pretrained.hub import Repository
from fnets.runtime import (
    ClassOutput,
    EmbeddingOutput,
    MatchOutput,
    MultilabelOutput,
    NumberOutput,
    TagOutput,
    from_known_keys,
)

_KEY = "fnets"
_OF_THE_HEAD = ("architectures", "problem_type")
_OUTPUTS = (ClassOutput, MultilabelOutput, NumberOutput, TagOutput, EmbeddingOutput, MatchOutput)


@dataclasses.dataclass(frozen=True)
class Notes:
    """What fnets notes in a config.json. The other libraries ignore it.

    Attributes:
        task: the name of one of `fnets.tasks`.
        outputs: how many labels or targets it has; 0 if the model embeds.
        pairs: whether the head reads pairs of texts.
        task_options, word_options: those of the task and of the input `Words` that no other file holds.
        prompt_ids: the ids that the tokenizer's template puts between [CLS] and a text.
    """

    task: str
    outputs: int
    pairs: bool
    task_options: Mapping[str, Any]
    word_options: Mapping[str, Any]
    prompt_ids: Sequence[int]


def with_notes(config: Config, notes: Notes) -> dict[str, Any]:
    head = {key: config.get(key) for key in _OF_THE_HEAD}
    return {**config, _KEY: dataclasses.asdict(notes) | head}


def read_notes(config: Config, files: Repository) -> Notes | None:
    """None if there are none. Transformers keeps them when it gives the model another head, and they then lapse."""
    stored = config.get(_KEY)
    if not isinstance(stored, dict) or any(stored.get(key) != config.get(key) for key in _OF_THE_HEAD):
        return None
    names = {field.name for field in dataclasses.fields(Notes)}
    if not names <= set(stored) or stored["task"] not in [output.name for output in _OUTPUTS]:
        raise files.cannot_apply(f"an entry '{_KEY}' of another form", "config.json")
    notes = from_known_keys(Notes, stored)
    if notes.outputs and "id2label" in config and notes.outputs != len(config["id2label"]):
        return None
    return notes
