"""The texts that a pretrained model expects before its inputs."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

from fnets.runtime.messages import show, show_all


@dataclasses.dataclass(frozen=True)
class Prompts:
    """The prompts of a model of Sentence Transformers.

    Attributes:
        texts: each prompt by its name. "query" and "document" are empty unless they are given.
        default: the name of the prompt that each text gets.
        end_id: an id to put after the prompt's, so that the model can leave the prompt out of its pool.
    """

    ALWAYS_KNOWN: ClassVar[tuple[str, ...]] = ("query", "document")

    texts: Mapping[str, str] = dataclasses.field(default_factory=dict)
    default: str | None = None
    end_id: int | None = None

    def __post_init__(self) -> None:
        names = list(dict.fromkeys([*self.ALWAYS_KNOWN, *self.texts]))
        if self.default is not None and self.default not in names:
            raise ValueError(
                f"This model has no prompt called {show(self.default)}. Choose from {show_all(names)}, or put a prompt "
                "of your own before each text."
            )

    @property
    def text(self) -> str:
        """The default prompt, or an empty text."""
        if self.default is None:
            return ""
        return self.texts.get(self.default, "")
