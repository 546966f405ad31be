"""Tokenizing in which a special token's spelling is ordinary text, unless it is marked as meant.

A copy of the tokenizer knows each special token only by a random marker, which no user can spell. A template's own
tokens are replaced by their markers, and a user's text is left as it is.
"""

import functools
import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fnets.runtime.tokenizing import Tokenizer

_ANCHOR = "\ue000"  # A character for private use, which joins no other in a token.


def _with_new_names(definition: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """The model's own vocabulary may have the tokens too, and would find them in a text, as T5's does."""
    for token in definition.get("added_tokens") or ():
        if token["content"] in names:
            token |= {"content": names[token["content"]], "normalized": False}
    model = definition["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(piece, piece): id for piece, id in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(piece, piece), score] for piece, score in model["vocab"]]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        merges = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [[a, b] for a, b in merges if a not in names and b not in names and a + b not in names]
    return definition | {"post_processor": None}


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of these texts that matches. Without any text, it matches nothing."""
    longest_first = sorted(texts, key=len, reverse=True)
    pattern = "|".join(map(re.escape, longest_first))
    return re.compile(pattern or "(?!)")


class MarkingTokenizer:
    """A tokenizer for marked texts.

    Attributes:
        special_ids: the ids of the special tokens.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._original = tokenizer
        definition = json.loads(tokenizer.to_json())
        special = {token["content"]: token["id"] for token in definition.get("added_tokens") or () if token["special"]}
        secret = secrets.token_hex(8)
        self.special_ids = frozenset(special.values())
        self._markers = {token: f"<{secret}:{id}>" for token, id in special.items()}
        self._escapes = {token: f"{secret}e{id}e" for token, id in special.items()}
        self._spelling = _any_of(special)
        self._marker = re.compile(f"<{secret}:([0-9]+)>")
        self._escape = re.compile(f"{secret}e([0-9]+)e")
        self._tokenizer = Tokenizer(_with_new_names(definition, self._markers))

    def marked(self, text: str) -> str:
        """The text in which each spelling of a special token is meant as that token, unless it was `escaped`."""
        text = self._spelling.sub(lambda found: self._markers[found[0]], text)
        return self._escape.sub(lambda found: self._original.vocabulary[int(found[1])], text)

    def escaped(self, value: Any) -> Any:
        """Strings, in any dicts and lists, in which `marked` will find no special token."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return list(map(self.escaped, value))
        if isinstance(value, str):
            return self._spelling.sub(lambda found: self._escapes[found[0]], value)
        return value

    def end_of_first(self, ids: Sequence[int], marked: str, start: int, stop: int) -> int | None:
        """Where the first of these special tokens ends, within a range of a marked text."""
        for marker in self._marker.finditer(marked, start, stop):
            if int(marker[1]) in ids:
                return marker.end()
        return None

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """The int32 ids of each marked text."""
        ids = self._tokenizer.encode(texts)
        return np.split(np.array(ids.values), ids.offsets[0][1:])[:-1]

    @functools.cached_property
    def _adds_a_space(self) -> bool:
        """Whether the tokenizer puts a space before a text, as SentencePiece does."""
        return self.decode(self.encode(["a"])[0].tolist(), starts_text=False) != "a"

    def _lead_in(self, before: str) -> str:
        """A short stand-in for `before`: a text that follows either gets the same tokens."""
        last = self._marker.fullmatch(before, max(before.rfind("<"), 0))
        if last is not None:
            return last[0]
        if before and self._adds_a_space:
            return _ANCHOR
        return ""

    def encode_after(self, befores: Sequence[str], texts: Sequence[str]) -> list[np.ndarray]:
        """The ids of each marked text as it continues the text in `befores`, whose own ids stay as they are."""
        leads = list(map(self._lead_in, befores))
        distinct = list(set(leads))
        lead_ids = dict(zip(distinct, self.encode(distinct), strict=True))
        found = []
        joined = self.encode([lead + text for lead, text in zip(leads, texts, strict=True)])
        for lead, text, ids in zip(leads, texts, joined, strict=True):
            own = lead_ids[lead]
            if np.array_equal(ids[: len(own)], own):
                found.append(ids[len(own) :])
            else:
                found.append(self.encode([text])[0])
        return found

    @functools.cached_property
    def _word(self) -> tuple[list[int], str]:
        ids = self.encode(["a"])[0].tolist()
        return ids, self._original.decode(ids)

    def decode(self, ids: Sequence[int], *, starts_text: bool, keeps_special: bool = False) -> str:
        """A decoder may drop the space that starts a text, so ids that go on from others are decoded after a word.

        A model may have more rows than its tokenizer has tokens. Those ids give no text.
        """
        size = self._original.vocab_size
        kept = [id for id in ids if id < size and (keeps_special or id not in self.special_ids)]
        if starts_text:
            return self._original.decode(kept)
        word_ids, word = self._word
        return self._original.decode([*word_ids, *kept]).removeprefix(word)
