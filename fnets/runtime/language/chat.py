"""Running a model's chat template. It is a stranger's program, so it runs in Jinja's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from fnets.runtime.language.conversations import Message
from fnets.runtime.messages import show
from fnets.runtime.printed import BadCell


def _refuse(message: object) -> NoReturn:
    raise BadCell(f"is refused by the model's chat template: {show(str(message), 200)}. Change its messages")


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


@functools.cache
def _environment() -> Any:
    """With the settings, the functions and the tag that templates know from Transformers."""
    from jinja2 import ext, sandbox  # Most models do without it.

    class GenerationTag(ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return environment


class ChatTemplate:
    """From messages to the text that a model reads. `variables` has the special tokens, such as "eos_token"."""

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        self._source = source
        self._variables = {"tools": None, "documents": None, **variables}

    @functools.cached_property
    def _compiled(self) -> Any:
        return _environment().from_string(self._source)

    def render(self, messages: Sequence[Message], *, opens_answer: bool) -> str:
        """With `opens_answer`, the text ends where the assistant's next message begins."""
        try:
            return self._compiled.render(self._variables, messages=list(messages), add_generation_prompt=opens_answer)
        except BadCell:
            raise
        except Exception as error:  # A template may fail in any way.
            cause = f"{type(error).__name__}, {show(str(error), 200)}"
            raise BadCell(f"makes the model's chat template fail ({cause}). Give the prompt as a text") from None
