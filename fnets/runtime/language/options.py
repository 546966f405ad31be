"""The options of generating: the model's own, and those of a call."""

import dataclasses
import math
import numbers
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from fnets.runtime.messages import show, suggest

_MOST_BEAM = 64

Seed = tuple[int, ...]
"""All that a prompt's random draws depend on."""


def _is_whole(least: int, most: float = math.inf) -> Callable[[Any], bool]:
    return lambda x: isinstance(x, numbers.Integral) and not isinstance(x, bool) and least <= int(x) <= most


def _is_number(fits: Callable[[float], bool]) -> Callable[[Any], bool]:
    return lambda x: isinstance(x, numbers.Real) and not isinstance(x, bool) and fits(float(x))


def _is_one_or_a_list(fits: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def all_fit(x: Any) -> bool:
        if isinstance(x, tuple):
            return all(map(fits, x))
        return fits(x)

    return all_fit


# For each option of a call: its test, what the test expects, and the type that is kept.
_OPTIONS: dict[str, tuple[Callable[[Any], bool], str, type]] = {
    "max_tokens": (_is_whole(0), "a whole number from 0 up", int),
    "beam": (_is_whole(1, _MOST_BEAM), f"a whole number from 1 to {_MOST_BEAM}", int),
    "temperature": (_is_number(lambda x: 0 <= x < math.inf), "a number from 0 up", float),
    "top_k": (_is_whole(0), "a whole number, of which 0 keeps all tokens", int),
    "top_p": (_is_number(lambda x: 0 < x <= 1), "a number above 0 and at most 1", float),
    "stop": (_is_one_or_a_list(lambda x: isinstance(x, str) and x != ""), "a string that is not empty, or a list", str),
    "seed": (_is_one_or_a_list(_is_whole(0)), "a whole number from 0 up, or a list with one for each prompt", int),
    "repetition_penalty": (_is_number(lambda x: 0 < x < math.inf), "a number above 0", float),
    "special_tokens": (lambda x: isinstance(x, bool), "True or False", bool),
}
GENERATION_OPTIONS = tuple(_OPTIONS)
"""The names of the options of `Model.generate`."""


def _checked(name: str, value: Any) -> Any:
    if name not in _OPTIONS:
        raise TypeError(f"There is no option {show(name)} for generating. {suggest(name, _OPTIONS)}")
    fits, expected, kind = _OPTIONS[name]
    if name in ("stop", "seed") and isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        value = tuple(value)
    if not fits(value):
        raise ValueError(f"{name} must be {expected}, but got {show(value)}.")
    if isinstance(value, tuple):
        return tuple(map(kind, value))
    if name == "stop":
        return (value,)
    return kind(value)


@dataclasses.dataclass(frozen=True)
class Generation:
    """How a model writes. `Model.generate` explains the first fields, and the others are those of Transformers.

    Attributes:
        max_tokens, beam: None leaves them to the model.
        samples: whether tokens are drawn. If not, `temperature`, `top_k`, `top_p` and `min_p` have no effect.
        max_length, min_length: limits on the prompt and the answer together.
        suppressed, suppressed_first: ids that are never written, and ids that never start an answer.
    """

    max_tokens: int | None = None
    beam: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    stop: tuple[str, ...] = ()
    seed: int | tuple[int, ...] | None = None
    repetition_penalty: float = 1.0
    special_tokens: bool | None = None
    samples: bool = False
    min_p: float = 0.0
    min_tokens: int = 0
    max_length: int | None = None
    min_length: int = 0
    no_repeat_ngram_size: int = 0
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        fields = dict(stored)
        for name, value in stored.items():
            if isinstance(value, list):
                fields[name] = tuple(value)
        return cls(**fields)

    def to_json(self) -> dict[str, Any]:
        """The fields that are not at their defaults."""
        return {x.name: getattr(self, x.name) for x in dataclasses.fields(self) if getattr(self, x.name) != x.default}

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """A copy with a call's options, apart from any that are None. They may switch between sampling and search."""
        asked = {name: _checked(name, value) for name, value in options.items() if value is not None}
        has_beam = asked.get("beam", 1) > 1
        if asked.get("temperature") == 0:
            del asked["temperature"]
            asked["samples"] = False
        elif asked.keys() & {"temperature", "top_k", "top_p"}:
            if has_beam:
                raise ValueError(
                    "A beam is searched, and temperature, top_k and top_p sample. Leave out one or the other."
                )
            asked |= {"samples": True, "beam": 1}
        elif has_beam:
            asked["samples"] = False
        return dataclasses.replace(self, **asked)


def seeds_for(seed: int | tuple[int, ...] | None, count: int, first: int) -> list[Seed]:
    """A seed for each prompt. A single seed is combined with each prompt's number, which counts from `first`."""
    if isinstance(seed, tuple):
        if len(seed) != count:
            raise ValueError(f"There are {len(seed):,} seeds for {count:,} prompts. Give one for each, or one for all.")
        return [(0, own) for own in seed]
    if seed is None:
        seed = secrets.randbits(128)
    return [(1 + first + number, seed) for number in range(count)]
