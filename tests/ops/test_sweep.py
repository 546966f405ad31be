"""The first promise, for every operator and layer: a sequence's result and gradient are its own.

They depend neither on its batch mates nor on padding, nor on how the batch is stored. The same calls are then exported,
traced in other dtypes, and put through JAX's transformations.
"""

import functools
import itertools
import operator
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax
from jax.sharding import Mesh, PartitionSpec

from fnets import Ragged, layers, ops
from fnets._core import is_dictionary, run_checked, store_of
from fnets._core.storage import Lookups, dictionary
from fnets._core.tracing import equations
from fnets.ops._kernels.tuning import tuned_for
from tests.ops.cases import CASES, OPERATORS, SHARED_PARAMS, VOCABULARY, WIDTH, unit
from tests.support import assert_close, is_ragged, offsets_of, random_like, stored, written_out

# `make test` leaves out the layers, which are made of operators, and the searches, which are slow to compile.
QUICK_CASES = [name for name in OPERATORS if "search" not in name]
CAPACITY, INNER_CAPACITY = 40, 8
TABLE = random_like((VOCABULARY, WIDTH), seed=1, scale=1)
SEQUENCES = [[], [3], [5, 0, 2, 0, 1], [4, 1, 1, 2, 5, 0, 3, 4, 4, 2, 1]]  # They use the first half of the table.


def arrange(examples, form, nested):
    """Arrays of fixed shapes for four examples, each a list of sequences. Without nesting, each keeps its last."""
    sequences = [s for example in examples for s in example] if nested else [(e or [[]])[-1] for e in examples]
    flat, offsets = np.array([i for s in sequences for i in s], np.int32), offsets_of(map(len, sequences))
    if nested:
        levels = offsets_of(map(len, examples)), np.pad(offsets, (0, INNER_CAPACITY + 1 - len(offsets)), "edge")
    else:
        levels = (offsets,)
    index = np.concatenate([flat, np.arange(CAPACITY - len(flat), dtype=np.int32) % 7])
    if form == "plain":
        return index, np.pad(flat, (0, CAPACITY - len(flat)), constant_values=10**6 + 1), levels
    distinct, places = np.unique(flat, return_inverse=True)
    distinct = np.pad(distinct, (0, VOCABULARY - len(distinct)), constant_values=distinct[0] if len(flat) else 0)
    return index, dictionary(distinct, np.pad(places.astype(np.int32), (0, CAPACITY - len(flat)))), levels


def call(case, form, params, table, index, ids, levels):
    with tuned_for("cpu" if case in OPERATORS.values() else "gpu"):  # Between them, both settings are swept.
        return written_out(case.function(params, stored(form, table, index, *levels), Ragged(ids, levels)))


def rows_of(out, slot):
    bounds = np.array([0, 1], np.int32) + slot
    for offsets in out.offsets if is_ragged(out) else ():
        bounds = offsets[bounds]
    return out.values if is_ragged(out) else out, bounds


def own_sum(outputs, slot, poison=0.0):
    """A nonlinear sum of the results of one example. All other rows, padding too, get `poison` as their cotangent."""
    total = jnp.float32(0)
    for out in jax.tree.leaves(outputs, is_leaf=is_ragged):
        if jnp.issubdtype(out.dtype, jnp.floating):
            values, (start, end) = rows_of(out, slot)
            row = jax.lax.broadcasted_iota(jnp.int32, values.shape, 0)
            own, values = (row >= start) & (row < end), values.astype(jnp.float32)
            total += (jnp.sin(jnp.where(own, values, 0) + 1) + jnp.where(own, 0, values) * poison).sum()
    return total


def traced(name, form):
    def loss(variables, arrays, slot, poison=0.0):
        outputs = call(CASES[name], form, *variables, *arrays)
        return own_sum(outputs, slot, poison), outputs

    return jax.grad(loss, has_aux=True)


@functools.cache
def compiled(name, form):
    return jax.jit(traced(name, form))


def outcome(name, form, examples, slot, table=TABLE, poison=0.0):
    """The results of the example in this slot, and the gradients of their sum."""
    arrays = arrange(examples, form, nested=form == "dictionary" and CASES[name].nests)
    variables = CASES[name].params(), table
    (params, table), outputs = jax.device_get(compiled(name, form)(variables, arrays, slot, poison))
    parts = (rows_of(out, slot) for out in jax.tree.leaves(outputs, is_leaf=is_ragged))
    return {"results": [values[start:end] for values, (start, end) in parts], "params": params, "table": table}


def company(rng, sequence, slot, words):
    """Mates of up to two sequences each, some empty, around this one."""
    examples = [[rng.choice(words, n).tolist() for n in rng.choice([0, 1, 3, 4], rng.integers(3))] for _ in range(3)]
    examples[rng.integers(3)].append(rng.choice(words, 4).tolist() + list(words[-1:]))
    return [*examples[:slot], [sequence], *examples[slot:]]


def test_the_sweep_leaves_nothing_out():
    assert set(ops.__all__) | set(layers.__all__) <= {word for name in CASES for word in name.split()}


@pytest.mark.thinned(*QUICK_CASES)
@pytest.mark.parametrize("name", CASES)
def test_a_sequence_depends_on_nothing_but_itself(name):
    """Plain batches are flat and have NaN for padding. Dictionary-encoded ones are nested, where the case allows."""
    rng, spoiled = np.random.default_rng(0), TABLE.copy()
    spoiled[-1] = np.nan
    for sequence in SEQUENCES:
        alone = outcome(name, "plain", [[sequence], [], [], []], 0)
        for form in ("plain", "dictionary"):
            assert_close(outcome(name, form, [[], [], [sequence], []], 2), alone)
            for slot in range(4):
                assert_close(outcome(name, form, company(rng, sequence, slot, range(VOCABULARY)), slot), alone)
                # Beside NaN the shared parameters' gradients are lost, but not what is the sequence's own.
                beside = outcome(name, form, company(rng, sequence, slot, range(6, VOCABULARY)), slot, spoiled)
                assert_close((beside["results"], beside["table"][:6]), (alone["results"], alone["table"][:6]))
    assert any(np.any(result) for result in alone["results"])


@pytest.mark.thinned(*QUICK_CASES)
@pytest.mark.parametrize("name", CASES)
def test_a_cotangent_that_is_not_finite_stays_in_its_sequence(name):
    rng = np.random.default_rng(0)
    for sequence, form, slot in itertools.product(SEQUENCES[1:], ("plain", "dictionary"), range(4)):
        examples = company(rng, sequence, slot, range(6, VOCABULARY))
        expected = outcome(name, form, examples, slot)["table"][:6]
        for poison in (np.nan, np.inf):
            assert_close(outcome(name, form, examples, slot, poison=poison)["table"][:6], expected)


def test_attention_passes_a_nan_cotangent_on_to_the_values_of_its_own_sequence():
    x = Ragged.from_offsets(TABLE[:8], [0, 3, 8])

    def gradient(cotangent):
        _, pull = jax.vjp(lambda v: ops.scaled_dot_product_attention(x, x, Ragged(v, x.offsets)).values, x.values)
        return pull(cotangent)[0]

    found = jax.jit(gradient)(jnp.ones((8, WIDTH)).at[1, 2].set(jnp.nan))
    assert np.isnan(found[:, 2]).tolist() == [True] * 3 + [False] * 5


LOG_PROBABILITIES = (
    "crf_marginals",
    "cross_entropy",
    "linear_chain_crf",
    "ctc_loss",
    "beam_search",
    "greedy_search",
)  # At least float32.
READ_THE_FORM = ("dropout", "embedding", "fc", "sequence_conv", "sequence_pool", "sequence_reverse")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"), [*((name, "dictionary") for name in CASES), *((name, "plain") for name in READ_THE_FORM)]
)
def test_export_with_symbolic_sizes(name, form):
    case = CASES[name]
    nested = form == "dictionary" and case.nests
    arrays = arrange([[[7, 8], []], [SEQUENCES[3]], [[]], [[9], SEQUENCES[2]]], form, nested)
    tokens, sequences, inner, rows, words = export.symbolic_shape("tokens, sequences, inner, rows, words")

    def integers(size):
        return jax.ShapeDtypeStruct((size,), jnp.int32)

    like = (
        jax.ShapeDtypeStruct((rows, WIDTH), jnp.float32),
        integers(tokens),
        integers(tokens) if form == "plain" else dictionary(integers(words), integers(tokens)),
        (integers(sequences + 1), integers(inner + 1))[: 1 + nested],
    )
    tree = jax.tree.structure(like)
    function = jax.jit(lambda *flat: jax.tree.leaves(call(case, form, case.params(), *tree.unflatten(flat))))
    exported = export.export(function, platforms=("cpu", "cuda"))(*jax.tree.leaves(like))
    if name in OPERATORS:  # Layers are made of these, so running them too would only cost time.
        _, expected = compiled(name, form)((case.params(), TABLE), arrays, 0, 0.0)
        found = jax.jit(export.deserialize(exported.serialize()).call)(TABLE, *jax.tree.leaves(arrays))
        assert_close(jax.tree.structure(expected).unflatten(found), expected)
    assert exported.in_avals[1].shape == (tokens,)


@pytest.mark.thinned("sequence_", "fc", "embedding", "layer_norm")
@pytest.mark.parametrize(("dtype", "form"), [("bfloat16", "dictionary"), ("float64", "plain")])
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_keep_the_dtype(name, dtype, form):
    variables = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), (CASES[name].params(), TABLE))
    with jax.enable_x64(dtype == "float64"):
        grads, outputs = jax.eval_shape(traced(name, form), variables, arrange([[[1]]] * 4, form, False), np.int32(0))
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(grads)} == {dtype}
    losses = name.startswith(LOG_PROBABILITIES)
    floats = {str(out.dtype) for out in jax.tree.leaves(outputs) if jnp.issubdtype(out.dtype, jnp.floating)}
    assert floats <= {"float32" if losses and dtype == "bfloat16" else dtype}


@pytest.mark.parametrize("name", CASES)
def test_a_batch_of_no_sequences_gives_no_rows(name):
    arrays = (TABLE, *arrange([], "plain", False))
    outputs = jax.eval_shape(functools.partial(call, CASES[name], "plain"), CASES[name].params(), *arrays)
    assert {len(out) for out in jax.tree.leaves(outputs, is_leaf=is_ragged)} == {0}


@pytest.mark.thinned("float16-bfloat16")
@pytest.mark.parametrize(("inputs", "params"), [("float16", "bfloat16"), ("bfloat16", "float32")])
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith(("Ragged.map", "sequence_scan"))])
def test_mixed_floats_are_promoted_as_by_jax(name, inputs, params):
    """The cases left out do arithmetic of their own, which strict promotion refuses."""
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, params), CASES[name].params())
    arrays = jax.ShapeDtypeStruct(TABLE.shape, inputs), *arrange([[[1]]] * 4, "dictionary", False)
    program = jax.make_jaxpr(functools.partial(call, CASES[name], "dictionary"))(params, *arrays)
    read = {id(variable) for equation in program.eqns for variable in equation.invars}
    *own, table = (id(variable) in read for variable in program.jaxpr.invars[: len(jax.tree.leaves(params)) + 1])
    floats = {str(out.dtype) for out in program.out_avals if jnp.issubdtype(out.dtype, jnp.floating)}
    if any(own) and table:
        assert floats <= {"float32"}
    elif table and not name.startswith(LOG_PROBABILITIES):
        assert floats <= {inputs}


def test_neither_of_two_short_floats_is_cast_to_the_other():
    large, precise = jnp.full((1, 1), 2.0**17, jnp.bfloat16), jnp.full((1, 1), 1 + 2.0**-10, jnp.float16)

    def products(x, w):
        x = Ragged.from_offsets(x, [0, 1])
        return ops.fc(x, w), ops.sequence_conv(x, w), ops.fc([x, x], [w, w.astype(jnp.float32)]) / 2

    for pair in ((large, precise), (precise, large)):
        assert [out.to_list() for out in jax.jit(products)(*pair)] == [[[[2**17 + 2**7]]]] * 3


def test_a_bias_and_each_input_of_attention_take_part_in_promotion():
    x, w, b = Ragged.from_sequences([np.ones((2, 4), np.float16)]), np.ones((4, 4), np.float16), np.ones(4, np.float32)
    other = Ragged(x.values.astype(jnp.bfloat16), x.offsets)

    def results():
        attended = [ops.scaled_dot_product_attention(*three) for three in set(itertools.permutations([x, x, other]))]
        return ops.fc(x, w, b), ops.sequence_conv(x, w, b), ops.dynamic_lstm(x, w[:1], b)[0][0], *attended

    assert {str(out.dtype) for out in jax.eval_shape(results)} == {"float32"}


# The stored forms.


@pytest.mark.parametrize("name", CASES)
def test_nothing_flattens_a_ragged_in_a_compressed_form(name, monkeypatch):
    params, flatten = CASES[name].params(), Ragged.tree_flatten

    def watched(x):
        assert not isinstance(store_of(x), Lookups)
        return flatten(x)

    monkeypatch.setattr(Ragged, "tree_flatten", watched)
    arrays = arrange([[[1]]] * 4, "dictionary", False)
    jax.eval_shape(functools.partial(call, CASES[name], "dictionary"), params, TABLE, *arrays)


ON_DISTINCT_WORDS = {
    "Conv": lambda x: ops.sequence_pool(layers.Conv(6, 3, jnp.tanh)(layers.Dense(5, jnp.tanh)(x)), "max"),
    "LayerNorm": lambda x: ops.sequence_pool(layers.LayerNorm()(x), "average"),
    "slice": lambda x: ops.sequence_pool(layers.Dense(5)(ops.sequence_slice(ops.sequence_reverse(x), 0, 1)), "sum"),
    "LSTM": lambda x: layers.LSTM(3)(x, return_state=True)[1][0],
    "GRU": lambda x: layers.GRU(3, reverse=True)(x, return_state=True)[1],
}


@pytest.mark.parametrize("name", ON_DISTINCT_WORDS)
def test_a_net_on_distinct_words_makes_no_array_of_tokens_by_width(name):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, words):
            return ON_DISTINCT_WORDS[name](layers.Embedding(VOCABULARY, 7)(words)).sum()

    def shapes(form):
        _, ids, levels = arrange([[[1]]] * 4, form, False)
        params = jax.eval_shape(lambda: Net().init(jax.random.key(0), Ragged(ids, levels)))
        program = jax.make_jaxpr(jax.grad(lambda params: Net().apply(params, Ragged(ids, levels))))(params)
        made = (out.aval for equation in equations(program.jaxpr) for out in equation.outvars)
        return {
            x.shape for x in made if jnp.issubdtype(x.dtype, jnp.floating) and x.ndim > 1 and x.shape[0] == CAPACITY
        }

    assert shapes("plain") and not shapes("dictionary")


DROPPING = {
    "slice": lambda x, ids: ops.sequence_slice(x, 0, x.lengths // 2),
    "select": lambda x, ids: ops.sequence_select(x, ids != 3),
    "expand": lambda x, ids: ops.sequence_expand(x, Ragged.from_sequences([[], [0, 0]]), max_tokens=8),
    "dropout": lambda x, ids: ops.dropout(x, 0.999, jax.random.key(0), whole_tokens=True),
}


@pytest.mark.parametrize("name", DROPPING)
def test_a_nan_word_that_was_dropped_reaches_no_gradient(name):
    ids, table = Ragged.from_sequences([[1, 3], [2, 1]]), TABLE.copy()
    table[3] = np.nan

    def loss(w, form):
        kept = DROPPING[name](stored(form, table, ids.values, *ids.offsets), ids)
        assert is_dictionary(kept) == (form == "dictionary")
        return jnp.sin(ops.fc(kept, w).values).sum()

    assert_close(*jax.jit(lambda w: [jax.grad(loss)(w, form) for form in ("dictionary", "plain")])(SHARED_PARAMS["w"]))


def test_a_batch_of_no_tokens_reads_no_row_of_its_table():
    _, ids, levels = arrange([[]] * 4, "dictionary", False)
    gradient = jax.grad(lambda w: ops.fc(ops.embedding(Ragged(ids, levels), TABLE * np.nan), w).values.sum())
    assert not jax.jit(gradient)(SHARED_PARAMS["w"]).any()


# Under JAX's transformations.


class Scanned(nn.Module):
    step: Callable

    @nn.compact
    def __call__(self, x):
        return nn.scan(lambda _, x, __: (self.step(x), None), length=2)(self, x, None)[0]


TWICE = {
    "scan": lambda step, x: lax.scan(lambda x, _: (step(x), None), x, length=2)[0],
    "fori_loop": lambda step, x: lax.fori_loop(0, 2, lambda _, x: step(x), x),
    "while_loop": lambda step, x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, step(s[1])), (0, x))[1],
    "cond": lambda step, x: lax.cond(x.lengths.sum() > 0, step, lambda x: x, step(x)),
    "nn.scan": lambda step, x: Scanned(step).apply({}, x),
    "checkpoint": lambda step, x: jax.checkpoint(step)(jax.checkpoint(step)(x)),
}


def in_form(form, table, index, levels):
    """A "lookups" is what a convolution gives: a sum of several tables, here with an activation pending."""
    if form == "lookups":
        return ops.sequence_conv(stored("dictionary", table, index, *levels), SHARED_PARAMS["taps"]).map(jnp.tanh)
    return stored(form, table, index, *levels)


@pytest.mark.parametrize("form", ["plain", "dictionary", "lookups"])
def test_a_ragged_in_each_form_is_a_carry_and_a_pytree(form):
    index, _, levels = arrange([[s] for s in SEQUENCES], "plain", False)

    def results(table):
        x = in_form(form, table, index, levels)
        step = functools.partial(ops.fc, w=SHARED_PARAMS["w"])
        squared = jax.tree.map(lambda a: a * a if jnp.issubdtype(a.dtype, jnp.floating) else a, x)
        return [(twice(step, x), step(step(x))) for twice in TWICE.values()] + [(squared, x.map(jnp.square))]

    for found, expected in jax.jit(results)(TABLE):
        assert_close(found, expected)


@pytest.mark.parametrize("name", CASES)
def test_what_each_case_gives_passes_through_control_flow(name):
    def run(params, table, index, ids, levels):
        out = CASES[name].function(params, stored("dictionary", table, index, *levels), Ragged(ids, levels))
        return out, lax.scan(lambda out, _: (lax.cond(True, written_out, lambda out: out, out), None), out, length=2)[0]

    before, after = jax.eval_shape(run, CASES[name].params(), TABLE, *arrange([[[1]]] * 4, "dictionary", False))
    assert jax.tree.structure(before) == jax.tree.structure(after)


KERNELS = ["dynamic_lstm", "multi_head_attention", "sequence_pool", "sequence_scan"]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["scan", "cond", "checkpoint"])
@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_gives_the_same_inside_control_flow(name, how):
    index, ids, levels = arrays = arrange([[s] for s in SEQUENCES], "dictionary", CASES[name].nests)

    def loss(variables):
        def run(inputs):
            return CASES[name].function(variables[0], *inputs)

        inputs = stored("dictionary", variables[1], index, *levels), Ragged(ids, levels)
        if how == "scan":
            outputs = jax.tree.map(lambda x: x[0], lax.scan(lambda x, _: (x, run(x)), inputs, length=1)[1])
        else:
            outputs = (
                lax.cond(variables[1][0, 0] > 0, run, run, inputs) if how == "cond" else jax.checkpoint(run)(inputs)
            )
        return own_sum(outputs, 3), outputs

    variables = CASES[name].params(), TABLE
    assert_close(
        jax.jit(jax.grad(loss, has_aux=True))(variables), compiled(name, "dictionary")(variables, arrays, 3, 0.0)
    )


def on_each_device(name, form, split=(False, True)):
    """`traced` under `shard_map`. `split` says whether the variables, and the batch, differ between the devices."""

    def run(*arguments):
        own = [
            jax.tree.map(lambda x: x[0], tree) if flag else tree for tree, flag in zip(arguments, split, strict=True)
        ]
        grads, outputs = traced(name, form)(*own, 1)
        return jax.tree.map(lambda x: x[None], (grads, outputs))

    specs = tuple(PartitionSpec("devices") if flag else PartitionSpec() for flag in split)
    return jax.shard_map(
        run, mesh=Mesh(jax.devices()[:3], "devices"), in_specs=specs, out_specs=PartitionSpec("devices")
    )


def stacked(trees):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)


def shards(name, form):
    """Three batches whose loops run for different numbers of steps. The last has no token."""
    long, nested = [[SEQUENCES[3]], [SEQUENCES[3]], [SEQUENCES[3]], [SEQUENCES[2]]], form == "dictionary"
    return [arrange(batch, form, nested and CASES[name].nests) for batch in (long, [[], [[7, 2]], [], []], [[]] * 4)]


@pytest.mark.thinned("dynamic_lstm-plain", "multi_head_attention-plain")
@pytest.mark.parametrize(("form", "split"), [("plain", (False, True)), ("dictionary", (True, False))])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_can_be_traced_under_shard_map(name, form, split):
    """The next test runs the usual case, in which dictionary-encoded batches differ between the devices."""
    trees = (CASES[name].params(), TABLE), shards(name, form)[0]
    arguments = [stacked([tree] * 3) if flag else tree for tree, flag in zip(trees, split, strict=True)]
    grads, _ = jax.eval_shape(on_each_device(name, form, split), *arguments)
    assert grads[1].shape == (3, *TABLE.shape)


@pytest.mark.thinned("dynamic_lstm", "sequence_softmax")
@pytest.mark.parametrize("name", CASES)
def test_devices_with_different_lengths_give_what_each_gives_alone(name):
    variables, batches = (CASES[name].params(), TABLE), shards(name, "dictionary")
    alone = [jax.device_get(compiled(name, "dictionary")(variables, batch, 1, 0.0)) for batch in batches]
    total = jax.tree.map(lambda *parts: sum(parts), *(grads for grads, _ in alone))
    found = jax.device_get(jax.jit(on_each_device(name, "dictionary"))(variables, stacked(batches)))
    for device, (_, outputs) in enumerate(alone):
        assert_close(jax.tree.map(operator.itemgetter(device), found), (total, outputs))


def under_vmap(name, how):
    """The summed gradients and the results of three batches, and the table of the checks, as the engine gathers it."""

    def each(variables, batches):
        def one(variables, arrays):
            outputs = call(CASES[name], "dictionary", *variables, *arrays)
            return own_sum(outputs, 1), outputs

        if how == "vmap of grad":
            grads, outputs = jax.vmap(jax.grad(one, has_aux=True), (None, 0))(variables, batches)
            return jax.tree.map(lambda x: x.sum(0), grads), outputs

        def total(variables):
            losses, outputs = jax.vmap(one, (None, 0))(variables, batches)
            return losses.sum(), outputs

        return jax.grad(total, has_aux=True)(variables)

    def checked(*arguments):
        result, checks, _ = run_checked(lambda: each(*arguments))
        return result, checks.table

    return checked


@pytest.mark.thinned("embedding-grad", "sequence_pool-grad", "sequence_slice-grad")
@pytest.mark.parametrize(
    ("name", "how"),
    [
        *((name, "grad of vmap") for name in OPERATORS),
        *((name, "vmap of grad") for name in KERNELS),
    ],
)
def test_the_users_vmap_and_grad_give_what_each_batch_gives_alone(name, how):
    variables, batches = (CASES[name].params(), TABLE), shards(name, "dictionary")
    alone = [jax.device_get(compiled(name, "dictionary")(variables, batch, 1, 0.0)) for batch in batches]
    (grads, outputs), checks = jax.device_get(jax.jit(under_vmap(name, how))(variables, stacked(batches)))
    assert not checks[:, 0].any()
    assert_close(grads, jax.tree.map(lambda *parts: sum(parts), *(grads for grads, _ in alone)))
    for number, (_, expected) in enumerate(alone):
        assert_close(jax.tree.map(operator.itemgetter(number), outputs), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_an_ensemble_under_vmap_gives_what_each_member_gives_alone(name):
    batch = shards(name, "dictionary")[0]
    members = [jax.tree.map(lambda x, scale=scale: x * scale, (CASES[name].params(), TABLE)) for scale in (1, 0.5)]
    found = jax.jit(jax.vmap(traced(name, "dictionary"), (0, None, None)))(stacked(members), batch, 1)
    for number, member in enumerate(members):
        expected = compiled(name, "dictionary")(member, batch, 1, 0.0)
        assert_close(jax.tree.map(operator.itemgetter(number), jax.device_get(found)), expected)


def test_a_device_with_no_token_spoils_no_shared_parameter_of_a_cell():
    """The cell has no gradient at zero, and the first device runs three chunks of steps."""

    def loss(w, values, offsets):
        x = Ragged(values, (offsets,))
        return ops.sequence_scan(lambda h, token: (unit((h + token) @ w), ()), jnp.zeros((1, WIDTH)), x)[1].sum()

    w, values, offsets = SHARED_PARAMS["w"], random_like((80, WIDTH)), np.array([0, 40, 0, 0], np.int32)
    whole, split, mesh = PartitionSpec(), PartitionSpec("devices"), Mesh(jax.devices()[:2], "devices")
    sharded = jax.shard_map(jax.grad(loss), mesh=mesh, in_specs=(whole, split, split), out_specs=whole)
    assert_close(jax.jit(sharded)(w, values, offsets), jax.jit(jax.grad(loss))(w, values[:40], offsets[:2]), 1e-4)


def test_ngrams_are_found_under_shard_map():
    ids, offsets = np.array([1, 1, 2, 1, 3, 3, 3, 0], np.int32), np.array([0, 4, 0, 2], np.int32)
    find, split = (
        functools.partial(ops.ngram_rows, table=None, orders=2, size=64, tuning=ops.current_tuning()),
        PartitionSpec("devices"),
    )
    found = jax.jit(jax.shard_map(find, mesh=Mesh(jax.devices()[:2], "devices"), in_specs=split, out_specs=split))(
        ids, offsets
    )
    assert_close(found[0], np.concatenate([find(ids[:4], offsets[:2])[0], find(ids[4:], offsets[2:])[0]]))
