"""Derivatives forwards, and second derivatives in all four orders of the two modes, through every kernel.

Differences of values in 64 bits are the judge.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, PartitionSpec

import fnets
from fnets import Ragged, ops
from fnets._core import with_derivatives
from tests.ops.cases import SHARED_PARAMS, WIDTH, scan_with_static
from tests.support import assert_close, is_ragged, offsets_of, random_like, stored

STEP = 1e-5


def attend(x, **options):
    return ops.scaled_dot_product_attention(x, x, x, heads=2, **options)


def tags_of(x):
    return ops.sequence_positions(x) % 3


def ctc(p, x):
    tags = tags_of(x)
    return ops.ctc_loss(ops.fc(x, p["w"]), ops.sequence_select(tags, tags > 0))


def tempered(p, x):
    return attend(x, score_mod=lambda s, i, j: jnp.sin(s * p["b"][:2]) + (i - j).astype(s.dtype) / 50, causal=True)


def pairs(p, x):
    def score(a, b):
        return jnp.tanh(a + b) @ p["w"]

    return [ops.pair_reduce(score, x, x, kind) / 20 for kind in ("sum", "logsumexp")]


def vocabulary(p, x):
    logs = ops.token_log_probabilities(x.values, p["table"], tags_of(x).values, x.offsets[0][-1], 16)
    return Ragged(logs, x.offsets)


KERNELS = {
    "attention": lambda p, x: attend(ops.fc(x, p["w"])),
    "attention by position": lambda p, x: attend(x, window=9, position_bias=p["gru"][:, :5], rotary_base=10.0),
    "score_mod": tempered,
    "lstm": lambda p, x: ops.dynamic_lstm(x, p["lstm"], p["b"], peepholes=p["peepholes"]),
    "gru": lambda p, x: ops.dynamic_gru(ops.fc(x, p["to_gru"]), p["gru"], reverse=True),
    "a cell that attends": lambda p, x: scan_with_static(p, x, tags_of(x)),
    "crf": lambda p, x: ops.linear_chain_crf(x, tags_of(x), p["moves"]),
    "ctc": ctc,
    "pools": lambda p, x: (
        ops.sequence_pool(x, "sum"),
        ops.sequence_pool(ops.sequence_conv(x * 2, p["taps"], p["b"]).map(jnp.tanh), "max"),
    ),
    "linear_scan": lambda p, x: ops.linear_scan(ops.fc(x, p["w"]), x, reverse=True),
    "pair_reduce": pairs,
    "the maximum of pairs": lambda p, x: ops.pair_reduce(lambda a, b: (a * b).sum(-1), ops.fc(x, p["w"]), x, "max"),
    "vocabulary": vocabulary,
}


def inner(a, b):
    return sum(jnp.vdot(x, y) for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))


def along(function, direction):
    return lambda point: jax.jvp(function, (point,), (direction,))[1]


def derivatives(loss, point, direction):
    gradient = jax.grad(loss)
    return {
        "value": loss(point),
        "gradient": gradient(point),
        "jvp": along(loss, direction)(point),
        "jvp of grad": along(gradient, direction)(point),
        "grad of grad": jax.grad(lambda point: inner(gradient(point), direction))(point),
        "grad of jvp": jax.grad(along(loss, direction))(point),
        "jvp of jvp": along(along(loss, direction), direction)(point),
    }


def loss_of(kernel, form, offsets):
    def loss(variables):
        params, table = variables
        x = stored(form, table, np.arange(len(table), dtype=np.int32), offsets)
        outputs = jax.tree.leaves(kernel(params, x), is_leaf=is_ragged)
        totals = (ops.sequence_pool(out.map(jnp.sin), "sum") if is_ragged(out) else jnp.sin(out) for out in outputs)
        return sum(total.sum() for total in totals)

    return loss


def in_64_bits(shapes, seed):
    return jax.tree.map(np.float64, random_like(shapes, seed))


def assert_right(run, point, direction):
    """`run(point)` gives `derivatives` along the direction."""
    found = run(point)
    ahead, behind = (run(jax.tree.map(lambda x, d, s=s: x + s * d, point, direction)) for s in (STEP, -STEP))
    slopes = jax.tree.map(lambda a, b: (a - b) / (2 * STEP), ahead, behind)
    assert_close([found["jvp"], inner(found["gradient"], direction)], [slopes["value"]] * 2)
    for name in ("jvp of grad", "grad of grad", "grad of jvp"):
        assert_close(found[name], slopes["gradient"])
    assert_close(found["jvp of jvp"], slopes["jvp"])
    return found


@pytest.mark.thinned("attention-8", "linear_scan")
@pytest.mark.parametrize(("name", "capacity"), [("attention", 8), *((name, 256) for name in KERNELS)])
def test_second_derivatives_are_right_and_stay_in_their_sequence(name, capacity):
    form = "dictionary" if name in ("pools", "attention") and capacity > 8 else "plain"
    point, direction = (in_64_bits((SHARED_PARAMS, (capacity, WIDTH)), seed) for seed in (0, 1))
    layouts = [[3, 0, 4]] if capacity == 8 else [[3, 0, 4], [3, 170, 83]]

    @jax.jit
    def run(offsets, point, direction=direction):
        return derivatives(loss_of(KERNELS[name], form, offsets), point, direction)

    with jax.enable_x64(True):
        for offsets in map(offsets_of, layouts):
            clean = assert_right(functools.partial(run, offsets, direction=direction), point, direction)
            assert np.any(clean["grad of grad"][1][:3])
            # NaN in a token of the last sequence, and then in the direction alone.
            for spoiled in range(2):
                arguments = jax.tree.map(np.copy, [point, direction])
                arguments[spoiled][1][offsets[-1] - 1] = np.nan
                found = run(offsets, *arguments)
                for order in ("jvp of grad", "grad of grad", "grad of jvp"):
                    assert_close(found[order][1][:3], clean[order][1][:3])
                    assert np.isnan(found["value"]) or np.isnan(found[order][1][offsets[-2] :]).any()


def meta_gradient(name, tasks):
    """For the parameters, through a step on each task, which is a table of tokens."""

    def after_a_step(params, table):
        def loss(params):
            return loss_of(KERNELS[name], "plain", offsets_of([3, 4]))((params, table))

        return loss(jax.tree.map(lambda x, d: x - d / 10, params, jax.grad(loss)(params)))

    if tasks.ndim == 2:
        return jax.grad(after_a_step)(SHARED_PARAMS, tasks)
    return jax.grad(lambda params: jax.vmap(after_a_step, (None, 0))(params, tasks).sum())(SHARED_PARAMS)


@pytest.mark.thinned("lstm")
@pytest.mark.parametrize("name", KERNELS)
def test_meta_learning_over_tasks_under_vmap_can_be_traced(name):
    """A gradient that `vmap` leaves without the tasks' axis may have a tangent with it. The next test runs one case."""
    gradients = jax.eval_shape(functools.partial(meta_gradient, name), random_like((2, 8, WIDTH)))
    assert jax.tree.map(np.shape, gradients) == jax.tree.map(np.shape, SHARED_PARAMS)


@pytest.mark.slow
def test_meta_learning_under_vmap_gives_what_each_task_gives_alone():
    tasks = random_like((2, 8, WIDTH))
    run = jax.jit(functools.partial(meta_gradient, "gru"))
    assert_close(run(tasks), jax.tree.map(np.add, *map(run, tasks)), 1e-4)


def test_a_long_alignment_has_a_finite_jvp():
    """The tangents of paths that are still impossible must not grow with every frame."""
    labels = Ragged.from_sequences([np.arange(150) % 3 + 1])
    logits, direction = random_like([(320, 4), (320, 4)])

    @jax.jit
    def both(logits):
        def loss(logits):
            return ops.ctc_loss(Ragged.from_offsets(logits, [0, 320]), labels).sum()

        return along(loss, direction)(logits), inner(jax.grad(loss)(logits), direction)

    assert_close(*both(logits), 1e-3)


def power(x, exponent):
    """A kernel whose loops JAX cannot transpose."""

    def raised(x, exponent):
        return jax.lax.fori_loop(0, exponent, lambda _, total: total * x, jnp.ones_like(x))

    def forward(x, exponent, save):
        return (raised(x, exponent), exponent + 1), raised(x, exponent - 1)

    def backward(operands, result, saved, d_result):
        return operands[1].astype(saved.dtype) * saved * d_result[0], None

    return with_derivatives(forward, backward, x, exponent)[0]


def test_a_kernel_has_derivatives_of_higher_orders_under_vmap_scan_and_checkpoint():
    def forwards(function):
        return along(function, 1.0)

    @jax.jit
    def results(x, exponent):
        def plain(x):
            return power(x, exponent)

        def wrapped(x):
            return jax.lax.scan(lambda x, _: (jax.checkpoint(plain)(x), None), x, length=1)[0]

        thirds = [jax.grad(jax.grad(jax.grad(wrapped))), forwards(jax.grad(forwards(plain)))]
        thirds.append(jax.grad(forwards(jax.grad(plain))))
        hessian = jax.hessian(lambda x: jax.vmap(power, (None, 0))(x, exponent - jnp.arange(2)).sum())
        return [third(x) for third in thirds], jax.jacrev(jax.jacfwd(plain))(x), hessian(jnp.stack([x, 1.0]))

    assert_close(results(2.0, 5), ([240.0] * 3, 160.0, np.diag([160 + 48, 20 + 12])))


def penalised(params, x):
    """For each sequence, the squared norm of its critic's gradient."""

    def critic(x):
        (states, _), _ = ops.dynamic_lstm(attend(x), params["lstm"], params["b"])
        return ops.sequence_pool(states, "sum").sum()

    gradient = jax.grad(critic, allow_int=True)(x)
    return ops.sequence_pool(ops.lod_reset(gradient, x).map(lambda rows: (rows**2).sum(1)), "sum")


def test_a_gradient_without_offsets_names_the_remedy():
    gradient = jax.grad(lambda x: x.values.sum(), allow_int=True)(BATCH)
    _, tangent = jax.jvp(lambda factor: BATCH * factor, (1.0,), (1.0,))
    for use in (lambda: gradient * 2, lambda: gradient.lengths, tangent.to_list):
        with pytest.raises(TypeError, match=r"ops\.lod_reset\(derivative, x\)"):
            use()
    assert_close(ops.lod_reset(tangent, BATCH), BATCH)


PARAMS = {name: SHARED_PARAMS[name] for name in ("lstm", "b")}
BATCH = Ragged.from_sequences([random_like((n, WIDTH), n) for n in (7, 0, 3, 12, 1)])


@pytest.mark.slow
def test_a_gradient_penalty_trains_alike_on_any_number_of_devices():
    gradient = jax.jit(jax.grad(lambda params: penalised(params, BATCH).mean()))(PARAMS)
    trainer = fnets.Trainer(penalised, optax.sgd(1.0), devices=2)
    state, _ = trainer.step(trainer.init(PARAMS), BATCH)
    assert_close(state.params, jax.tree.map(np.subtract, PARAMS, gradient), 1e-4)


def test_a_gradient_penalty_can_be_traced_under_shard_map():
    whole, split = PartitionSpec(), PartitionSpec("devices")
    gradient = jax.grad(lambda params, x: penalised(params, x).sum())
    sharded = jax.shard_map(gradient, mesh=Mesh(jax.devices()[:1], "devices"), in_specs=(whole, split), out_specs=whole)
    assert jax.eval_shape(sharded, PARAMS, BATCH)["lstm"].shape == PARAMS["lstm"].shape


@pytest.mark.slow
def test_a_jvp_is_exported_with_open_sizes(tmp_path):
    def slopes(params, x):
        return along(lambda b: ops.sequence_pool(attend(x + b), "sum"), params["b"])(params["b"])

    fnets.export.save_function(slopes, PARAMS, tmp_path / "f.fnets", inputs={"x": BATCH[:2]})
    assert_close(fnets.export.load_function(tmp_path / "f.fnets")(x=BATCH), jax.jit(slopes)(PARAMS, BATCH))
