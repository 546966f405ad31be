"""What a pretrained language model is asked, and the texts of its answers."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from fnets.runtime.inputs import LanguageInput, each_sequence, joined_ids, numbered_prompts
from fnets.runtime.language import Continuation, Generation, ScoringRequest, WritingRequest, as_requests, seeds_for
from fnets.runtime.messages import describe
from fnets.runtime.outputs.sequences import GenerationOutput
from fnets.runtime.queries import Query
from fnets.runtime.ragged import Ragged
from fnets.runtime.tokenizing import check_texts

_USUAL_MAX_TOKENS = 256
_TIDIED = {" .": ".", " ?": "?", " !": "!", " ,": ",", " ' ": "'", " n't": "n't", " 'm": "'m", " 's": "'s"}
_TIDIED |= {" 've": "'ve", " 're": "'re"}


def _as_lists(continuations: Sequence[Any]) -> list[list[str]]:
    lists = []
    for number, given in enumerate(continuations):
        own = list(given) if isinstance(given, list | tuple | np.ndarray) else [given]
        for text in own:
            if not isinstance(text, str):
                raise TypeError(f"A continuation of prompt {number} (from 0) is {describe(text)}. Give a string.")
        lists.append(own)
    return lists


class LanguageOutput(GenerationOutput):
    """The answers of a model whose input is this `LanguageInput`. The scores also say whether each `starts_text`.

    Args:
        usual_max_tokens: the limit on an answer where neither the caller nor the model's files set one.
        tidies_spaces: take away the space before a full stop and the like, as the model's tokenizer asks.
    """

    methods = ("generate", "log_likelihood", "predict", "n_best")
    longest_source = None
    _when_cut = "the usual limit or the model's context, first that of prompt {example} (from 0). Give max_tokens"

    def __init__(
        self,
        input: LanguageInput,
        generation: Mapping[str, Any] | None = None,
        usual_max_tokens: int = _USUAL_MAX_TOKENS,
        tidies_spaces: bool = False,
    ) -> None:
        self.generation = Generation.from_json(generation or {})
        self.input: LanguageInput = input.with_special_tokens(self.generation.special_tokens)
        self.usual_max_tokens = usual_max_tokens
        self.tidies_spaces = tidies_spaces

    @property
    def options(self) -> dict[str, Any]:
        return {
            "generation": self.generation.to_json(),
            "usual_max_tokens": self.usual_max_tokens,
            "tidies_spaces": self.tidies_spaces,
        }

    def with_generation(self, options: Mapping[str, Any]) -> Self:
        generation = self.generation.with_options(options).to_json()
        return type(self)(self.input, generation, self.usual_max_tokens, self.tidies_spaces)

    def _options_after(self, prompt_tokens: int) -> Generation:
        """With the limits for a prompt of this length. An answer's last token is never read, and takes no room."""
        options = self.generation
        read = 1 if self.input.has_encoder else prompt_tokens
        if options.max_tokens is not None:
            most = options.max_tokens
        elif options.max_length is not None:
            most = max(options.max_length - read, 0)
        else:
            most = self.usual_max_tokens
        return dataclasses.replace(
            options,
            max_tokens=min(most, self.input.context - read + 1),
            min_tokens=options.min_tokens or max(options.min_length - read, 0),
        )

    def _starts_text(self, prompt: np.ndarray) -> bool:
        return self.input.has_encoder or self.input.marking.special_ids.issuperset(prompt.tolist())

    def _decoded(self, ids: Sequence[int], *, starts_text: bool) -> str:
        text = self.input.marking.decode(ids, starts_text=starts_text, keeps_special=self.input.special_tokens)
        if self.tidies_spaces:
            for loose, tidy in _TIDIED.items():
                text = text.replace(loose, tidy)
        return text

    def _has_stop(self, ids: Sequence[int]) -> bool:
        """Whether the text of the ids has a stop string. A new one lies in the last tokens, so those are tried first.

        A token that gives any text gives at least a byte.
        """
        stop = self.generation.stop
        most_bytes = max(len(string.encode(errors="replace")) for string in stop)
        tail = ids[-2 * most_bytes - 2 :]
        if not any(string in self._decoded(tail, starts_text=False) for string in stop):
            return False
        text = self._decoded(ids, starts_text=self.input.has_encoder)
        return any(string in text for string in stop)

    def requests(self, encoded: Sequence[Any], first: int) -> np.ndarray:
        (prompts,) = encoded
        seeds = seeds_for(self.generation.seed, len(prompts), first)
        has_stop = self._has_stop if self.generation.stop else None
        requests = []
        for prompt, seed in zip(each_sequence(prompts), seeds, strict=True):
            options = self._options_after(len(prompt))
            requests.append(WritingRequest(options, seed, self.input.end_ids, has_stop, self._starts_text(prompt)))
        return as_requests(requests)

    def _texts(self, scores: dict[str, Any]) -> list[list[str]]:
        examples = zip(scores["tokens"].to_list(), scores["starts_text"].tolist(), strict=True)
        return [[self._decoded(ids, starts_text=starts) for ids in hypotheses] for hypotheses, starts in examples]

    def likelihood_query(self, prompts: Iterable[Any], continuations: Iterable[Any], *, end: bool) -> Query:
        """`Model.log_likelihood` in two halves."""
        check_texts(continuations)
        continuations = list(continuations)
        pairs = self.input.continued(prompts, _as_lists(continuations), numbered_prompts(0), end=end)
        requests = []
        for _, following in pairs:
            scored = [Continuation(ids, np.ones(len(ids), bool)) for ids in following]
            requests.append(ScoringRequest(scored))

        def finish(scores: dict[str, Ragged]) -> list[Any]:
            each = zip(continuations, scores["log_likelihoods"].to_list(), strict=True)
            return [sums[0] if isinstance(given, str) else sums for given, sums in each]

        prompt_ids = joined_ids([ids for ids, _ in pairs])
        return Query((prompt_ids,), [], finish, as_requests(requests))
