"""Finding devices, and giving JAX more CPU devices while that is still possible."""

import contextlib
import ctypes
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

import jax

from fnets._core import backend_has_started, extend_collective_timeouts, xla_flags
from fnets.runtime import usable_cores

_MOST_CPU_DEVICES_UNASKED = 16  # Each holds a copy of the parameters and the optimizer's state.
_GPU_MEMORY_SETTINGS = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)
# The numbers by which glibc's mallopt knows its settings.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8

_fork = types.SimpleNamespace(parent_has_started=False, has_lost_threads=False)


def _before_fork() -> None:
    _fork.parent_has_started = backend_has_started()


def _after_fork_in_child() -> None:
    _fork.has_lost_threads = _fork.parent_has_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


def refuse_forked_process() -> None:
    """XLA's threads do not survive a fork, so a child of a process that has computed would wait for them for ever."""
    if _fork.has_lost_threads:
        raise RuntimeError(
            "This process was forked after JAX had started in its parent, and JAX cannot compute here. Fork before "
            "anything computes: fnets.load is safe, but not fit, predict or warm_up. Or start workers with 'spawn', "
            "as in multiprocessing.get_context('spawn')."
        )


def _take_gpu_memory_as_needed() -> None:
    """By default JAX takes three quarters of a GPU at once, and a second worker could not start."""
    if not any(name in os.environ for name in _GPU_MEMORY_SETTINGS):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def start_backend(cpu_devices: int | None = None) -> None:
    """Start JAX with so many CPU devices in this process, unless it has started or the user has chosen a number."""
    refuse_forked_process()
    chosen = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined]
    if chosen < 0 and "xla_force_host_platform_device_count" not in xla_flags():
        # A smaller request now should not rule out a device for each core later.
        if jax.distributed.is_initialized():
            cores = 1
        else:
            cores = min(usable_cores(), _MOST_CPU_DEVICES_UNASKED)
        with contextlib.suppress(RuntimeError):  # JAX has started.
            jax.config.update("jax_num_cpu_devices", max(cpu_devices or 1, cores))
    if not backend_has_started():
        extend_collective_timeouts()
        _take_gpu_memory_as_needed()
    jax.devices()


def get_places(count: int | None = None, *, platform: str | None = None) -> list[Any]:
    """Devices for `parallel_do`: accelerators if there are any, and otherwise CPU devices.

    JAX fixes its CPU devices at first use, so call this before anything else computes. Later calls may ask for fewer.

    Args:
        count: how many, over all processes. By default all accelerators, or a CPU device for each core.
        platform: "cpu", "gpu" or "tpu". "cpu" gives CPU devices on any machine.
    """
    if count is not None and (isinstance(count, bool) or not isinstance(count, int) or count < 1):
        raise ValueError(f"The number of devices must be a whole number of at least 1, but got {count!r}.")
    if jax.distributed.is_initialized():
        start_backend()
    else:
        start_backend(count)
    try:
        devices = jax.devices(platform)
    except RuntimeError:
        raise ValueError(
            f"There is no platform {platform!r} here; JAX runs on {jax.default_backend()!r}. For an NVIDIA GPU, "
            "install fnets with the extra 'cuda'."
        ) from None
    if count is None:
        return devices
    if count > len(devices):
        kind = devices[0].platform
        if kind == "cpu":
            remedy = (
                f"JAX fixes their number at first use. Call fnets.parallel.get_places({count}) before anything else "
                "computes; in a notebook, restart the kernel and put it in the first cell."
            )
        else:
            remedy = "Ask for fewer, or pass platform='cpu'."
        raise ValueError(
            f"{count} devices were asked for, but JAX has {len(devices)} on the platform '{kind}'. {remedy}"
        )
    processes = jax.process_count()
    if count % processes:
        raise ValueError(f"{count} devices cannot be shared equally by {processes} processes. Ask for a multiple.")
    places = []
    for number in range(processes):
        own = [device for device in devices if device.process_index == number]
        places += own[: count // processes]
    return places


def choose_places(devices: int | list[Any] | tuple[Any, ...] | None, platform: str | None) -> list[Any]:
    """The devices for a user's `devices=`, which is a list of devices, their number, or None for all."""
    if isinstance(devices, list | tuple):
        return list(devices)
    return get_places(devices, platform=platform)


def local_places(places: Sequence[Any]) -> list[Any]:
    return [place for place in places if place.process_index == jax.process_index()]


def is_distributed(places: Sequence[Any]) -> bool:
    """Whether some of these devices belong to other processes."""
    return len(local_places(places)) < len(places)


def keep_memory() -> None:
    """Let the process keep the memory it frees, which makes training on a CPU faster. Call it before JAX computes.

    XLA allocates its temporaries in each step, and glibc maps fresh pages for any above 32 MB. This turns that off for
    the whole process, so its memory never shrinks. The command line does it. It does nothing without glibc.
    """
    if sys.platform != "linux":
        return
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_ARENA_MAX, 1)
