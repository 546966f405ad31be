"""The input of a pretrained language model: a text or a conversation, as the ids of a prompt."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from fnets.runtime.cells import is_missing
from fnets.runtime.inputs.tokens import StoresTokenizer, as_ids
from fnets.runtime.language import (
    ASSISTANT,
    ChatTemplate,
    MarkingTokenizer,
    Message,
    is_conversation,
    parse_conversation,
)
from fnets.runtime.limits import TooManyTokens
from fnets.runtime.messages import describe
from fnets.runtime.printed import BadCell
from fnets.runtime.ragged import Ragged, offsets_of_sequences
from fnets.runtime.tokenizing import Tokenizer, check_texts

Where = Callable[[int], str]
"""From an example's number to the words with which a message about it starts."""


def _ids(*parts: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([np.asarray(part, np.int32) for part in parts])


def joined_ids(sequences: Sequence[np.ndarray]) -> Ragged:
    """A Ragged of these sequences of int32."""
    return Ragged.from_offsets(_ids((), *sequences), offsets_of_sequences(sequences))


def each_sequence(ids: Ragged) -> list[np.ndarray]:
    """The innermost sequences of a Ragged on the host, with any empty ones that pad it."""
    return np.split(np.asarray(ids.values), ids.offsets[-1][1:])[:-1]


def numbered_prompts(first: int) -> Where:
    return lambda number: f"Prompt {first + number} (from 0)"


class LanguageInput(StoresTokenizer):
    """A text, or a list of messages that goes through the chat template. A Ragged is taken to be ids already.

    Args:
        size: the rows of the model's embedding.
        context: the most tokens that the model reads.
        before, after: the ids that stand around a text. A chat template writes its own.
        start_id: what the decoder reads first if the prompt has no tokens, or if an encoder reads the prompt.
        end_ids: the tokens that end an answer. Training teaches the first.
        named_tokens: the special tokens by the names that a template knows, such as "eos_token".
        special_tokens: whether a special token's spelling in a user's text stands for that token.
    """

    name = "prompt"
    default_name = "ids"
    samples = ("A short prompt, for a test.", "", "1 + 1 =")

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        size: int,
        context: int,
        before: Sequence[int] = (),
        after: Sequence[int] = (),
        start_id: int | None = None,
        end_ids: Sequence[int] = (),
        has_encoder: bool = False,
        chat_template: str | None = None,
        named_tokens: Mapping[str, str] | None = None,
        special_tokens: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.size: int = size
        self.context = context
        self.before = tuple(before)
        self.after = tuple(after)
        self.start_id = start_id
        self.end_ids = tuple(end_ids)
        self.has_encoder = has_encoder
        self.chat_template = chat_template
        self.named_tokens = dict(named_tokens or {})
        self.special_tokens = special_tokens
        self._chat = ChatTemplate(chat_template, self.named_tokens) if chat_template else None
        self._marking = functools.cache(lambda: MarkingTokenizer(tokenizer))  # Copies share it.

    @property
    def marking(self) -> MarkingTokenizer:
        return self._marking()

    @property
    def options(self) -> dict[str, Any]:
        return {
            "size": self.size,
            "context": self.context,
            "before": self.before,
            "after": self.after,
            "start_id": self.start_id,
            "end_ids": self.end_ids,
            "has_encoder": self.has_encoder,
            "chat_template": self.chat_template,
            "named_tokens": self.named_tokens,
            "special_tokens": self.special_tokens,
        }

    def with_special_tokens(self, special_tokens: bool | None) -> Self:
        """A copy with this value of `special_tokens`. None keeps the present value."""
        changed = copy.copy(self)
        if special_tokens is not None:
            changed.special_tokens = special_tokens
        return changed

    def _marked(self, text: str) -> str:
        if self.special_tokens:
            return self.marking.marked(text)
        return text

    def _rendered(self, messages: list[Message], *, opens_answer: bool) -> str:
        if self._chat is None:
            raise BadCell(
                "is a list of messages, but this model has no chat template. Give a text, or use a chat model"
            )
        if not self.special_tokens:
            messages = self.marking.escaped(messages)
        return self.marking.marked(self._chat.render(messages, opens_answer=opens_answer))

    def _text_of(self, prompt: Any) -> str:
        """The marked text of a prompt."""
        if is_conversation(prompt):
            return self._rendered(parse_conversation(prompt), opens_answer=True)
        if isinstance(prompt, str):
            return self._marked(prompt)
        if is_missing(prompt):
            return ""
        if isinstance(prompt, list) and not prompt:
            raise BadCell("is a conversation without a message. Give it one, or give a text")
        remedy = "For one conversation, pass [messages]" if isinstance(prompt, Mapping) else "Give one of those"
        raise BadCell(f"is {describe(prompt)}, and neither a text nor a list of messages. {remedy}")

    def _check_length(self, tokens: int, where: str, what: str = "has") -> None:
        if tokens > self.context:
            raise TooManyTokens(
                f"{where} {what} {tokens:,} tokens, but the model's context holds {self.context:,}. Shorten it, or "
                "split it into parts."
            )

    def _started(self, ids: np.ndarray, where: str) -> np.ndarray:
        """The ids, or the start id if there are none: a decoder needs a token from which to predict."""
        if len(ids) or self.has_encoder:
            return ids
        if self.start_id is None:
            raise ValueError(f"{where} has no tokens, and this model has no token that starts a text. Give it a word.")
        return _ids([self.start_id])

    def _prompts(self, prompts: Iterable[Any], where: Where) -> tuple[list[str], list[np.ndarray]]:
        """The marked text and the ids of each prompt."""
        check_texts(prompts)
        prompts = list(prompts)
        texts: list[str] = []
        try:
            texts.extend(map(self._text_of, prompts))
        except BadCell as error:
            raise ValueError(f"{where(len(texts))} {error}.") from None
        found = []
        for number, (prompt, ids) in enumerate(zip(prompts, self.marking.encode(texts), strict=True)):
            if not is_conversation(prompt):
                ids = _ids(self.before, ids, self.after)
            self._check_length(len(ids), where(number))
            found.append(self._started(ids, where(number)))
        return texts, found

    def _given_ids(self, ids: Ragged, where: Where) -> list[np.ndarray]:
        if ids.levels != 1:
            raise ValueError(f"A prompt is one sequence of ids, but these have {ids.levels} levels. Flatten them.")
        found = []
        for number, own in enumerate(each_sequence(as_ids(ids))):
            if len(own) and not 0 <= own.min() <= own.max() < self.size:
                raise ValueError(f"{where(number)} has an id outside the model's, 0 to {self.size - 1}. Correct it.")
            self._check_length(len(own), where(number))
            found.append(self._started(own, where(number)))
        return found

    def encode(self, values: Iterable[Any], first: int = 0) -> Ragged:
        """The int32 ids of each prompt, with its special tokens. A prompt that is too long is an error."""
        return self.encode_at(values, numbered_prompts(first))

    def encode_at(self, values: Iterable[Any], where: Where) -> Ragged:
        """Like `encode`, but errors name a prompt as `where` does."""
        if isinstance(values, Ragged):
            return joined_ids(self._given_ids(values, where))
        _, ids = self._prompts(values, where)
        return joined_ids(ids)

    def _check_continued(self, prompt: np.ndarray, following: int, where: str) -> None:
        """The last token is only predicted, and takes no room."""
        if self.has_encoder:
            self._check_length(following, where, "has a continuation of")
        else:
            self._check_length(len(prompt) + following - 1, where, "has, with its continuation,")

    def continued(
        self, prompts: Iterable[Any], continuations: Sequence[Sequence[str]], where: Where, *, end: bool
    ) -> list[tuple[np.ndarray, list[np.ndarray]]]:
        """The ids of each prompt, and those of each of its continuations. With `end`, each gets the end token."""
        texts, prompt_ids = self._prompts(prompts, where)
        if len(texts) != len(continuations):
            raise ValueError(
                f"There are {len(texts):,} prompts, but continuations for {len(continuations):,}. Give each prompt a "
                "continuation, or a list of them."
            )
        befores = []
        marked = []
        for text, own in zip(texts, continuations, strict=True):
            before = "" if self.has_encoder else text
            for continuation in own:
                befores.append(before)
                marked.append(self._marked(continuation))
        flat = iter(self.marking.encode_after(befores, marked))
        ending = self.end_ids[:1] if end else ()
        found = []
        for number, (ids, own) in enumerate(zip(prompt_ids, continuations, strict=True)):
            following = [_ids(next(flat), ending) for _ in own]
            self._check_continued(ids, max(map(len, following), default=0), where(number))
            found.append((ids, following))
        return found

    def _turns(self, messages: list[Message], answers: Sequence[int]) -> tuple[list[str], bool]:
        """The marked text before each of these messages, then that message; and whether the last has an end token."""
        whole = self._rendered(messages[: answers[-1] + 1], opens_answer=False)
        bounds = [0]
        end = None
        for number in answers:
            opening = self._rendered(messages[:number], opens_answer=True)
            through = self._rendered(messages[: number + 1], opens_answer=False)
            end = self.marking.end_of_first(self.end_ids, whole, len(opening), len(through))
            if not whole.startswith(opening) or (end is None and not whole.startswith(through)):
                raise BadCell(
                    f"cannot be split into turns, since the chat template writes message {number} (from 0) in another "
                    "way once it is part of a conversation. Give each prompt as a text, with its answer as the target"
                )
            bounds += [len(opening), end or len(through)]
        return [whole[start:stop] for start, stop in itertools.pairwise(bounds)], end is not None

    def conversation_ids(self, conversation: Any, answer: str | None, where: str) -> list[np.ndarray]:
        """The conversation's ids in stretches, which alternate between context and an answer to learn.

        The answers are all the assistant's turns or, if an `answer` is given, only that further turn.
        """
        try:
            messages = parse_conversation(conversation)
            answers = [number for number, message in enumerate(messages) if number and message["role"] == ASSISTANT]
            if answer is not None:
                answers = [len(messages)]
                messages.append({"role": ASSISTANT, "content": answer})
            if not answers:
                raise BadCell(f"has no answer with the role {ASSISTANT!r}, so it has nothing to learn from. Remove it")
            texts, has_end = self._turns(messages, answers)
        except BadCell as error:
            raise ValueError(f"{where} {error}.") from None
        stretches = self.marking.encode_after(["", *texts[:-1]], texts)
        stretches[0] = self._started(stretches[0], where)
        if not has_end:
            stretches[-1] = _ids(stretches[-1], self.end_ids[:1])
        self._check_length(sum(map(len, stretches)) - 1, where)
        return stretches
