"""`pair_reduce` against a twin that scores all pairs of padded sequences, in values and gradients."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnets
from fnets import Ragged, ops
from fnets._core import equations
from tests.support import Padded, assert_close, offsets_of, random_like, with_gradients

LONGEST = 140
VARIABLES = random_like({"x": (400, 4), "y": (400, 4), "w": (4, 3)})
LAYOUTS = [
    ([3, 0, 140, 64, 9], [70, 5, 129, 0, 1]),
    ([1, 1, 1, 1, 1], [140, 140, 120, 0, 0]),
    ([0] * 5, [3] * 5),
    ([3] * 5, [0] * 5),
]
SCORES = {
    "dot": lambda w, a, b: ((a @ w) * (b @ w)).sum(-1),
    "channels": lambda w, a, b: jnp.tanh(a - 2 * b) @ w,
}


def plain_reduce(f, x, y, mask, kind):
    """On `[sequences, time, width]`, where `mask` flags the real tokens of y."""
    x, y = jnp.broadcast_arrays(x[:, :, None], y[:, None])
    scores = f(x, y).reshape(*x.shape[:3], -1)
    seen = mask[:, None, :, None]
    if kind == "sum":
        return jnp.where(seen, scores, 0).sum(2)
    reduce = jnp.max if kind == "max" else jax.nn.logsumexp
    return jnp.where(seen.any(2), reduce(jnp.where(seen, scores, -1e30), 2), 0)


@pytest.mark.twin
@pytest.mark.thinned("cpu-dot-logsumexp", "cpu-channels-max")
@pytest.mark.parametrize("kind", ["sum", "max", "logsumexp"])
@pytest.mark.parametrize(
    ("tuning", "score"), [("cpu", "dot"), ("cpu", "channels"), ("gpu", "dot")], indirect=["tuning"]
)
def test_the_reduction_equals_its_twin(tuning, score, kind):
    @with_gradients
    def fast(v, x_offsets, y_offsets):
        x, y = Ragged(v["x"], (x_offsets,)), Ragged(v["y"], (y_offsets,))
        return ops.pair_reduce(functools.partial(SCORES[score], v["w"]), x, y, kind).to_padded(LONGEST).reshape(5, -1)

    @with_gradients
    def twin(v, x_offsets, y_offsets):
        x, y = Padded(x_offsets, LONGEST), Padded(y_offsets, LONGEST)
        reduced = plain_reduce(functools.partial(SCORES[score], v["w"]), x(v["x"]), y(v["y"]), y.mask, kind)
        return jnp.where(x.mask[..., None], reduced, 0).reshape(5, -1)

    for layout in LAYOUTS:
        offsets = list(map(offsets_of, layout))
        assert_close(fast(VARIABLES, *offsets), twin(VARIABLES, *offsets), 1e-3)


def test_the_first_maximum_or_nan_wins_in_any_tile():
    scores = np.zeros((3, 150), np.float32)
    scores[0, [70, 71, 140]] = 5
    scores[1, [3, 100, 149]] = [9, np.nan, np.nan]
    scores[2] = -np.inf
    x = Ragged.from_sequences([[0.0]] * 3)

    def total(values):
        maxima, positions = ops.pair_reduce(
            jnp.add, x, Ragged(values, (offsets_of([150] * 3),)), "max", return_positions=True
        )
        return maxima.values.sum(), (maxima, positions)

    gradient, (maxima, positions) = jax.jit(jax.grad(total, has_aux=True))(scores.reshape(-1))
    assert positions.to_list() == [[70], [100], [-1]]
    np.testing.assert_equal(maxima.to_list(), [[5], [np.nan], [-np.inf]])
    assert np.flatnonzero(gradient).tolist() == [70, 250, 300]


def test_large_and_infinite_scores_give_the_right_softmax():
    y = Ragged.from_sequences([[-1e9, -1e9], [-np.inf, 500.0], [-np.inf]])

    def total(values):
        out = ops.pair_reduce(jnp.add, Ragged.from_sequences([[0.0]] * 3), Ragged(values, y.offsets), "logsumexp")
        return out.values.sum(), out

    gradient, out = jax.jit(jax.grad(total, has_aux=True))(y.values)
    assert out.to_list() == [[-1e9], [500], [-np.inf]]
    assert gradient[:5].tolist() == [0.5, 0.5, 0, 1, 0]


def test_the_function_sees_only_real_pairs():
    """Any other pair would give NaN for the gradient of the scale."""
    x, y = Ragged.from_sequences([[5.0], [1.0], [0.0]]), Ragged.from_sequences([[4.0, 1.0], [0.0], []])

    def total(scale):
        reductions = (
            ops.pair_reduce(lambda a, b: scale * jnp.sqrt(a - b) / (a - b), x, y, kind) for kind in ("sum", "max")
        )
        return [out.values.sum() for out in reductions]

    assert_close(jax.jit(jax.jacrev(total))(1.0), [2.5, 2.0])


def test_flags_are_counted_and_members_may_be_integers():
    x = Ragged.from_sequences([[30, 10, 20], [], [7]])
    ranks = jax.jit(lambda x: ops.pair_reduce(lambda a, b: b["value"] < a, x, {"value": x}, "sum"))(x)
    assert ranks.to_list() == [[2, 0, 1], [], [0]] and ranks.dtype == np.int32


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_dot_product_makes_no_array_of_pairs_by_width(dtype):
    """And nothing is as large as the pairs of the batch."""
    x = Ragged.from_offsets(np.ones((2048, 24), dtype), [0, 2048])

    def loss(values):
        return ops.pair_reduce(lambda a, b: (a * b).sum(-1), Ragged(values, x.offsets), x, "logsumexp").values.sum()

    made = (
        out.aval for equation in equations(jax.make_jaxpr(jax.grad(loss))(x.values).jaxpr) for out in equation.outvars
    )
    assert max(like.size for like in made) <= 2 * x.values.size


class Scorer(nn.Module):
    is_called_before: bool

    @nn.compact
    def __call__(self, x):
        dense = nn.Dense(1)
        if self.is_called_before:
            dense(jnp.zeros(4))
        return ops.pair_reduce(lambda a, b: dense(a * b), x, x, "sum")


def test_a_layer_must_have_its_parameters_before():
    x = Ragged.from_offsets(VARIABLES["x"][:5], [0, 2, 5])
    assert jax.eval_shape(Scorer(True).init, jax.random.key(0), x)["params"]["Dense_0"]["kernel"].shape == (4, 1)
    with pytest.raises(ValueError, match="call it once before"):
        jax.eval_shape(Scorer(False).init, jax.random.key(0), x)


def test_a_check_inside_the_function_is_raised():
    def loss(table, ids):
        return ops.sequence_pool(
            ops.pair_reduce(lambda a, b: ops.embedding(a + b, table)[:, 0], ids, ids, "sum"), "sum"
        )

    gradients = fnets.backward(loss)
    assert gradients(VARIABLES["w"], Ragged.from_sequences([[0, 1], [1]])).grads[:, 0].tolist() == [0.5, 1, 1, 0]
    with pytest.raises(ValueError, match="word id 4 .*is outside the table"):
        gradients(VARIABLES["w"], Ragged.from_sequences([[0, 1], [2]]))


@pytest.mark.parametrize(
    ("f", "kind", "options", "message"),
    [
        (jnp.multiply, "mean", {}, "unknown kind 'mean'"),
        (jnp.multiply, "sum", {"return_positions": True}, "only a maximum has a position"),
        ("dot", "sum", {}, "'f' must be a function"),
        (lambda a, b: (a * b).sum(), "sum", {}, "Reduce over the last axis only"),
        (lambda a, b: a @ b.T, "sum", {}, "mixes its rows"),
        (lambda a, b: a - b.mean(), "sum", {}, "mixes its rows"),
        (lambda a, b: jax.nn.softmax(a * b, 0), "sum", {}, "mixes its rows"),
        (lambda a, b: (a, b), "sum", {}, "a row for each pair"),
        (lambda a, b: ops.dropout(a, 0.5, jax.random.key(0)), "sum", {}, "the same for every pair"),
    ],
)
def test_a_mistake_is_named(f, kind, options, message):
    x = Ragged.from_offsets(VARIABLES["x"][:5], [0, 2, 5])
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: ops.pair_reduce(f, x, x, kind, **options))


def test_both_sides_have_as_many_sequences():
    x = Ragged.from_offsets(VARIABLES["x"][:5], [0, 2, 5])
    with pytest.raises(ValueError, match="'y' must have the same sequences as its partner, but has 1 in 1 level"):
        ops.pair_reduce(jnp.multiply, x, x[:1], "sum")
