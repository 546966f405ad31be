"""A language model's answers to requests, from any number of threads."""

import collections
import functools
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from fnets._core import COMPILE_FULLY, COMPILE_QUICKLY, Ragged, supported_options
from fnets._engine import Resident, explaining_failures, refuse_forked_process
from fnets.inference._language.decoder import Decoder, Programs, Sizes, Weights
from fnets.inference._language.scoring import log_likelihoods
from fnets.inference._language.searches import Hypothesis
from fnets.inference._language.warming import warm_up
from fnets.inference._language.writing import Job, most_pages, write
from fnets.ops import tuned_for
from fnets.runtime import NotFinite, ScoringRequest, WritingRequest, each_sequence, offsets_of

_OVERWRITTEN = {"store": (1, 2), "attend": (1, 2)}  # The arguments that are pages.


def _compiled(programs: Programs, platform: str, *, quickly: bool) -> Programs:
    options = {}
    if platform == "cpu":
        options = supported_options(COMPILE_QUICKLY if quickly else COMPILE_FULLY)

    def compile_one(name: str) -> Any:
        def program(*arguments: Any) -> Any:
            with tuned_for(platform):
                return programs[name](*arguments)

        program.__name__ = name
        return jax.jit(program, donate_argnums=_OVERWRITTEN.get(name, ()), compiler_options=options)

    return {name: compile_one(name) for name in programs}


def _nested(values: Sequence[Any], dtype: Any, *levels: Sequence[int]) -> Ragged:
    return Ragged.from_offsets(np.array(values, dtype), *(offsets_of(np.array(own, np.int32)) for own in levels))


def _scored(decoder: Decoder, prompts: list[np.ndarray], requests: Sequence[ScoringRequest]) -> dict[str, Any]:
    counts = [len(request.continuations) for request in requests]
    owners = np.repeat(np.arange(len(requests)), counts)
    continuations = [own for request in requests for own in request.continuations]
    sums = log_likelihoods(decoder, [prompts[owner] for owner in owners], continuations)
    if not np.isfinite(sums).all():
        raise NotFinite(int(owners[np.isfinite(sums).argmin()]))
    return {
        "log_likelihoods": _nested(sums.tolist(), np.float32, counts),
        "scored_tokens": _nested([own.is_scored.sum() for own in continuations], np.int32, counts),
    }


def _written(decoder: Decoder, prompts: list[np.ndarray], requests: Sequence[WritingRequest]) -> dict[str, Any]:
    """A prompt that is asked again in the same way is answered once."""
    firsts: dict[Hashable, int] = {}
    by_beam = collections.defaultdict(list)
    sources = []
    for number, (prompt, request) in enumerate(zip(prompts, requests, strict=True)):
        seed = request.seed if request.options.samples else None
        first = firsts.setdefault((prompt.tobytes(), request.options, seed), number)
        sources.append(first)
        if first == number:
            by_beam[request.options.beam or 1].append(Job(number, prompt, request))
    found: dict[int, list[Hypothesis]] = {}
    for beam, jobs in by_beam.items():
        found |= write(decoder, beam, jobs)
    counts = [len(found[source]) for source in sources]
    hypotheses = [hypothesis for source in sources for hypothesis in found[source]]
    lengths = [len(hypothesis.tokens) for hypothesis in hypotheses]
    return {
        "tokens": _nested([token for own in hypotheses for token in own.tokens], np.int32, counts, lengths),
        "scores": _nested([own.score for own in hypotheses], np.float32, counts),
        "is_cut": _nested([own.is_cut for own in hypotheses], bool, counts),
        "starts_text": np.array([request.starts_text for request in requests], bool),
    }


class LanguagePredictor:
    """The programs of a language model, compiled for the first of these `places` as each shape is needed.

    Args:
        quickly: compile quickly rather than well, for programs that will run once.
    """

    def __init__(self, programs: Programs, sizes: Sizes, places: Sequence[Any], *, quickly: bool = False) -> None:
        self.programs = programs
        self.sizes = sizes
        self.places = places
        self._compiled = _compiled(programs, places[0].platform, quickly=quickly)
        self._placed: weakref.WeakKeyDictionary[Resident, Weights] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def _on_the_device(self, weights: Resident) -> Weights:
        refuse_forked_process()
        with self._lock:
            if weights not in self._placed:
                # The embedding may also be the output's table, and goes to the device once.
                put = functools.partial(jax.device_put, device=self.places[0])
                params = weights.tree["params"]
                self._placed[weights] = put(Weights.of({**params, "words": put(params["words"])}))
            return self._placed[weights]

    def _decoder(self, weights: Weights) -> Decoder:
        return Decoder(self._compiled, weights, self.sizes, self.places[0])

    def __call__(self, weights: Resident, prompts: Ragged, requests: Sequence[Any]) -> dict[str, Any]:
        """The scores for prompts whose requests are all to write, or all to score."""
        with explaining_failures():
            decoder = self._decoder(self._on_the_device(weights))
            if len(requests) and isinstance(requests[0], ScoringRequest):
                return _scored(decoder, each_sequence(prompts), requests)
            return _written(decoder, each_sequence(prompts), requests)

    def warm_up(self, weights: Resident, request: WritingRequest, prompts: int, tokens: int) -> None:
        """Compile all that writing for so many prompts of so many tokens can need, with this request's options."""
        whole = self._on_the_device(weights)
        one_block = self._decoder(whole._replace(decoder=whole.decoder[:1], encoder=whole.encoder[:1]))
        options = request.options
        pages = most_pages(self._decoder(whole))
        warm_up(one_block, options.beam or 1, prompts, tokens, options.max_tokens or 0, pages)
