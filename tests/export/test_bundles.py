"""The folder of `fnets bundle`. `.ci/check_bundles.py` runs one for each net and task, where there is no JAX."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend, get_compile_options

import fnets
from fnets._export import Artifact, choose_shapes, iree
from fnets._export.simplifying import simplified
from fnets.export import write_bundle
from fnets.runtime import Shape, load_bundle, program_file
from fnets.runtime.bundles import processors
from tests.export.specimens import assert_same_records, built_in, texts
from tests.serving.client import serving

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = program_file(processors.choose_processors(None, with_newest=False)[0], Shape(4, 64))


@pytest.fixture(scope="module")
def bundle(saved, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles") / "bow"
    write_bundle(saved, folder, max_tokens=60)
    return folder


def compile_like(bundle, monkeypatch):
    """Spare the compiler, where the program is that of `bundle`."""
    monkeypatch.setattr(iree, "compile_module", lambda *_: (bundle / PROGRAM).read_bytes())


@pytest.mark.slow
@pytest.mark.newest
def test_a_bundle_gives_the_records_of_the_model_up_to_its_limit(bundle, bow):
    model = load_bundle(bundle)
    given = texts(np.random.default_rng(0).integers(0, 61, 40).tolist() + [0] * 9 + [60])
    assert_same_records(model.records(given), bow.records(given))
    assert model.records([]) == []
    with pytest.raises(ValueError, match="Sequence 1 has 61 tokens, but this bundle takes up to 60"):
        model.predict(texts([1, 61]))
    with pytest.raises(ValueError, match="word id 99 in sequence 5 is outside the table"):
        model.predict(fnets.Ragged.from_sequences([[1]] * 5 + [[99]]))


@pytest.mark.slow
def test_a_copy_runs_by_itself_and_holds_no_path(bundle, bow, tmp_path):
    shutil.copytree(bundle, tmp_path / "copy")
    (tmp_path / "rows.csv").write_text("id;Text\n1;w1 w2\n2;\n")
    command = [sys.executable, "-X", "importtime", "copy", "predict", "rows.csv", "--json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert_same_records(list(map(json.loads, result.stdout.splitlines())), bow.records(["w1 w2", ""]))
    assert " jax" not in result.stderr and all(line.startswith("import time") for line in result.stderr.splitlines())
    for file in filter(Path.is_file, bundle.rglob("*")):
        assert not any(str(path).encode() in file.read_bytes() for path in (ROOT, bundle.parent)), file


@pytest.mark.slow
@pytest.mark.parametrize("name", ["weights.irpa", PROGRAM, "bundle.zip", "fnets/runtime/outputs/classes.py"])
def test_a_damaged_bundle_is_refused(bundle, tmp_path, name):
    file = Path(shutil.copytree(bundle, tmp_path / "copy"), name)
    data = bytearray(file.read_bytes())
    data[len(data) // 3] ^= 1
    file.write_bytes(data)
    with pytest.raises(ValueError, match="is damaged"):
        load_bundle(tmp_path / "copy")
    file.unlink()
    with pytest.raises((ValueError, FileNotFoundError), match=name):
        load_bundle(tmp_path / "copy")


@pytest.mark.slow
def test_code_that_is_cut_short_never_ends_as_a_success(bundle, tmp_path):
    main = (bundle / "__main__.py").read_text()
    for end in range(1, main.index("except")):
        with pytest.raises((SyntaxError, NameError)):
            exec(main[:end], {})
    copy = Path(shutil.copytree(bundle, tmp_path / "copy"))
    bytecode = next(copy.glob("fnets/_serving/__pycache__/app.*"))
    bytecode.write_bytes(bytecode.read_bytes()[:99])
    with pytest.raises(ValueError, match="is damaged"):
        load_bundle(copy)
    bytecode.unlink()
    assert load_bundle(copy).labels
    commands = copy / "fnets/_commands/bundled.py"
    commands.write_text(commands.read_text().removesuffix("    return status\n"))
    result = subprocess.run([sys.executable, copy, "predict"], input="", capture_output=True, text=True)
    assert result.returncode == 2 and "is damaged" in result.stderr


@pytest.mark.slow
def test_the_server_of_a_bundle_keeps_to_its_limit(bundle):
    with serving(load_bundle(bundle), tokens=None) as client:
        assert client.refusal("/predict", inputs=texts([61]))[0] == 413
        assert json.loads(client.send("GET", "/health")[1])["limits"]["tokens"] == 60


@pytest.mark.slow
def test_a_processor_that_cannot_run_the_program_is_refused(bundle, monkeypatch):
    monkeypatch.setattr(processors.platform, "machine", lambda: "riscv64")
    with pytest.raises(ValueError, match="which this processor cannot run"):
        load_bundle(bundle)


def test_the_default_processor_is_one_that_most_machines_run(monkeypatch):
    monkeypatch.setattr(processors.platform, "machine", lambda: "AMD64")
    features = dict.fromkeys(["SSE42", "POPCNT", "AVX2", "FMA3", "F16C", "AVX512_SKX"], True)
    monkeypatch.setattr(processors, "_HAS_FEATURE", features)
    both = ["x86-64-v3", "x86-64-v4"]
    assert processors.choose_processors(None, with_newest=False) == both[:1]
    assert processors.choose_processors(None, with_newest=True) == both and processors.best_processor(both) == both[1]
    features["AVX512_SKX"] = False
    assert processors.best_processor(both) == both[0]
    features["AVX2"] = False
    with pytest.raises(ValueError, match="Write it again with --cpu x86-64-v2"):
        processors.best_processor(both)
    with pytest.raises(ValueError, match="one that this machine runs"):
        processors.choose_processors("arm64", with_newest=False)


@pytest.mark.slow
def test_a_bundle_that_differs_from_its_model_is_not_written(bundle, saved, tmp_path, monkeypatch):
    compile_like(bundle, monkeypatch)
    write_weights = iree.write_weights

    def write_other_weights(artifact, path):
        weights = jax.tree.map(lambda x: x * np.float32(1.01), artifact.weights())
        monkeypatch.setattr(artifact, "weights", lambda: weights)
        write_weights(artifact, path)

    monkeypatch.setattr(iree, "write_weights", write_other_weights)
    with pytest.raises(ValueError, match="IREE gives other answers than the model"):
        write_bundle(saved, tmp_path / "out", max_tokens=60)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_bundle_replaces_only_a_bundle(bundle, saved, tmp_path, monkeypatch):
    compile_like(bundle, monkeypatch)
    folder = Path(shutil.copytree(bundle, tmp_path / "copy"))
    write_bundle(saved, folder, max_tokens=9)
    assert load_bundle(folder).backend.max_tokens == 9
    (folder / "Dockerfile").touch()
    with pytest.raises(FileExistsError, match="no part of a bundle"):
        write_bundle(saved, folder)
    assert load_bundle(folder).backend.max_tokens == 9


@pytest.mark.slow
def test_what_cannot_be_compiled_is_refused_with_the_reason(saved, tmp_path, monkeypatch):
    fnets.save(built_in("Seq2Seq"), tmp_path / "searching", platforms=["cpu"])
    with pytest.raises(ValueError, match="searches for its answers"):
        write_bundle(tmp_path / "searching", tmp_path / "out")
    monkeypatch.setattr(iree, "module_for", lambda *_: '"stablehlo.unheard_of"() : () -> ()')
    with pytest.raises(ValueError, match="IREE cannot compile .*stablehlo.unheard_of"):
        write_bundle(saved, tmp_path / "out", max_tokens=9)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_requirements_are_those_of_the_package(bundle):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    serving = project["optional-dependencies"]["serve"]
    unpinned = [line for line in (bundle / "requirements.txt").read_text().splitlines() if "==" not in line]
    assert set(serving) <= set(unpinned) <= {*serving, *project["dependencies"]}


def test_the_shapes_reach_the_limit_and_keep_to_a_saved_capacity(saved):
    signature = Artifact.read(saved).signature
    assert choose_shapes(signature, 65, 65) == [Shape(4, 64), Shape(32, 512)]
    assert choose_shapes(signature, 5000, 625)[-2:] == [Shape(256, 4096), Shape(1, 5000, 625)]
    fixed = signature.at(dict.fromkeys(signature.symbols, 100) | {"batch": 16})
    assert choose_shapes(fixed, 4096, 4096) == [Shape(16, 100)]


def test_short_counted_loops_are_written_out_with_the_same_results():
    def doubled(number, x):
        return jax.lax.cond(x[0] > 3, lambda: x + number, lambda: x * 2)

    def function(x, trips):
        nested = jax.lax.fori_loop(1, 4, lambda _, x: jax.lax.fori_loop(0, 2, doubled, x), x)
        searched = jax.lax.fori_loop(0, 32 - jax.lax.clz(jnp.int32(5)), doubled, jax.lax.optimization_barrier(x))
        in_twos = jax.lax.while_loop(lambda s: s[0] < 4, lambda s: (s[0] + 2, s[1] * 3), (0, x))[1]
        never = jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] * 3), (3, x))[1]
        long = jax.lax.fori_loop(0, 9, doubled, x)
        return nested, searched, in_twos, never, long, jax.lax.fori_loop(0, trips, doubled, x)

    arguments = (np.arange(1, 4, dtype=np.int32), np.int32(2))
    text = simplified(jax.jit(function).lower(*arguments).as_text()).functions
    assert text.count("stablehlo.while") == 3 and "barrier" not in text
    device = jax.devices()[0]
    module = "module {" + text.replace("private @main", "public @main") + "}"
    program = get_backend().compile_and_load(module, [device], get_compile_options(1, 1))
    np.testing.assert_array_equal(program.execute(jax.device_put(arguments, device)), function(*arguments))
