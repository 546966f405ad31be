import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnets
from fnets.runtime.archive import read_archive, write_archive
from fnets.runtime.arrays import unpack_arrays
from fnets.runtime.migrate import CHECKPOINT_VERSION
from fnets.training import Checkpoints, _step
from tests.support import with_later_keys
from tests.training.tiny import Net, assert_same_weights, examples, fit

OPTIONS = {"module": Net(dropout=0.3), "epochs": 3, "valid_fraction": 0.22, "schedule": "linear"}


class Crash(Exception):
    pass


def crash():
    raise Crash


def at_step(monkeypatch, number, action):
    start, calls = _step.Stepper.start, iter(range(1, 10**6))

    def starting(*arguments, **options):
        if next(calls) == number:
            action()
        return start(*arguments, **options)

    monkeypatch.setattr(_step.Stepper, "start", starting)


def crashed(folder, monkeypatch, step, **options):
    at_step(monkeypatch, step, crash)
    with pytest.raises(Crash):
        fit(**OPTIONS | options, checkpoints=folder, checkpoint_seconds=0)
    return sorted(folder.glob("*.checkpoint"))


def scores(model):
    return [{name: value for name, value in record.items() if name != "seconds"} for record in model.history]


@pytest.fixture(scope="module")
def undisturbed():
    return fit(**OPTIONS)


@pytest.mark.thinned
@pytest.mark.parametrize("step", [2, 6, 13])
def test_a_resumed_run_ends_as_one_left_alone(tmp_path, monkeypatch, undisturbed, step):
    assert len(crashed(tmp_path, monkeypatch, step)) <= 2
    resumed = fit(**OPTIONS, checkpoints=tmp_path)
    assert resumed.resumed_from == step - 1 and undisturbed.resumed_from is None
    assert_same_weights(resumed, undisturbed)
    assert scores(resumed) == scores(undisturbed) and resumed.temperature == undisturbed.temperature


def test_it_resumes_on_another_number_of_devices(tmp_path, monkeypatch):
    crashed(tmp_path, monkeypatch, 8, module=Net(), devices=2)
    options = OPTIONS | {"module": Net()}
    assert_same_weights(fit(**options, checkpoints=tmp_path), fit(**options), 1e-4)


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_and_leaves(tmp_path, monkeypatch, undisturbed, number, raised):
    handler = signal.getsignal(number)
    at_step(monkeypatch, 7, lambda: signal.raise_signal(number))
    with pytest.raises(raised):
        fit(**OPTIONS, checkpoints=tmp_path)
    assert signal.getsignal(number) is handler
    resumed = fit(**OPTIONS, checkpoints=tmp_path)
    assert resumed.resumed_from == 9
    assert_same_weights(resumed, undisturbed)


def test_a_damaged_checkpoint_falls_back_on_the_one_before(tmp_path, monkeypatch, undisturbed):
    _, newest = crashed(tmp_path, monkeypatch, 9)
    newest.write_bytes(newest.read_bytes()[:-100])
    (tmp_path / ".step-000000009.checkpoint.0.partial").write_bytes(b"half")
    with pytest.warns(UserWarning, match=f"{newest.name}' is damaged"):
        resumed = fit(**OPTIONS, checkpoints=tmp_path)
    assert resumed.resumed_from == 7 and not list(tmp_path.glob(".*"))
    assert_same_weights(resumed, undisturbed)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    fit(**OPTIONS, checkpoints=folder)
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": examples(seed=1)}, "the training data differs"),
        ({"batch_size": 4}, "batch_size was 8, and is now 4"),
        ({"module": Net(dropout=0.1)}, "the model's dropout was 0.3, and is now 0.1"),
        ({"optimizer": optax.sgd, "learning_rate": 0.05}, "the optimizer or its learning rate differs"),
    ],
)
def test_another_run_is_refused(finished, change, message):
    with pytest.raises(ValueError, match=message):
        fit(**OPTIONS | change, checkpoints=finished)


def test_two_runs_cannot_share_a_folder(tmp_path):
    with Checkpoints(tmp_path), pytest.raises(OSError, match="Another run is using"):
        fit(checkpoints=tmp_path)


def test_a_full_disk_keeps_the_last_good_state(tmp_path, monkeypatch, undisturbed):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        at_step(patch, 7, lambda: patch.setattr(os, "fsync", full))
        with pytest.raises(OSError, match="No space left.*step-000000005.checkpoint' is whole"):
            fit(**OPTIONS, checkpoints=tmp_path)
    assert_same_weights(fit(**OPTIONS, checkpoints=tmp_path), undisturbed)


class Fragile(Net):
    """Its loss is NaN on a text of 40 words."""

    @nn.compact
    def __call__(self, words, train=False):
        return Net(self.vocab_size, self.classes)(words) * jnp.where(words.lengths == 40, jnp.nan, 1)[:, None]


def test_nan_stops_the_run_and_keeps_the_state_before_it(tmp_path):
    data = [*examples(47), ("film " * 40, "pos")]
    order = np.random.default_rng([0, 1, 0]).permutation(48).tolist()
    step = order.index(47) // 8 + 1
    with pytest.raises(FloatingPointError, match=f"loss became NaN or infinite at step {step}, in epoch 1"):
        fit(Fragile(), data, checkpoints=tmp_path, devices=2)
    manifest, parts = read_archive(max(tmp_path.glob("*.checkpoint")), "checkpoint", CHECKPOINT_VERSION)
    assert manifest["step"] == manifest["position"]["batch"] == step - 1
    for group in ("params", "optimizer"):
        assert all(np.isfinite(x).all() for x in unpack_arrays(parts[f"{group}.safetensors"]).values())


def test_a_run_that_met_a_nan_can_be_read_and_resumes_with_a_lower_rate(tmp_path):
    def failing(step):
        return jnp.where(step < 8, 0.05, jnp.nan)

    seen = []
    with pytest.raises(FloatingPointError, match="at step 9.*resumes from the state after step 8"):
        fit(learning_rate=failing, checkpoints=tmp_path, on_epoch=seen.append)
    first = fnets.export.read_params(tmp_path / "step-000000006.checkpoint")
    jax.tree.map(np.testing.assert_array_equal, first, seen[0].params)
    with pytest.raises(ValueError, match="batch_size was 8"):
        fit(batch_size=4, checkpoints=tmp_path)
    resumed = fit(learning_rate=0.05, clip=1000.0, checkpoints=tmp_path)
    assert resumed.resumed_from == 8
    assert_same_weights(resumed, fit(), 1e-5)
    with pytest.raises(ValueError, match="learning_rate was 0.05, and is now 0.01"):
        fit(learning_rate=0.01, clip=1000.0, checkpoints=tmp_path)


def test_later_keys_and_shapes_in_another_form_are_ignored(tmp_path, monkeypatch, undisturbed):
    newest = crashed(tmp_path, monkeypatch, 8)[-1]
    manifest, parts = read_archive(newest, "checkpoint", CHECKPOINT_VERSION)
    manifest["position"]["shapes"] = 7
    write_archive(newest, "checkpoint", CHECKPOINT_VERSION, with_later_keys(manifest, ["totals", "numbers"]), parts)
    assert set(fnets.export.read_params(newest)) == {"embed", "fc1"}
    resumed = fit(**OPTIONS, checkpoints=tmp_path)
    assert resumed.resumed_from == 7
    assert_same_weights(resumed, undisturbed, 1e-4)


class Sourced(Net):
    source: str = ""


def test_a_folder_that_the_model_names_may_move(tmp_path):
    fit(Sourced(source="/here/bert"), checkpoints=tmp_path)
    assert fit(Sourced(source="/there/bert"), checkpoints=tmp_path).resumed_from == 12
    with pytest.raises(ValueError, match="the model's source was 'bert', and is now 'other'"):
        fit(Sourced(source="/here/other"), checkpoints=tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_format_resumes(tmp_path, version):
    shutil.copy(Path(__file__).with_name(f"format-{version}.checkpoint"), tmp_path / "step-000000008.checkpoint")
    data = [("fine film", "pos"), ("dull plot", "neg"), ("superb", "pos"), ("flat and poor", "neg")] * 10
    model = fit(data=data, epochs=3, valid_fraction=0.2, checkpoints=tmp_path)
    assert model.resumed_from == 8 and len(model.history) == 3
    assert model.predict(["superb film", "poor plot"]) == ["pos", "neg"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_on_a_file_system_without_locks_one_run_holds_the_folder(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    with Checkpoints(tmp_path), pytest.raises(OSError, match="Another run is using.*delete"):
        fit(checkpoints=tmp_path)
    killed = f"import filelock, os; held = filelock.SoftFileLock({str(tmp_path / 'owner')!r}).acquire(); os._exit(0)"
    subprocess.run([sys.executable, "-c", killed], check=True)
    assert (tmp_path / "owner").exists() and len(fit(checkpoints=tmp_path).history) == 2


def test_a_run_of_an_earlier_format_keeps_its_rare_words_whenever_it_resumes(tmp_path):
    shutil.copy(Path(__file__).with_name("format-2.checkpoint"), tmp_path / "step-000000008.checkpoint")
    data = [("fine film", "pos"), ("dull plot", "neg"), ("superb", "pos"), ("flat and poor", "neg")] * 10
    for resumed_from in (8, 12):
        model = fit(data=data, epochs=3, valid_fraction=0.2, checkpoints=tmp_path)
        assert model.resumed_from == resumed_from and model.settings["min_count"] == 1
