"""Beam search, greedy decoding and sampling against brute force and plain twins, and the decoder's cache."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import fnets
from fnets import Ragged, layers, ops
from fnets._core import equations, run_checked
from tests.support import assert_close, random_like, random_params

START, END = 1, 0


class Net:
    """A small recurrent language model, in NumPy or JAX. The state tells the sequences apart."""

    def __init__(self, vocabulary, sequences, seed=0):
        self.table, self.w, self.out, self.state = random_like(
            [(vocabulary, 5), (5, 5), (5, vocabulary), (sequences, 5)], seed, 1
        )
        self.bias = np.where(np.arange(vocabulary) == END, np.log(vocabulary) / 2, 0).astype(np.float32)[None]

    def step(self, state, tokens, xp=jnp):
        state = xp.tanh(state @ self.w + xp.asarray(self.table)[tokens])
        return state, 2 * state @ self.out + self.bias

    def logs(self, sequence, tokens):
        """Of the token after these."""
        state = self.state[sequence][None]
        for token in (START, *tokens):
            state, logits = self.step(state, np.array([token]), np)
        return log_softmax(logits[0].astype(np.float64))


def found_by(search, net, *arguments, **options):
    found = jax.jit(lambda state: search(net.step, state, *arguments, **{"start": START, "end": END} | options))(
        net.state
    )
    return [x.to_list() if isinstance(x, Ragged) else x.tolist() for x in found]


def assert_same(found, expected):
    """`expected` has a list of (score, tokens with any end) for each sequence."""
    for tokens, scores, is_cut, wanted in zip(*found, expected, strict=True):
        assert [(*own, END)[: len(own) + (not cut)] for own, cut in zip(tokens, is_cut, strict=True)] == [
            x for _, x in wanted
        ]
        np.testing.assert_allclose(scores, [score for score, _ in wanted], atol=1e-5)


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize(("penalty", "n_best", "lanes"), [(0, 3, None), (1, 1, 2), (2, 81, 1), (-0.5, 4, 3)])
def test_a_wide_beam_equals_brute_force(penalty, n_best, lanes):
    net, limits = Net(3, 5), np.array([4, 4, 1, 0, 3], np.int32)

    def every_hypothesis(sequence, limit):
        for length in range(limit + 1):
            for tokens in itertools.product(range(3), repeat=length):
                if END not in tokens[:-1] and (length == limit or tokens[-1:] == (END,)):
                    total = sum(net.logs(sequence, tokens[:n])[tokens[n]] for n in range(length))
                    yield total / max(length, 1) ** penalty, tokens

    options = {"beam": 81, "n_best": n_best, "length_penalty": penalty, "lanes": lanes}
    found = found_by(ops.beam_search, net, max_length=4, max_lengths=limits, **options)
    assert found[0][3] == [[]] and found[2][3] == [False]
    found[2][3] = [True]  # It has no end.
    assert_same(found, [sorted(every_hypothesis(*pair), reverse=True)[:n_best] for pair in enumerate(limits)])


def plain_beam_search(net, sequence, prompt, beam, n_best, limit):
    alive, over = [(0.0, ())], []
    for length in range(1, limit + 1):
        extended = (
            (score + log, (*tokens, token))
            for score, tokens in alive
            for token, log in enumerate(net.logs(sequence, (*prompt, *tokens)))
        )
        ranked = sorted(extended, reverse=True)
        over += [(score / length, tokens) for score, tokens in ranked[:beam] if tokens[-1] == END or length == limit]
        alive, best = [pair for pair in ranked if pair[1][-1] != END][:beam], sorted(over, reverse=True)[:n_best]
        if len(best) == n_best and alive[0][0] / (length if len(over) >= beam else limit) <= best[-1][0]:
            break
    return best


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize(("vocabulary", "lanes"), [(7, None), (300, 3)])
def test_a_narrow_beam_equals_its_twin(vocabulary, lanes, tuning):
    net, prompts = Net(vocabulary, 11), [[2, 3, 4][: n % 4] for n in range(11)]
    options = {"max_length": 9, "prompt": Ragged.from_sequences(prompts), "lanes": lanes}
    found = found_by(ops.beam_search, net, beam=3, n_best=2, **options)
    assert_same(found, [plain_beam_search(net, *pair, 3, 2, 9) for pair in enumerate(prompts)])
    assert len({len(tokens) for own in found[0] for tokens in own}) > 2


@pytest.mark.slow
def test_greedy_decoding_takes_the_likeliest_token():
    net = Net(7, 9)

    def twin(sequence):
        total, tokens = 0, ()
        while len(tokens) < 4 and END not in tokens:
            logs = net.logs(sequence, tokens)
            total, tokens = total + logs.max(), (*tokens, logs.argmax())
        return [(total, tokens)]

    found = found_by(ops.greedy_search, net, max_length=4, lanes=4)
    assert_same([[[x] for x in field] for field in found], list(map(twin, range(9))))
    assert set(found[2]) == {False, True}
    assert found_by(ops.sampling_search, net, jax.random.key(0), max_length=4, top_k=1)[0] == found[0]
    assert [best for (best,) in found_by(ops.beam_search, net, max_length=4, beam=1)[0]] == found[0]


@pytest.mark.thinned
@pytest.mark.parametrize(
    ("options", "kept"), [({}, 5), ({"temperature": 2.0, "top_k": 3}, 3), ({"top_p": 0.65}, 2), ({"top_p": 1e-9}, 1)]
)
def test_samples_follow_the_truncated_distribution(options, kept):
    logits, order = np.log(np.array([0.1, 0.4, 0.05, 0.3, 0.15], np.float32)), [1, 3, 4, 0, 2]

    def step(state, tokens):
        return state, jnp.tile(logits[None], (len(tokens), 1))

    draw = functools.partial(
        ops.sampling_search, step, (), start=np.zeros(100, np.int32), end=None, max_length=100, **options
    )
    found = jax.jit(draw)(jax.random.key(0))
    tokens, expected = np.array(found.tokens.to_list()), np.zeros(5)
    expected[order[:kept]] = softmax(logits[order[:kept]] / options.get("temperature", 1))
    shares = np.bincount(tokens.ravel(), minlength=5) / tokens.size
    np.testing.assert_allclose(shares, expected, atol=0.02)
    assert (shares > 0).sum() == kept and found.is_cut.all()
    assert_close(found.scores, logits[tokens].sum(1), 1e-4)


@pytest.mark.slow
def test_forbidden_tokens_and_dead_ends_give_no_nan():
    table = np.array([[0, 0, 0], [-np.inf, 0, 1], [-np.inf] * 3], np.float32)
    options = {
        "step": lambda state, tokens: (state, jnp.asarray(table)[tokens]),
        "state": (),
        "end": END,
        "max_length": 2,
    }
    found = jax.jit(lambda: ops.beam_search(**options, start=np.array([1, 2], np.int32), beam=4, n_best=4))()
    assert found.tokens.to_list() == [[[1, 2], [1, 1]], []] and np.isfinite(found.scores.to_list()[0]).all()
    for search in (ops.greedy_search, functools.partial(ops.sampling_search, key=jax.random.key(0))):
        tokens, scores, _ = jax.jit(functools.partial(search, **options))(start=np.array([2], np.int32))
        assert (tokens.to_list(), scores.tolist()) == ([[]], [-np.inf])


def embedding_step(state, tokens):
    return state, ops.embedding(tokens, np.eye(3, dtype=np.float32)) + state


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": [1, 1, 7]}, "word id 7 in sequence 2 is outside"),
        ({"state": np.array([[0], [np.nan], [0]], np.float32)}, "gave NaN or infinity for sequence 1"),
        ({"start": [1, 1]}, "the state is for 3 sequences, but 'start' for 2"),
        ({"state": 0.0}, "with a row for each sequence"),
        ({"state": ()}, "nothing tells the number of sequences"),
        ({"n_best": 3}, "a beam of 2 cannot give the 3 best"),
        ({"end": 3}, "'end' must be one of the 3 tokens"),
        ({"step": lambda state, tokens: (state, tokens)}, r"must return logits \[4, vocabulary\]"),
        ({"step": lambda state, tokens: (state[:1], state)}, "a state like the one that it is given"),
    ],
)
def test_a_mistake_is_named(change, message):
    options = {"step": embedding_step, "state": np.zeros((3, 1), np.float32), "start": 1, "end": 0, "max_length": 2}
    with pytest.raises((ValueError, TypeError), match=message):
        ops.beam_search(**options | {"beam": 2, "lanes": 2} | change)


def test_a_check_in_the_step_does_not_make_the_search_run_twice():
    def search(state):
        return run_checked(lambda: ops.greedy_search(embedding_step, state, start=1, end=0, max_length=5))[:2]

    program, (_, checks) = jax.make_jaxpr(search, return_shape=True)(np.zeros((3, 1), np.float32))
    assert sum(equation.primitive.name == "exp" for equation in equations(program.jaxpr)) == 1
    assert any("word id" in check.message for check in checks.meanings)


@pytest.mark.slow
def test_an_artifact_samples_as_the_function_does(tmp_path):
    net, key = Net(7, 3), np.array([0, 5], np.uint32)

    def sample(params, state, key, temperature):
        return ops.sampling_search(
            net.step, state, key, start=START, end=None, max_length=6, temperature=temperature, top_p=0.9
        ).tokens

    inputs = {"state": net.state, "key": key, "temperature": np.float32(1)}
    path = tmp_path / "sampler.fnets"
    fnets.export.save_function(sample, {}, path, inputs=inputs, axes={"key": ()}, platforms=["cpu"])
    loaded = fnets.export.load_function(path)
    tokens = loaded(**inputs).to_list()
    assert tokens == jax.jit(sample)({}, **inputs).to_list() != loaded(**inputs | {"key": key + 1}).to_list()
    with pytest.raises(ValueError, match="'temperature' must be above 0"):
        loaded(**inputs | {"temperature": 0})


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize(("has_memory", "norm_first"), [(True, True), (False, False)])
def test_a_search_with_the_cache_scores_as_the_block_does_on_whole_sequences(has_memory, norm_first, tuning):
    """The hypotheses are longer than a tile, change places, and take over lanes."""
    block, table = layers.DecoderBlock(2, 3, hidden=5, norm_first=norm_first), random_like((6, 4), scale=2)
    memory = Ragged.from_offsets(random_like((24, 3), scale=2), [0, 3, 3, 22, 24])
    apply = functools.partial(
        block.apply, {"params": random_params(block, Ragged(table, memory.offsets), memory if has_memory else None)}
    )

    def step(cache, tokens, *static):
        x = layers.Positions().apply({}, cache.lengths, jnp.asarray(table)[tokens], method="step")
        cache, x = apply(cache, x, *static, method="step")
        return cache, x @ table.T

    @jax.jit
    def search():
        static = apply(memory, method="project_memory") if has_memory else None
        options = {"max_length": 11, "beam": 3, "n_best": 3, "length_penalty": 0, "lanes": 2, "static": static}
        return ops.beam_search(step, block.empty_cache(4, 11), start=np.arange(4, dtype=np.int32), end=None, **options)

    @jax.jit
    def scores(tokens):
        previous = jnp.concatenate([jnp.arange(4)[:, None], tokens[:, :-1]], 1)
        x = apply(layers.Positions().apply({}, jnp.asarray(table)[previous]), memory if has_memory else None)
        return -ops.cross_entropy(x @ table.T, tokens).sum(1)

    found = search()
    tokens = np.array(found.tokens.to_list(), np.int32)
    assert_close(np.array(found.scores.to_list()).T, np.array([scores(tokens[:, rank]) for rank in range(3)]), 1e-4)


def test_a_cache_must_have_room_and_start_empty():
    cache, row = ops.KeyValueCache.empty(2, 1, 3), np.ones((2, 3), np.float32)
    with pytest.raises(ValueError, match="filled its cache of 1 tokens"):
        cache.append(row, row).append(row, row)
    with pytest.raises(ValueError, match="must start empty"):
        ops.greedy_search(lambda cache, _: (cache, row), cache.append(row, row), start=0, end=0, max_length=1)


def test_a_negative_limit_is_refused():
    with pytest.raises(ValueError, match="'max_lengths' is -2 for sequence 1"):
        ops.greedy_search(None, (), start=0, end=None, max_length=3, max_lengths=[9, -2])


def test_with_a_lane_for_each_sequence_a_step_may_close_over_their_rows():
    logits = jnp.eye(3)
    options = {"start": [0, 0, 0], "end": None, "max_length": 3, "max_lengths": [1, 2, 3], "lanes": 8}
    found = jax.jit(lambda: ops.greedy_search(lambda state, _: (state, logits), (), **options))()
    assert found.tokens.to_list() == [[0], [1, 1], [2, 2, 2]]
