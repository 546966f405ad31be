import concurrent.futures
import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend

import fnets
from fnets import Ragged
from fnets._core import compiling, refuse
from fnets._engine import FixedBuckets, Predictor, Replicas, Resident, prediction, runner
from fnets._engine.packing import Piece
from fnets.runtime.ragged import offsets_of
from tests.export.specimens import answers, assert_same_answers, built_in, texts


def random_ids(rng, counts, longest, levels=1):
    offsets = [offsets_of(rng.integers(0, longest + 1, counts))]
    for _ in range(1, levels):
        offsets.append(offsets_of(rng.integers(0, 3, offsets[-1][-1])))
    return Ragged(rng.integers(0, 50_000, offsets[-1][-1]).astype(np.int32), tuple(offsets))


def scorer_of(function, places, buckets=FixedBuckets()):  # noqa: B008
    predictor, weights = Predictor(function, places, buckets), Resident(np.int32(1))
    return lambda ids: predictor(weights, (ids,))


def request_shapes(like):
    return {
        shards.padded_sizes[0] for shards in FixedBuckets().every_request(like, Replicas(jax.devices()[:1]), 4096, 4096)
    }


def echo(weights, ids):
    """Cheap to compile, and any slip in cutting or joining shows."""
    refuse(ids.lengths == 777, "sequence {sequence} is unlucky", lambda at: {"sequence": at})
    return {"lengths": ids.lengths + weights, "ids": Ragged(ids.values, ids.offsets)}


@pytest.mark.thinned
@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize("fixed", [FixedBuckets(), FixedBuckets(16), FixedBuckets(None, 50_000)])
def test_input_of_any_size_is_split_and_comes_back_in_order(levels, fixed):
    scorer, rng = scorer_of(echo, jax.devices()[:1], fixed), np.random.default_rng(0)
    for count, longest in [(1, 0), (10, 6), (300, 100), (5000, 2), (5000, 0), (2000, 300), (12, 45_000)]:
        ids = random_ids(rng, count, longest, levels)
        result = scorer(ids)
        np.testing.assert_array_equal(result["lengths"], ids.lengths + 1)
        np.testing.assert_array_equal(result["ids"].values[: len(ids.values)], ids.values)
        for found, expected in zip(result["ids"].offsets, ids.offsets, strict=True):
            np.testing.assert_array_equal(found[: len(expected)], expected)


def test_a_small_vocabulary_is_its_own_dictionary_and_a_negative_id_is_still_seen():
    values = np.random.default_rng(0).integers(0, 50, 600, np.int32) * 2
    ids = Ragged(values, (offsets_of(np.array([300, 300])),))
    chunk = Piece.cut(ids, range(1, 2), 128)
    assert chunk.distinct.tolist() == list(range(99)) and (chunk.values == values[300:]).all()
    values[400] = -1
    chunk = Piece.cut(ids, range(1, 2), 128)
    assert (chunk.distinct[chunk.values] == values[300:]).all()


def test_a_failed_check_in_bulk_names_the_sequence_in_the_whole_input():
    lengths = np.full(3000, 100)
    lengths[2345] = 777
    with pytest.raises(ValueError, match="sequence 2345 is unlucky"):
        scorer_of(echo, jax.devices())(Ragged(np.zeros(lengths.sum(), np.int32), (offsets_of(lengths),)))


@pytest.mark.parametrize("levels", [1, 2])
def test_every_request_has_one_of_eight_shapes(levels):
    rng, shapes = np.random.default_rng(0), set()
    for _ in range(500):
        count = int(4096 ** rng.random())
        ids = random_ids(rng, count, int(min(60_000 / count, 3500) ** rng.random()), levels)
        rounds = FixedBuckets().plan([ids], 1)
        assert [number for (chunk,), _ in rounds for number in chunk] == list(range(count))
        shapes |= {room for _, room in rounds}
    assert shapes == request_shapes(ids) and len(shapes) == 8


def test_a_request_with_a_chunk_for_each_device_is_shared_evenly():
    ids = Ragged(np.zeros(17_000, np.int32), (offsets_of(np.full(170, 100)),))  # Four full chunks and a little.
    rounds = FixedBuckets().plan([ids], 2)
    assert [list(map(len, chunks)) for chunks, _ in rounds] == [[29, 29], [29, 29], [29, 25]]
    assert {room for _, room in rounds} < request_shapes(ids)
    assert all(len(chunks) == 1 for chunks, _ in FixedBuckets().plan([ids], 8))


def test_more_devices_do_not_hold_more_tokens_at_once():
    ids = Ragged(np.zeros(2_000_000, np.int32), (offsets_of(np.full(10_000, 200)),))
    assert [FixedBuckets().plan([ids], devices)[0][1].rows for devices in (1, 4, 16)] == [65_536, 65_536, 16_384]


@pytest.mark.slow
def test_after_warming_up_no_request_compiles_and_bulk_on_all_devices_agrees(bow, saved, compilations):
    loaded, given = fnets.load(saved), texts([4096, 0, 1, 200, 65, 1000])
    expected = bow.probabilities(given)
    loaded.warm_up()
    compilations.clear()
    for which in ([0], [1], [3], [5], [1, 2], [2, 4], [3, 4, 1], [1] * 3000, [0, 1, 2, 3, 4, 5] * 10):
        np.testing.assert_allclose(loaded.probabilities([given[n] for n in which]), expected[which], atol=1e-6)
    assert not compilations
    np.testing.assert_allclose(loaded.probabilities(given * 60), np.tile(expected, (60, 1)), atol=1e-6)
    assert len(compilations) == 1
    assert tuple(jax.devices()) in loaded.backend.weights._copies


def test_threads_share_a_cold_model_and_each_shape_is_compiled_once(bow, saved, compilations):
    given = texts([3, 100, 9, 0, 120, 30, 7, 200])
    expected, loaded, start = bow.probabilities(given), fnets.load(saved), threading.Barrier(8)
    compilations.clear()

    def serve(number):
        start.wait()
        return [loaded.probabilities([given[(number + turn) % 8]])[0] for turn in range(40)]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for number, rows in enumerate(pool.map(serve, range(8))):
            np.testing.assert_allclose(rows, expected[(number + np.arange(40)) % 8], atol=1e-6)
    assert len(compilations) == 2


@pytest.mark.slow
def test_programs_beyond_the_bound_are_freed(monkeypatch):
    monkeypatch.setattr(prediction, "MOST_PREDICTION_SHAPES", 2)
    monkeypatch.setattr(compiling, "_MOST_KEPT", 1)
    compiling.forget_compilations()
    gc.collect()
    gc.freeze()  # Or each collection would walk through all that earlier tests have left.
    scorer, counts = scorer_of(lambda _, ids: jnp.diff(ids.offsets[0]), jax.devices()[:1]), []
    for length in (1, 100, 1000, 4000, 8000, 16_000):
        assert scorer(Ragged(np.zeros(length, np.int32), (offsets_of(np.array([length])),))) == [length]
        gc.collect()
        counts.append(len(get_backend().live_executables()))
    assert counts[0] + 1 == counts[1] == counts[-1]


@pytest.mark.parametrize("devices", [1, 2, 4])
@pytest.mark.parametrize(
    "fixed", [FixedBuckets(), FixedBuckets(is_large=True), FixedBuckets(16, is_large=True), FixedBuckets(None, 5000)]
)
def test_warming_up_covers_every_request_within_its_limits(fixed, devices):
    rng, replicas = np.random.default_rng(0), Replicas(jax.devices()[:devices])
    for _ in range(40):
        examples, tokens = int(4096 ** rng.random()), int(5000 ** rng.random())
        like = random_ids(rng, 1, 1)
        warmed = fixed.every_request(like, replicas, examples, tokens)
        shapes = {(len(shards.positions), shards.padded_sizes[0]) for shards in warmed}
        for count in (1, examples, *rng.integers(1, examples + 1, 4)):
            longest = min(tokens, 65_536 // count)
            full = Ragged(np.zeros(count * longest, np.int32), (offsets_of(np.full(count, longest)),))
            for ids in (full, random_ids(rng, count, longest), random_ids(rng, count, 0)):
                assert {(len(chunks), size) for chunks, size in fixed.plan([ids], devices)} <= shapes


def test_a_large_model_has_short_shapes_and_no_more_shapes_in_all():
    def capacities(buckets, *limits):
        warmed = buckets.every_request(Ragged.from_sequences([[1]]), Replicas(jax.devices()[:2]), *limits)
        return [shards.padded_sizes[0].rows for shards in warmed]

    large = FixedBuckets(is_large=True)
    assert capacities(large, 1, 28) == [13, 28]
    assert capacities(large._replace(least_tokens=64), 1, 28) == capacities(FixedBuckets(), 1, 28) == [64]
    assert len(capacities(large, 4096, 4096)) == len(capacities(FixedBuckets(), 4096, 4096)) == 9


def test_the_devices_share_a_large_model_s_request_sooner():
    ids = Ragged(np.zeros(3000, np.int32), (offsets_of(np.full(50, 60)),))
    ((chunks, size),) = FixedBuckets(is_large=True).plan([ids], 2)
    assert (list(map(len, chunks)), size.rows) == ([25, 25], 2048)
    assert [list(map(len, chunks)) for chunks, _ in FixedBuckets().plan([ids], 2)] == [[50]]


@pytest.mark.slow
def test_a_large_model_s_artifact_answers_short_texts_in_short_shapes(monkeypatch, tmp_path, compilations):
    model, given = built_in("Encoder"), texts([0, 13, 14, 28, 29, 70])
    expected = model.probabilities(given)
    fnets.save(model, tmp_path / "small.fnets", platforms=["cpu"])
    monkeypatch.setattr(runner, "_FEW_WEIGHTS", 0)
    fnets.save(built_in("Encoder"), tmp_path / "large.fnets", platforms=["cpu"])
    for name, shapes in (("large", 2), ("small", 1)):  # The second takes only 64 tokens or more, as in format 2.
        loaded = fnets.load(tmp_path / f"{name}.fnets")
        loaded.backend.predictor()
        compilations.clear()
        loaded.warm_up(1, tokens=28)
        found = [loaded.probabilities([text])[0] for text in given[:4]]
        assert len(compilations) == shapes
        found += [loaded.probabilities([text])[0] for text in given[4:]]
        np.testing.assert_allclose(found, expected, atol=2e-6)


@pytest.mark.parametrize(
    ("limits", "message"),
    [((0,), "'examples'"), ((1, "9"), "'tokens'"), ((5000,), "up to 4,096 examples"), ((1, 10**6), "65,536 tokens")],
)
def test_limits_of_warming_up_that_no_request_has_are_refused(bow, limits, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bow.warm_up(*limits)


def test_a_cpu_device_uses_the_weights_where_the_model_holds_them(bow, saved):
    for model in (bow, fnets.load(saved)):
        on_device = model.backend.weights.on(Replicas(jax.devices()[:1]))["params"]
        addresses = [x.unsafe_buffer_pointer() for x in jax.tree.leaves(on_device)]
        assert addresses == [x.ctypes.data for x in jax.tree.leaves(model.params)]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Seq2Seq", "Tagger", "TCN"])
def test_searches_recurrences_and_convolutions_export_for_short_shapes(monkeypatch, tmp_path, name):
    given = texts([5])
    expected = answers(built_in(name), given)
    monkeypatch.setattr(runner, "_FEW_WEIGHTS", 0)
    fnets.save(built_in(name), tmp_path / "large.fnets", platforms=["cpu"])
    assert_same_answers(answers(fnets.load(tmp_path / "large.fnets"), given), expected)
