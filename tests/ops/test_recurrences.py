"""The LSTM, the GRU, the scan and the CRF against plain twins, in values and gradients."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnets import Ragged, layers, ops
from fnets.ops._kernels.tuning import ACCELERATOR, CPU
from tests.support import Padded, assert_close, offsets_of, random_like, random_params, stored, with_gradients

SIZE, WORDS = 3, 11
VARIANTS = [("cpu", "dictionary", True, False), ("cpu", "plain", False, True), ("gpu", "dictionary", True, True)]


def batches(tuning):
    """More sequences than lanes and more steps than a chunk, as indices and offsets of one shape."""
    rng, count, time = np.random.default_rng(0), tuning.lanes[0] + 7, 2 * tuning.chunk + 3
    mixed = [0, time, *rng.integers(0, 7, count - 5), time // 2, time // 3, 0]
    full = [time, *[7] * (count - 1)]
    layouts = [mixed, full, [0] * (count - 1) + [time], [1] * count, [0] * count]
    return count, time, [(rng.integers(WORDS, size=sum(full), dtype=np.int32), offsets_of(n)) for n in layouts]


def plain_scan(step, state, x, layout, reverse):
    """`step(state, rows) -> state` over padded time. Returns every state, and the last."""

    def masked(state, now):
        new = jax.tree.map(lambda new, old: jnp.where(now[1][:, None], new, old), step(state, now[0]), state)
        return new, jax.tree.map(lambda part: jnp.where(now[1][:, None], part, 0), new)

    final, states = jax.lax.scan(masked, state, (x.swapaxes(0, 1), layout.mask.T), reverse=reverse)
    return jax.tree.map(lambda part: part.swapaxes(0, 1), states), final


def compare(tuning, form, shapes, fast, step, initial, reverse):
    count, time, cases = batches(tuning)
    variables = random_like(shapes | {"h": (count, SIZE), "c": (count, SIZE)})

    @with_gradients
    def ours(v, index, offsets):
        states, final = fast(v, stored(form, v["table"], index, offsets))
        pad = Padded(offsets, time)
        return jax.tree.map(lambda x: pad(x.values), states, is_leaf=lambda x: isinstance(x, Ragged)), final

    @with_gradients
    def twin(v, index, offsets):
        layout = Padded(offsets, time)
        return plain_scan(lambda state, x: step(v, state, x), initial(v), layout(v["table"][index]), layout, reverse)

    for batch in cases:
        assert_close(ours(variables, *batch), twin(variables, *batch), 1e-4)

    def even_sequences(results, gradients):
        return jax.tree.map(lambda x: np.asarray(x)[::2], (results, gradients["h"]))

    spoiled = variables | {"h": variables["h"].copy()}
    spoiled["h"][1::2] = np.nan  # It must not reach the next sequence in the same lane.
    assert_close(even_sequences(*ours(spoiled, *cases[0])), even_sequences(*ours(variables, *cases[0])))


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize(("tuning", "form", "peepholes", "reverse"), VARIANTS, indirect=["tuning"])
def test_lstm_equals_its_twin(tuning, form, peepholes, reverse):
    def fast(v, x):
        options = {"peepholes": v["p"] if peepholes else None, "initial": (v["h"], v["c"]), "reverse": reverse}
        return ops.dynamic_lstm(x, v["w"], v["b"], **options)

    def step(v, state, x):
        (h, c), p = state, v["p"][:, None] * float(peepholes)
        g, i, f, o = jnp.split(x + h @ v["w"] + v["b"][None], 4, 1)
        c = jax.nn.sigmoid(f + p[1] * c) * c + jax.nn.sigmoid(i + p[0] * c) * jnp.tanh(g)
        return jax.nn.sigmoid(o + p[2] * c) * jnp.tanh(c), c

    shapes = {"table": (WORDS, 4 * SIZE), "w": (SIZE, 4 * SIZE), "b": (4 * SIZE,), "p": (3, SIZE)}
    compare(tuning, form, shapes, fast, step, lambda v: (v["h"], v["c"]), reverse)


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize(("tuning", "form", "origin_mode", "reverse"), VARIANTS, indirect=["tuning"])
def test_gru_equals_its_twin(tuning, form, origin_mode, reverse):
    def fast(v, x):
        return ops.dynamic_gru(x, v["w"], v["b"], initial=v["h"], reverse=reverse, origin_mode=origin_mode)

    def step(v, h, x):
        (x_u, x_r, x_c), (w_u, w_r, w_c) = jnp.split(x + v["b"][None], 3, 1), jnp.split(v["w"], 3, 1)
        u = jax.nn.sigmoid(x_u + h @ w_u)
        candidate = jnp.tanh(x_c + (jax.nn.sigmoid(x_r + h @ w_r) * h) @ w_c)
        return u * h + (1 - u) * candidate if origin_mode else (1 - u) * h + u * candidate

    shapes = {"table": (WORDS, 3 * SIZE), "w": (SIZE, 3 * SIZE), "b": (3 * SIZE,)}
    compare(tuning, form, shapes, fast, step, lambda v: v["h"], reverse)


OTHER_ACTIVATIONS = {"gate_activation": jax.nn.soft_sign, "candidate_activation": jnp.sin}


@pytest.mark.twin
@pytest.mark.thinned
def test_lstm_with_other_activations_equals_its_twin(tuning):
    def fast(v, x):
        options = {"peepholes": v["p"], "initial": (v["h"], v["c"]), "cell_activation": jax.nn.sigmoid}
        return ops.dynamic_lstm(x, v["w"], **options, **OTHER_ACTIVATIONS)

    def step(v, state, x):
        (h, c), p, gate = state, v["p"][:, None], jax.nn.soft_sign
        g, i, f, o = jnp.split(x + h @ v["w"], 4, 1)
        c = gate(f + p[1] * c) * c + gate(i + p[0] * c) * jnp.sin(g)
        return gate(o + p[2] * c) * jax.nn.sigmoid(c), c

    shapes = {"table": (WORDS, 4 * SIZE), "w": (SIZE, 4 * SIZE), "p": (3, SIZE)}
    compare(tuning, "dictionary", shapes, fast, step, lambda v: (v["h"], v["c"]), False)


@pytest.mark.twin
def test_gru_with_other_activations_follows_the_formula():
    v = random_like({"x": (1, 3 * SIZE), "w": (SIZE, 3 * SIZE), "h": (1, SIZE)})
    (x_u, x_r, x_c), (w_u, w_r, w_c), h = np.split(v["x"], 3, 1), np.split(v["w"], 3, 1), v["h"]
    u, r = jax.nn.soft_sign(x_u + h @ w_u), jax.nn.soft_sign(x_r + h @ w_r)
    found = jax.jit(lambda: ops.gru_unit(v["x"], h, v["w"], **OTHER_ACTIVATIONS))()
    assert_close(found, (1 - u) * h + u * jnp.sin(x_c + (r * h) @ w_c))


@pytest.mark.parametrize(
    "layer",
    [layers.LSTM(SIZE, depth=2, peepholes=True), layers.GRU(SIZE, origin_mode=True, **OTHER_ACTIVATIONS)],
    ids=["lstm", "gru"],
)
def test_steps_give_what_the_layer_gives_on_the_same_parameters(layer):
    x = Ragged.from_offsets(random_like((8, 2)), [0, 5, 8])
    variables = {"params": random_params(layer, x)}
    from_a_step = jax.eval_shape(lambda: layer.init(jax.random.key(0), None, x.values[0], method="step"))
    assert jax.tree.map(np.shape, from_a_step) == jax.tree.map(np.shape, variables)

    def whole(variables):
        return layer.apply(variables, x).values[5:]

    def in_steps(variables):
        step = functools.partial(layer.apply, variables, method="step")
        state, first = step(None, x.values[5])
        return jnp.concatenate([first[None], jax.lax.scan(step, state, x.values[6:])[1]])

    assert_close(with_gradients(in_steps)(variables), with_gradients(whole)(variables))


@pytest.mark.twin
@pytest.mark.thinned
@pytest.mark.parametrize("is_additive", [False, True])
@pytest.mark.parametrize("span_tile", [CPU.span_tile, ACCELERATOR.span_tile])
def test_a_scan_that_attends_equals_its_twin(span_tile, is_additive, monkeypatch):
    tuning = dataclasses.replace(CPU, span_tile=span_tile)  # With an accelerator's lanes, the twin takes a minute.
    monkeypatch.setattr("fnets.ops._kernels.tuning.CPU", tuning)
    count, longest = batches(tuning)[0], 2 * tuning.span_tile + 3
    offsets = offsets_of([3, longest, 0, *np.random.default_rng(1).integers(0, 9, count - 3)])
    rows = np.arange(offsets[-1] + 2)

    def fast(v, x):
        def cell(h, token, source):
            keys, values = source["keys"], source["values"]
            seen = keys.attend(jnp.tile(h, 2), values, heads=3, w=v["w"] if is_additive else None)
            return (jnp.tanh(token + seen + values.token(keys.length - 1) + values.to_padded(2).sum(0)),) * 2

        static = {name: stored("plain", v[name], rows, offsets) for name in ("keys", "values")}
        return ops.sequence_scan(cell, v["h"], x, static=static)

    def step(v, h, x):
        layout = Padded(offsets, longest)
        q, k, values = (
            jnp.tile(h, (1, 2)).reshape(-1, 1, 3, 2),
            layout(v["keys"]).reshape(count, -1, 3, 2),
            layout(v["values"]),
        )
        scores = (jnp.tanh(q + k) * v["w"][None, None] if is_additive else q * k / 2**0.5).sum(3)
        weights = jax.nn.softmax(jnp.where(layout.mask[..., None], scores, -1e9), 1)
        last = values[jnp.arange(count), jnp.maximum(layout.lengths - 1, 0)]
        return jnp.tanh(x + (weights * values).sum(1) + last + values[:, :2].sum(1))

    shapes = {"table": (WORDS, SIZE), "keys": (len(rows), 6), "values": (len(rows), SIZE), "w": (3, 2)}
    compare(tuning, "plain", shapes, fast, step, lambda v: v["h"], False)


def test_a_scan_that_attends_can_be_mapped_over_its_memory():
    x, memories = Ragged.from_offsets(random_like((8, 2)), [0, 5, 8]), random_like((2, 8, 2), seed=1)

    def final(memory):
        static = Ragged(memory, (np.array([0, 2, 8], np.int32),))
        return ops.sequence_scan(
            lambda h, token, own: (own.attend(h + token), ()), jnp.zeros((2, 2)), x, static=static
        )[1]

    assert_close(*jax.jit(lambda: (jax.vmap(final)(memories), jax.lax.map(final, memories)))())


@pytest.mark.twin
def test_scan_equals_its_twin(tuning):
    def step(v, state, x):
        h = jnp.tanh(state["h"] @ v["w"] + x / jnp.linalg.norm(x, axis=-1, keepdims=True))
        return {"h": h, "c": 0.5 * state["c"] + h * x}

    def initial(v):
        return {"h": v["h"], "c": v["c"]}

    def fast(v, x):
        return ops.sequence_scan(lambda state, token: (step(v, state, token),) * 2, initial(v), x)

    def safe_step(v, state, x):  # The twin has to guard its own padding against the norm.
        return step(v, state, jnp.where(x == 0, 1, x))

    compare(tuning, "plain", {"table": (WORDS, SIZE), "w": (SIZE, SIZE)}, fast, safe_step, initial, False)


@pytest.mark.twin
@pytest.mark.thinned
def test_crf_equals_a_sum_over_every_tagging(tuning):
    rng, count, time, tags = np.random.default_rng(0), tuning.lanes[0] + 7, 4, 3
    offsets = offsets_of([0, *rng.integers(0, time + 1, count - 1)])
    variables = random_like({"emissions": (count * time, tags), "w": (tags + 2, tags)}, scale=2)
    labels = rng.integers(tags, size=count * time, dtype=np.int32)
    taggings = np.array(list(itertools.product(range(tags), repeat=time)), np.int32)

    def scores(v, layout, path):
        """Of one padded tagging for each sequence."""
        w, last = v["w"], jnp.take_along_axis(path, jnp.maximum(layout.lengths - 1, 0)[:, None], 1)[:, 0]
        emitted = jnp.take_along_axis(layout(v["emissions"]), path[..., None], 2).sum((1, 2))
        moves = jnp.where(layout.mask[:, 1:], w[2 + path[:, :-1], path[:, 1:]], 0).sum(1)
        return jnp.where(layout.lengths > 0, w[0, path[:, 0]] + emitted + moves + w[1, last], 0)

    def every_score(v, layout):
        return jax.vmap(lambda path: scores(v, layout, jnp.tile(path[None], (count, 1))))(taggings)

    def twin(v):
        layout = Padded(offsets, time)
        repeats = (time - layout.lengths).astype(jnp.float32) * float(np.log(tags))
        return jax.nn.logsumexp(every_score(v, layout), 0) - repeats - scores(v, layout, layout(labels))

    def emissions(v):
        return stored("plain", v["emissions"], np.arange(count * time), offsets)

    def loss(v):
        return ops.linear_chain_crf(emissions(v), Ragged(labels, (offsets,)), v["w"])

    @jax.jit
    def paths(v):
        layout = Padded(offsets, time)
        best = jnp.asarray(taggings)[every_score(v, layout).argmax(0)]
        return layout(ops.crf_decoding(emissions(v), v["w"]).values), jnp.where(layout.mask, best, 0)

    assert_close(with_gradients(loss)(variables), with_gradients(twin)(variables), 1e-4)
    np.testing.assert_array_equal(*paths(variables))


@pytest.mark.twin
def test_crf_keeps_its_precision_over_a_long_sequence():
    """With no transition scores, the loss is a sum of cross-entropies."""
    emissions, tags = random_like((3000, 3), scale=3) + 50, np.arange(3000) % 3
    wide = emissions.astype(np.float64)
    expected = np.sum(np.log(np.exp(wide).sum(1)) - wide[np.arange(3000), tags])
    x, y = Ragged.from_sequences([emissions]), Ragged.from_sequences([tags])
    assert_close(jax.jit(ops.linear_chain_crf)(x, y, np.zeros((5, 3), np.float32))[0], expected)


def test_eager_calls_of_the_crf_compile_once(compilations):
    x, tags, w = Ragged.from_sequences([random_like((3, 2))]), Ragged.from_sequences([[0, 1, 1]]), random_like((4, 2))
    counts = []
    for _ in range(2):
        ops.linear_chain_crf(x, tags, w), ops.crf_decoding(x, w)
        counts.append(len(compilations))
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize(("operator", "gates"), [(ops.dynamic_lstm, 4), (ops.dynamic_gru, 3)])
def test_the_derivative_of_a_gradient_is_right(operator, gates):
    values, w, direction = random_like([(5, 2 * gates), (2, 2 * gates), (2, 2 * gates)])
    x = Ragged.from_offsets(values, [0, 4, 5])
    gradient = jax.grad(lambda w: jax.tree.leaves(operator(x, w)[1])[0].sum())
    both = jax.jit(lambda w: jax.jvp(gradient, (w,), (direction,)))
    ahead, behind = (both(w + step * direction)[0] for step in (0.01, -0.01))
    assert_close(both(w)[1], (ahead - behind) / 0.02, 1e-4)
