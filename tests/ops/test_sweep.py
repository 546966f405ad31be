"""The first promise, for every operator and layer: a sequence's result and gradient are its own.

They depend neither on its batch mates nor on filler, nor on how the batch is stored. The same calls are then exported,
and traced in other dtypes.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

from fnets import Ragged, layers, ops
from fnets._core.storage import dictionary
from fnets.ops._kernels.tuning import tuned_for
from tests.ops.cases import CASES, OPERATORS, VOCABULARY, WIDTH
from tests.support import assert_close, is_ragged, jit, offsets_of, random_like, stored, written_out

pytestmark = pytest.mark.usefixtures("quick_compiles")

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


def own_sum(outputs, slot):
    """A nonlinear sum of the results of one example."""
    total = jnp.float32(0)
    for out in jax.tree.leaves(outputs, is_leaf=is_ragged):
        if jnp.issubdtype(out.dtype, jnp.floating):
            values, (start, end) = rows_of(out, slot)
            row = jax.lax.broadcasted_iota(jnp.int32, values.shape, 0)
            total += jnp.sin(jnp.where((row >= start) & (row < end), values, 0) + 1).sum().astype(jnp.float32)
    return total


def traced(name, form):
    def loss(variables, arrays, slot):
        outputs = call(CASES[name], form, *variables, *arrays)
        return own_sum(outputs, slot), outputs

    return jax.grad(loss, has_aux=True)


@functools.cache
def compiled(name, form):
    return jit(traced(name, form))


def outcome(name, form, examples, slot, table=TABLE):
    """The results of the example in this slot, and the gradients of their sum."""
    arrays = arrange(examples, form, nested=form == "dictionary" and CASES[name].nests)
    (params, table), outputs = jax.device_get(compiled(name, form)((CASES[name].params(), table), arrays, slot))
    parts = (rows_of(out, slot) for out in jax.tree.leaves(outputs, is_leaf=is_ragged))
    return {"results": [values[start:end] for values, (start, end) in parts], "params": params, "table": table}


def company(rng, sequence, slot, words):
    """Mates of up to two sequences each, some empty, around this one."""
    examples = [[rng.choice(words, n).tolist() for n in rng.choice([0, 1, 3, 4], rng.integers(3))] for _ in range(3)]
    examples[rng.integers(3)].append(rng.choice(words, 4).tolist() + list(words[-1:]))
    return [*examples[:slot], [sequence], *examples[slot:]]


def test_the_sweep_leaves_nothing_out():
    assert set(ops.__all__) | set(layers.__all__) <= {name.split()[0] for name in CASES}


@pytest.mark.parametrize("name", CASES)
def test_a_sequence_depends_on_nothing_but_itself(name):
    """Plain batches are flat and have NaN for filler. Dictionary-encoded ones are nested, where the case allows."""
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


READ_THE_FORM = ("dropout", "embedding", "fc", "sequence_conv", "sequence_pool", "sequence_reverse")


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
        _, expected = compiled(name, form)((case.params(), TABLE), arrays, 0)
        found = jit(export.deserialize(exported.serialize()).call)(TABLE, *jax.tree.leaves(arrays))
        assert_close(jax.tree.structure(expected).unflatten(found), expected)
    assert exported.in_avals[1].shape == (tokens,)


@pytest.mark.parametrize(("dtype", "form"), [("bfloat16", "dictionary"), ("float64", "plain")])
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_keep_the_dtype(name, dtype, form):
    variables = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, dtype), (CASES[name].params(), TABLE))
    with jax.enable_x64(dtype == "float64"):
        grads, outputs = jax.eval_shape(traced(name, form), variables, arrange([[[1]]] * 4, form, False), np.int32(0))
    assert {str(leaf.dtype) for leaf in jax.tree.leaves(grads)} == {dtype}
    losses = name in ("cross_entropy", "linear_chain_crf")  # A loss is at least float32.
    floats = {str(out.dtype) for out in jax.tree.leaves(outputs) if jnp.issubdtype(out.dtype, jnp.floating)}
    assert floats <= {"float32" if losses and dtype == "bfloat16" else dtype}


@pytest.mark.parametrize("name", CASES)
def test_a_batch_of_no_sequences_gives_no_rows(name):
    arrays = (TABLE, *arrange([], "plain", False))
    outputs = jax.eval_shape(functools.partial(call, CASES[name], "plain"), CASES[name].params(), *arrays)
    assert {len(out) for out in jax.tree.leaves(outputs, is_leaf=is_ragged)} == {0}
