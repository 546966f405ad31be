"""A `Seq2Seq`'s search with the options of a call. It runs the module, as the stored program's options are fixed."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnets._engine import FixedBuckets, Predictor, Resident, join, power_of_two, take
from fnets.runtime import Generation, WritingRequest
from fnets.tasks import Task

_MOST_PROGRAMS = 8
_MOST_TOKENS = 4096


class Searcher:
    """It compiles a program for each beam and `top_k`. Limits, temperatures and seeds are data of that program."""

    def __init__(self, module: Any, task: Task, places: Sequence[Any]) -> None:
        if not hasattr(module, "search"):
            raise ValueError(
                "This model's net runs a search of its own, so of the options of generate it takes only stop. Leave "
                "the others out, or use the model Seq2Seq."
            )
        self._module = module
        self._task = task
        self._places = places
        self._predictor = functools.lru_cache(_MOST_PROGRAMS)(self._new_predictor)

    def _new_predictor(self, beam: int | None, max_length: int, samples: bool, top_k: int) -> Predictor:
        def search(weights: Any, source: Any, limits: Any, keys: Any, temperatures: Any, top_ps: Any) -> Any:
            options = {"beam": beam, "max_length": max_length, "max_lengths": limits}
            if samples:  # A chunk's examples share their options, and one that only pads it has zeros.
                temperature, top_p = (jnp.where(x[0] > 0, x[0], 1) for x in (temperatures, top_ps))
                options |= {"key": keys, "temperature": temperature, "top_k": top_k or None, "top_p": top_p}
            found = self._module.apply({"params": weights["params"]}, source, **options, method="search")
            return self._task.finish(found, weights["temperature"])

        return Predictor(search, self._places, FixedBuckets())

    def _search(self, weights: Resident, source: Any, options: Generation, requests: list[WritingRequest]) -> Any:
        limit = self._module.max_length if options.max_tokens is None else options.max_tokens
        if limit > max(_MOST_TOKENS, self._module.max_length):
            raise ValueError(f"max_tokens can be {_MOST_TOKENS:,} at most for this model, but is {limit:,}. Lower it.")
        room = self._module.max_length
        if limit > room:
            room = power_of_two(limit)
        top_k = options.top_k if options.samples else 0
        predictor = self._predictor(options.beam, room, options.samples, top_k)
        count = len(requests)
        keys = np.array([np.random.SeedSequence(request.seed).generate_state(2) for request in requests])
        numbers = [np.full(count, number, np.float32) for number in (options.temperature, options.top_p)]
        return predictor(weights, (source, np.full(count, limit, np.int32), keys, *numbers))

    def __call__(self, weights: Resident, source: Any, requests: np.ndarray) -> Any:
        """The scores for one or more sources."""
        groups = collections.defaultdict(list)
        for number, request in enumerate(requests):
            groups[dataclasses.replace(request.options, seed=None, stop=())].append(number)
        results = []
        for options, numbers in groups.items():
            which = np.array(numbers)
            results.append((which, self._search(weights, take(source, which), options, list(requests[which]))))
        return join(results)
