"""Containers, XLA's flags, and a JAX that lacks a name which fnets uses."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from fnets._cli import cluster
from fnets._core import compat
from fnets._engine import devices, replicas
from fnets.runtime import resources


def run(program, **environment):
    result = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 3),
        (
            "4:cpu,cpuacct:/gone",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("0::/", {}, 64),
    ],
)
def test_a_containers_share_of_the_cores_counts(tmp_path, monkeypatch, own, files, cores):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert resources.usable_cores() == cores


def test_xla_flags_may_name_a_file(tmp_path):
    (tmp_path / "flags.txt").write_text("--xla_force_host_platform_device_count=3\n")
    assert run("import fnets; print(len(fnets.parallel.get_places()))", XLA_FLAGS=str(tmp_path / "flags.txt")) == "3"


def test_a_flag_that_a_later_xla_lacks_is_left_out(monkeypatch):
    monkeypatch.setattr(compat, "_NEWEST_KNOWN_TO_HAVE_THE_TIMEOUTS", (0,))
    monkeypatch.setenv("XLA_FLAGS", "")
    with monkeypatch.context() as patch:
        patch.setattr(compat, "_COLLECTIVE_TIMEOUTS", {"xla_flag_that_was_dropped": 1})
        compat.extend_collective_timeouts()
    assert os.environ["XLA_FLAGS"] == ""
    compat.extend_collective_timeouts()
    assert "terminate_timeout_seconds" in os.environ["XLA_FLAGS"]
    assert compat.supported_options({"xla_option_that_was_dropped": True}) == {}


@pytest.mark.slow
def test_a_name_that_jax_drops_breaks_only_its_feature(tmp_path):
    program = f"""
import jax.extend.mlir, jax.interpreters.batching, pytest
del jax.interpreters.batching.fancy_primitive_batchers, jax.extend.mlir.refine_polymorphic_shapes
import fnets
from tests.training.tiny import examples, fit
fnets.save(fit(data=iter(examples()), shuffle_buffer=48, epochs=1), {str(tmp_path / "m")!r}, platforms=["cpu"])
print(fnets.load({str(tmp_path / "m")!r}).predict(["superb warm"]))
with pytest.raises(AttributeError, match="refine_polymorphic_shapes"):
    fnets.export.write_stablehlo({str(tmp_path / "m")!r}, {str(tmp_path)!r}, capacity=64)
"""
    assert run(program, JAX_DISABLE_MOST_OPTIMIZATIONS="1") == "['pos']"


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("UNKNOWN: Gloo all-reduce failed: Connection closed by peer", ConnectionError),
        ("RESOURCE_EXHAUSTED: Out of memory allocating 17179869184 bytes.", MemoryError),
        ("INTERNAL: NCCL operation failed: invalid usage. Duplicate GPU detected", ValueError),
        ("The label 'coordination' is not among the model's", ValueError),
    ],
)
def test_only_a_lost_peer_is_called_one(monkeypatch, message, kind):
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    with pytest.raises(kind, match=message[:40]), replicas.explaining_failures():
        raise ValueError(message)


def test_the_users_xla_flags_come_before_our_compiler_options(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    options = {"xla_backend_optimization_level": 1, "xla_llvm_disable_expensive_passes": True}
    assert compat.supported_options(options) == {"xla_llvm_disable_expensive_passes": True}


@pytest.mark.parametrize(
    ("environment", "takes_all"),
    [
        ({"SLURM_STEP_NUM_NODES": "4", "SLURM_NTASKS": "4"}, True),
        ({"SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS": "16"}, False),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, True),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8", "SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS": "2"}, False),
        ({}, False),
    ],
)
def test_a_process_alone_on_its_machine_is_not_held_to_one_gpu(monkeypatch, environment, takes_all):
    monkeypatch.setattr(os, "environ", environment)
    assert (cluster._cluster_detection() == "deactivate") == takes_all


@pytest.mark.parametrize(("own", "expected"), [({}, "false"), ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".4"}, None)])
def test_a_process_takes_gpu_memory_as_it_needs_it_unless_the_user_has_chosen(monkeypatch, own, expected):
    monkeypatch.setattr(os, "environ", dict(own))
    monkeypatch.setattr(devices, "backend_has_started", lambda: False)
    devices.start_backend()
    assert os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE") == expected


@pytest.mark.slow
def test_the_gpu_benchmark_refuses_to_run_on_the_cpu_of_a_machine_with_a_gpu(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: a mock'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    settings = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "JAX_PLATFORMS": "cpu"}
    script = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
    done = subprocess.run([sys.executable, script], env=settings, capture_output=True, text=True)
    assert done.returncode == 1 and "nvidia-smi lists GPU 0: a mock, but JAX" in done.stderr
