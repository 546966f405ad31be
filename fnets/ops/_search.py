"""Decoding with any step function: beam search, greedy decoding and sampling. A kernel runs the loop."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fnets._core import (
    Array,
    Checks,
    Ragged,
    Size,
    as_int32,
    as_numbers,
    capacity,
    either,
    evaluate_apart,
    expect_array,
    expect_integers,
    expect_ragged,
    iota,
    is_float,
    is_key,
    is_real,
    is_static,
    keep_rows,
    refuse,
    spoil,
    sum_dtype,
    take_rows,
    take_tokens,
    unstable,
    vary,
    widen,
)
from fnets.ops._kernels import Candidates, FinishedHypotheses, Search, Tasks, best_candidates, largest, normalisers
from fnets.ops._masks import with_new_masks
from fnets.ops._scan import trace_step
from fnets.ops._stepwise import KeyValueCache, continued_cache, empty_cache_like, views_for_rows, views_of
from fnets.ops._tokens import expect_ids, locate
from fnets.runtime import describe, expect_count, is_ragged, offsets_of

Step = Callable[..., tuple[Any, jax.Array]]


class Hypotheses(NamedTuple):
    """The tokens that a search found, with their scores.

    Beam search gives each field one more level, which holds a sequence's best hypotheses.

    Attributes:
        tokens: a Ragged of int32, without the start, the prompt and the end.
        scores: `[sequences]`, the log-probability of the tokens and the end, under any length penalty.
        is_cut: bool `[sequences]`, whether the limit came before the end.
    """

    tokens: Ragged
    scores: Any
    is_cut: Any


def _is_cache(x: object) -> bool:
    return isinstance(x, KeyValueCache)


class _State(NamedTuple):
    own: Any  # The user's.
    checks: Checks  # The outcomes of the step's checks so far.
    steps: tuple[jax.Array, ...]  # How many have run, if the step needs that number for its dropout masks. Else empty.


class _Model:
    """A user's step, as the kernel takes it."""

    def __init__(self, who: str, step: Step, initial: Any, static: Any, copies: int, tasks: Tasks, lanes: Size) -> None:
        self._initial = initial
        self._views = views_of(static, who)
        self._copies = copies

        def checked(state: Any, tokens: jax.Array, sequences: jax.Array) -> Any:
            if static is None:
                return step(state, tokens)
            return step(state, tokens, views_for_rows(self._views, sequences, copies))

        rows = lanes * copies
        arguments = (self._fresh(iota(lanes)), jnp.zeros(rows, jnp.int32), iota(lanes))
        traced, logits = trace_step(checked, arguments, tasks, who)
        if not isinstance(logits, jax.ShapeDtypeStruct) or logits.shape[:-1] != (rows,) or not is_float(logits):
            if hasattr(logits, "shape"):
                found = f"{logits.dtype}{list(logits.shape)}"
            else:
                found = describe(logits)
            raise TypeError(f"{who}: the step must return logits [{rows}, vocabulary] for {rows} tokens, not {found}.")
        self.vocabulary = logits.shape[1]
        self.dtype = sum_dtype(logits.dtype)
        self._closed_over = traced.consts
        self.constants = lax.stop_gradient(traced.consts)
        numbered = with_new_masks(traced, (arguments, tasks, self.constants), who)
        self._no_steps: tuple[jax.Array, ...] = ()
        if numbered is not None:
            traced = numbered
            self._no_steps = (jnp.int32(0),)
        self._traced = traced.replace(consts=self.constants)
        leaves = vary(jax.tree.leaves((arguments, self._no_steps)), tasks, self.constants)
        self._checks = jax.eval_shape(lambda: evaluate_apart(self._traced, *leaves)[1])

    def closes_over(self, sizes: tuple[Size, ...]) -> bool:
        """Whether the step closes over an array whose first axis has one of these sizes."""
        own = set(map(id, jax.tree.leaves(self._views)))
        return any(id(x) not in own and jnp.ndim(x) and x.shape[0] in sizes for x in self._closed_over)

    def _fresh(self, sequences: jax.Array) -> Any:
        rows = jnp.repeat(sequences, self._copies)

        def fresh(x: Any) -> Any:
            if _is_cache(x):
                return empty_cache_like(x, rows.shape[0])
            return take_rows(x, rows)

        return jax.tree.map(fresh, self._initial, is_leaf=_is_cache)

    def start(self, sequences: jax.Array) -> _State:
        own = self._fresh(sequences)
        return _State(own, jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), self._checks), self._no_steps)

    def step(self, state: _State, sequences: jax.Array, tokens: jax.Array) -> tuple[_State, jax.Array]:
        leaves, tree = jax.tree.flatten(state.own)
        (*leaves, logits), checks = evaluate_apart(self._traced, *leaves, tokens, sequences, *state.steps)
        checks = state.checks.or_else(checks.renumbered(jnp.repeat(sequences, self._copies)))
        steps = tuple(number + 1 for number in state.steps)
        return _State(jax.tree.unflatten(tree, leaves), checks, steps), widen(logits)

    def follow(self, state: _State, parents: jax.Array, is_new: jax.Array, sequences: jax.Array) -> _State:
        def one(x: Any, fresh: Any) -> Any:
            if _is_cache(x):
                return continued_cache(x, parents, is_new)
            return keep_rows(is_new, fresh, take_rows(x, parents))

        return state._replace(own=jax.tree.map(one, state.own, self._fresh(sequences), is_leaf=_is_cache))


def _count_sequences(who: str, state: Any, **others: Any) -> Size:
    """The number of sequences, on which the state and all else that has an entry for each must agree."""
    counts = []
    for x in jax.tree.leaves(state, is_leaf=lambda x: _is_cache(x) or is_ragged(x)):
        if is_ragged(x) or not (_is_cache(x) or jnp.ndim(x)) or is_key(x):
            raise TypeError(
                f"{who}: the state must hold arrays of numbers with a row for each sequence, but holds {describe(x)}. "
                "Repeat a scalar for each sequence, and pass Raggeds as static."
            )
        rows = x.lengths if _is_cache(x) else x
        counts.append(("the state", rows.shape[0]))
    for name, tree in others.items():
        for x in jax.tree.leaves(tree, is_leaf=is_ragged):
            if is_ragged(x):
                x = expect_ragged(x, who, f"'{name}'", levels=1).lengths
            if jnp.ndim(x):
                counts.append((f"'{name}'", x.shape[0]))
    if not counts:
        raise ValueError(f"{who}: nothing tells the number of sequences. Give 'start' as an array with one for each.")
    first_name, count = counts[0]
    for name, other_count in counts:
        if other_count != count:
            raise ValueError(
                f"{who}: {first_name} is for {count} sequences, but {name} for {other_count}. Give each one row "
                "for each sequence; the search makes the copies for its hypotheses."
            )
    return count


def _tasks(
    who: str, state: Any, static: Any, max_length: int, *, start: Any, prompt: Any, max_lengths: Any
) -> tuple[Tasks, jax.Array | None]:
    """What each sequence is given, and the sequences to spoil."""
    start = as_numbers(start, f"{who}: 'start'")
    if max_lengths is None:
        max_lengths = max_length
    max_lengths = as_numbers(max_lengths, f"{who}: 'max_lengths'")
    count = _count_sequences(who, state, static=static, start=start, max_lengths=max_lengths, prompt=prompt)

    def each(x: Any, argument: str) -> jax.Array:
        expect_integers(x, who, argument)
        shape = (count,) if x.ndim else ()
        return jnp.broadcast_to(as_int32(expect_array(x, who, argument, shape)), (count,))

    bad = None
    for cache in filter(_is_cache, jax.tree.leaves(state, is_leaf=_is_cache)):
        message = f"{who}: the cache of sequence {{sequence}} must start empty. Pass its tokens as prompt."
        bad = either(bad, refuse(cache.lengths > 0, message, lambda at: {"sequence": at}))
    if prompt is None:
        prompt = Ragged(jnp.zeros(1, jnp.int32), (jnp.zeros(count + 1, jnp.int32),))
    expect_ids(prompt, who, "'prompt'")
    asked = each(max_lengths, "'max_lengths'")
    is_negative = refuse(
        asked < 0,
        who + ": 'max_lengths' is {length} for sequence {sequence}. Give lengths of at least 0.",
        lambda at: {"sequence": at, "length": asked[at]},
    )
    limits = jnp.clip(asked, 0, max_length)
    # Neighbours in the order have about as much to attend to, and the last to start are the quickest.
    work = sum((x.lengths for x in jax.tree.leaves(static, is_leaf=is_ragged) if is_ragged(x)), limits)
    order = jnp.argsort(jnp.where(limits > 0, -work, 0)).astype(jnp.int32)
    prompts = as_int32(keep_rows(is_real(prompt), prompt.values))
    tasks = Tasks(each(start, "'start'"), limits, prompts, jnp.asarray(prompt.offsets[0]), order)
    return tasks, either(bad, is_negative)


def _search(
    who: str, search: Search, step: Step, state: Any, static: Any, lanes: int | None, bad: Any = None, **given: Any
) -> tuple[Ragged, Ragged, Ragged]:
    """The tokens, the scores and the flags of each sequence's hypotheses.

    `bad` is what the caller's own checks returned, and `given` is for `_tasks`.
    """
    tasks, is_wrong = _tasks(who, state, static, expect_count(search.max_length, who, "'max_length'"), **given)
    count = tasks.limits.shape[0]
    if lanes is None:  # Each sequence keeps its own lane, so that the step may close over arrays with a row for each.
        tasks = tasks._replace(order=iota(count))
        width = count
    else:
        width = unstable.min_dim(expect_count(lanes, who, "'lanes'"), count)
    model = _Model(who, step, lax.stop_gradient(state), static, search.beam, tasks, width)
    if lanes is not None and width == count and model.closes_over((count, count * search.beam)):
        tasks = tasks._replace(order=iota(count))  # In any other order, a sequence would read another's rows.
    if search.end is not None and not 0 <= search.end < model.vocabulary:
        raise ValueError(f"{who}: 'end' must be one of the {model.vocabulary} tokens or None, but is {search.end}.")
    if is_static(count) and count == 0:
        none = jnp.zeros(1, jnp.int32)
        return Ragged(none, (none, none)), Ragged(none.astype(model.dtype), (none,)), Ragged(none > 0, (none,))
    found, last = search.run(model, tasks, width, model.dtype, (tasks, model.constants))
    last.checks.repeat()
    has_nan = refuse(
        jnp.isnan(found.scores).any(1),
        who + ": the step gave NaN or infinity for sequence {sequence}. Check the parameters and the input.",
        lambda at: {"sequence": at},
    )
    return _without_padding(_spoiled(found, either(bad, is_wrong, has_nan)))


def _spoiled(found: FinishedHypotheses, bad: jax.Array | None) -> FinishedHypotheses:
    """Every hypothesis of a `bad` sequence has a score of NaN, and at least one token, which is no id."""
    if bad is None:
        return found
    bad = jnp.broadcast_to(bad, found.scores.shape[:1])
    lengths = keep_rows(~bad, found.lengths, jnp.maximum(found.lengths, 1))
    return FinishedHypotheses(spoil(found.tokens, bad), lengths, spoil(found.scores, bad), found.is_cut)


def _without_padding(found: FinishedHypotheses) -> tuple[Ragged, Ragged, Ragged]:
    count, n_best, max_length = found.tokens.shape
    outer = offsets_of((found.scores != -jnp.inf).sum(1, dtype=jnp.int32))
    sequence, rank = locate(outer, count * n_best)
    source = sequence * n_best + rank
    lengths, scores, is_cut = (take_tokens(Ragged(x.reshape(-1), (outer,)), source, (outer,)) for x in found[1:])
    tokens = Ragged(found.tokens.reshape(-1), (outer, offsets_of(lengths.values)))
    hypothesis, position = locate(tokens.offsets[1], capacity(tokens))
    return take_tokens(tokens, take_rows(source, hypothesis) * max_length + position, tokens.offsets), scores, is_cut


def _only_hypothesis(tokens: Ragged, scores: Ragged, is_cut: Ragged) -> Hypotheses:
    """Drop the level of hypotheses. A sequence without a hypothesis gets no tokens, and a score of minus infinity."""
    first = jnp.minimum(scores.offsets[0][:-1], capacity(scores) - 1)
    exists = scores.lengths > 0
    return Hypotheses(
        Ragged(tokens.values, (take_rows(tokens.offsets[1], tokens.offsets[0]),)),
        jnp.where(exists, take_rows(scores.values, first), -jnp.inf),
        exists & take_rows(is_cut.values, first),
    )


def beam_search(
    step: Step,
    state: Any,
    *,
    start: int | Array,
    end: int | None,
    max_length: int,
    beam: int = 4,
    n_best: int = 1,
    length_penalty: float = 1.0,
    static: Any = None,
    prompt: Ragged | None = None,
    max_lengths: Array | None = None,
    lanes: int | None = None,
) -> Hypotheses:
    """The `n_best` likeliest continuations of each sequence, the best first, as `Hypotheses`.

    A hypothesis can end only while it is among the `beam` best of its step. A sequence is done when no hypothesis could
    still enter its `n_best`. Once `beam` have ended, the others are judged at their present length.

    >>> table = jnp.log(jnp.array([[0.0, 0.6, 0.4], [0.5, 0.3, 0.2], [0.9, 0.05, 0.05]]))
    >>> def step(state, tokens):
    ...     return state, table[tokens]
    >>> beam_search(step, (), start=[0], end=0, max_length=4, n_best=2, length_penalty=0).tokens.to_list()
    [[[2], [1]]]

    Args:
        step: `state, logits = step(state, tokens)`, from int32 `[rows]` to `[rows, vocabulary]`. A row is a hypothesis,
            and must not depend on the others. A logit of minus infinity forbids its token. Dropout draws a new
            mask at each step, as in `sequence_scan`.
        state: a pytree of arrays `[sequences, ...]` and of empty `KeyValueCache`s. The search copies and reorders rows.
            A cache needs room for `max_length` plus the longest prompt.
        start: the token that the first step reads, or one for each sequence.
        end: the token that ends a hypothesis. With None, all run to the limit.
        max_length: the most tokens that a hypothesis gets, its end included. One without an end by then is cut off.
        beam: how many hypotheses go on at each step.
        n_best: at most `beam`. A sequence gets fewer if no more are possible.
        length_penalty: a score is the log-probability over `length ** length_penalty`, where the end counts too.
        static: a Ragged or a pytree of them, such as an encoder's states. The step then takes a third argument: that
            pytree, with a `StaticSequence` for each Ragged.
        prompt: a Ragged of tokens that each sequence reads after `start`. They count for neither score nor length.
        max_lengths: a limit for each sequence, within `max_length`. 0 gives one empty hypothesis at no cost.
        lanes: search only so many sequences at once, and start the next as each ends, which saves time and memory. The
            step must then have all that is a sequence's own from `state` and `static`.

    Returns:
        `tokens` nested by sequence and hypothesis, and `scores` and `is_cut` as Raggeds with one for each hypothesis.
    """
    who = "beam_search"
    if expect_count(n_best, who, "'n_best'") > expect_count(beam, who, "'beam'"):
        raise ValueError(f"{who}: a beam of {beam} cannot give the {n_best} best. Widen it, or lower n_best.")
    if not math.isfinite(length_penalty):
        raise ValueError(f"{who}: 'length_penalty' must be a number such as 1.0, but got {length_penalty}.")

    def propose(logits: jax.Array, scores: jax.Array, *_: jax.Array) -> Candidates:
        return best_candidates(logits, scores, 2 * beam)  # At most half of them are the end.

    search = Search(propose, end, max_length, beam, n_best, length_penalty)
    found = _search(who, search, step, state, static, lanes, start=start, prompt=prompt, max_lengths=max_lengths)
    return Hypotheses(*found)


def greedy_search(
    step: Step,
    state: Any,
    *,
    start: int | Array,
    end: int | None,
    max_length: int,
    static: Any = None,
    prompt: Ragged | None = None,
    max_lengths: Array | None = None,
    lanes: int | None = None,
) -> Hypotheses:
    """Each sequence's continuation by the likeliest token at every step. The arguments are those of `beam_search`."""
    who = "greedy_search"
    search = Search(lambda logits, scores, *_: best_candidates(logits, scores, 1), end, max_length)
    found = _search(who, search, step, state, static, lanes, start=start, prompt=prompt, max_lengths=max_lengths)
    return _only_hypothesis(*found)


def _truncated(logits: jax.Array, top_k: int | None, top_p: Any) -> jax.Array:
    """The logits, with minus infinity outside `top_k` and `top_p`. Tokens that tie with the last kept token stay."""
    if top_k is not None and top_k < logits.shape[1]:
        logits = jnp.where(logits < largest(logits, top_k)[0][:, -1:], -jnp.inf, logits)
    if top_p is not None:
        falling = -jnp.sort(-logits, axis=1)
        shares = jax.nn.softmax(falling)
        is_kept = (jnp.cumsum(shares, 1) - shares < top_p) | (top_p >= 1)
        least_kept = jnp.where(is_kept, falling, jnp.inf).min(1, keepdims=True)
        logits = jnp.where(logits < least_kept, -jnp.inf, logits)
    return logits


def _refuse_outside(value: Any, most: float, who: str, argument: str, expected: str) -> jax.Array | None:
    """Refuse a number that is not above 0 and at most `most`. It may be traced, so the result is `refuse`'s."""
    value = expect_array(as_numbers(value, f"{who}: {argument}"), who, argument, ())
    is_outside = ~((value > 0) & (value <= most))
    return refuse(is_outside[None], f"{who}: {argument} must be {expected}.", lambda _: {})


def sampling_search(
    step: Step,
    state: Any,
    key: jax.Array,
    *,
    start: int | Array,
    end: int | None,
    max_length: int,
    temperature: float | Array = 1.0,
    top_k: int | None = None,
    top_p: float | Array | None = None,
    static: Any = None,
    prompt: Ragged | None = None,
    max_lengths: Array | None = None,
    lanes: int | None = None,
) -> Hypotheses:
    """A random continuation of each sequence, scored by the step's own probabilities. See `beam_search` for the rest.

    Args:
        key: a random key for each sequence, or the keys' data. A single key is combined with each sequence's number in
            the batch, so a sequence's tokens then depend on its place.
        temperature: what the logits are divided by. It may be traced, as may `top_p`.
        top_k: then keep only so many of the likeliest tokens.
        top_p: then keep only the fewest of the likeliest whose probabilities add up to this.
    """
    who = "sampling_search"
    if not is_key(expect_array(key, who, "'key'")):
        key = jax.random.wrap_key_data(key)
    if key.ndim:
        start = as_numbers(start, f"{who}: 'start'")
        count = _count_sequences(who, state, key=key, start=start, prompt=prompt, static=static)
        start = jnp.broadcast_to(start, (count,))
    if top_k is not None:
        top_k = expect_count(top_k, who, "'top_k'")
    share = 1 if top_p is None else top_p
    bad = either(
        _refuse_outside(
            temperature, math.inf, who, "'temperature'", "above 0; greedy_search takes the likeliest token"
        ),
        _refuse_outside(share, 1, who, "'top_p'", "above 0 and at most 1"),
    )

    def draw(sequence: jax.Array, time: jax.Array, logits: jax.Array) -> jax.Array:
        own = key[sequence] if key.ndim else jax.random.fold_in(key, sequence)
        return jax.random.categorical(jax.random.fold_in(own, jnp.maximum(time, 0)), logits).astype(jnp.int32)

    def propose(logits: jax.Array, scores: jax.Array, sequences: jax.Array, time: jax.Array) -> Candidates:
        logits = logits[:, 0]
        tempered = logits / jnp.asarray(temperature, logits.dtype)
        kept_share = None if top_p is None else jnp.asarray(top_p, logits.dtype)
        tokens = jax.vmap(draw)(sequences, time, _truncated(tempered, top_k, kept_share))[:, None]
        logs = jnp.take_along_axis(logits, tokens, 1) - normalisers(logits, logits.max(1))[:, None]
        return Candidates(scores + logs, jnp.zeros_like(tokens), tokens)

    search = Search(propose, end, max_length)
    found = _search(who, search, step, state, static, lanes, bad, start=start, prompt=prompt, max_lengths=max_lengths)
    return _only_hypothesis(*found)
