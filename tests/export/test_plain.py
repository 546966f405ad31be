"""The folder that `fnets stablehlo` writes."""

import functools
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax.extend.backend import get_backend, get_compile_options

from fnets.data import Tokenizer
from fnets.export import save_function, write_stablehlo
from tests.export.specimens import LABELS, texts


def run(folder, *inputs):
    """Compile the text of the module, and call it as signature.json says."""
    signature, device = json.loads((folder / "signature.json").read_text()), jax.devices()[0]
    weights = safetensors.numpy.load_file(folder / "weights.safetensors")
    program = get_backend().compile_and_load((folder / "model.mlir").read_text(), [device], get_compile_options(1, 1))
    arguments = [*(weights[slot["name"]] for slot in signature["weights"]), *inputs]
    return list(map(np.asarray, program.execute(jax.device_put(arguments, device))))


def test_a_fixed_capacity_gives_standard_operations_and_the_same_answers(bow, saved, tmp_path):
    write_stablehlo(saved, tmp_path / "new" / "folder", capacity=70, sizes={"batch": 4})
    folder, given = tmp_path / "new" / "folder", texts([30, 0, 40])
    assert not re.search(r"custom_call|\?|loc\(", (folder / "model.mlir").read_text())
    assert json.loads((folder / "labels.json").read_text()) == LABELS
    distinct, index = np.unique(
        Tokenizer.from_file(folder / "tokenizer.json").encode(given).values[:70], return_inverse=True
    )
    distinct = np.concatenate([distinct, distinct[:1].repeat(70 - len(distinct))])
    probabilities, checks = run(folder, distinct, index.astype(np.int32), np.array([0, 30, 30, 70, 70], np.int32))
    np.testing.assert_allclose(probabilities[:3], bow.probabilities(given), atol=1e-6)
    assert not checks[:, 0].any()


def test_without_a_capacity_the_sizes_stay_open(saved, tmp_path):
    write_stablehlo(saved, tmp_path)
    text, signature = (tmp_path / "model.mlir").read_text(), json.loads((tmp_path / "signature.json").read_text())
    assert "tensor<?x3xf32>" in text and "shape_assertion" not in text
    shapes = [array["shape"] for array in signature["inputs"][0]["arrays"]]
    assert shapes == [["ids_distinct"], ["ids_tokens"], ["batch + 1"]]


def test_stray_indices_are_clamped_and_dropped_as_before_but_in_so_many_words(tmp_path):
    def function(table, at):
        strays = {"wrap_negative_indices": False}
        added = table.at[at].add(1, mode="drop", **strays), table.at[at, at[::-1]].set(-1, mode="drop", **strays)
        return [*added, table.at[at].get(mode="promise_in_bounds", **strays)]

    table, at = np.arange(9, dtype=np.float32).reshape(3, 3), np.array([-1, 0, 1, 2, 3, 9, 1], np.int32)
    save_function(function, table, tmp_path / "f", inputs={"at": at[1:4]}, axes={"at": ("n",)}, platforms=["cpu"])
    write_stablehlo(tmp_path / "f", tmp_path, sizes={"n": 7})
    for found, expected in zip(run(tmp_path, at)[:3], function(jnp.asarray(table), at), strict=True):
        np.testing.assert_array_equal(found, expected)
    text = (tmp_path / "model.mlir").read_text()
    assert "-> tensor<4x3xf32>" in text and "-> tensor<4x4xf32>" in text


def test_scatters_of_windows_and_with_narrow_indices_are_guarded_too(tmp_path):
    def function(line, at):
        windows = jax.lax.ScatterDimensionNumbers((1,), (), (0,))
        single = jax.lax.ScatterDimensionNumbers((), (0,), (0,))
        add = functools.partial(jax.lax.scatter_add, mode="drop")
        pairs = jnp.ones((at.shape[0], 2))
        return [
            add(line, at[:, None], pairs, windows),
            add(line, at[:, None].astype(jnp.int8), pairs[:, 0], single),
            jax.vmap(lambda row, own: add(row, own[None, None], pairs[:1], windows))(pairs[:, :1] * line[None], at),
        ]

    line, at = np.arange(5, dtype=np.float32), np.array([-1, 0, 3, 4, 5, 9, 1], np.int32)
    save_function(function, line, tmp_path / "f", inputs={"at": at[1:3]}, axes={"at": ("n",)}, platforms=["cpu"])
    write_stablehlo(tmp_path / "f", tmp_path, sizes={"n": 7})
    for found, expected in zip(run(tmp_path, at)[:3], function(jnp.asarray(line), at), strict=True):
        np.testing.assert_array_equal(found, expected)
    results = re.findall(r"\}\) : .* -> (tensor<\S+>)", (tmp_path / "model.mlir").read_text())
    assert sorted(results) == ["tensor<6xf32>", "tensor<7x7xf32>", "tensor<7xf32>"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 8}, "capacity must be a whole number from 64"),
        ({"sizes": {"batch": 2}}, "left open. Give a capacity"),
        ({"capacity": 64, "sizes": {"time": 2}}, "no size called 'time'"),
        ({"platform": "tpu"}, "must be 'cpu' or 'gpu', but got 'tpu'"),
    ],
)
def test_a_bad_option_is_named(saved, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        write_stablehlo(saved, tmp_path / "d", **options)
    assert not list(tmp_path.iterdir())


def test_the_folder_states_its_format_and_keeps_nothing_of_an_earlier_export(saved, tmp_path):
    function, folder = tmp_path / "f", tmp_path / "folder"
    save_function(lambda w, x: w * x, np.float32(2), function, inputs={"x": np.ones(2, np.float32)}, platforms=["cpu"])
    write_stablehlo(saved, folder)
    signature = json.loads((folder / "signature.json").read_text())
    assert [signature[key] for key in ("format", "version", "task_options")] == ["fnets stablehlo", 1, {}]
    (folder / "x.categories.json").write_text("[]")
    signature["encodings"] = [{"files": {"categories.json": "x.categories.json"}}]
    (folder / "signature.json").write_text(json.dumps(signature))
    write_stablehlo(function, folder)
    assert sorted(path.name for path in folder.iterdir()) == ["model.mlir", "signature.json", "weights.safetensors"]
    (tmp_path / "labels.json").write_text("the user's own")
    write_stablehlo(function, tmp_path)
    assert (tmp_path / "labels.json").exists()
