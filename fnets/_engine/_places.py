"""Finding devices, and giving JAX more CPU devices while that is still possible."""

import contextlib
import ctypes
import os
import sys
from typing import Any

import jax

# XLA aborts the process when one CPU device waits 60 s for another, which a long text or a busy machine can cause.
_PATIENCE = {
    "xla_cpu_collective_call_warn_stuck_timeout_seconds": 1800,
    "xla_cpu_collective_call_terminate_timeout_seconds": 86400,
}
_MOST_CPU_DEVICES_UNASKED = 16  # Each holds a copy of the parameters and the optimizer's state.


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_backend(cpu_devices: int | None) -> None:
    """Start JAX with so many CPU devices in this process, unless it has started or the user has chosen a number."""
    flags = os.environ.get("XLA_FLAGS")
    chosen = jax.config.jax_num_cpu_devices  # type: ignore[attr-defined]
    if chosen < 0 and "xla_force_host_platform_device_count" not in (flags or ""):
        with contextlib.suppress(RuntimeError):  # JAX has started.
            # A smaller request now should not rule out a device for each core later.
            cores = 1 if jax.distributed.is_initialized() else min(usable_cores(), _MOST_CPU_DEVICES_UNASKED)
            jax.config.update("jax_num_cpu_devices", max(cpu_devices or 1, cores))
    missing = (f"--{name}={seconds}" for name, seconds in _PATIENCE.items() if name not in (flags or ""))
    os.environ["XLA_FLAGS"] = " ".join([flags or "", *missing]).strip()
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
    start_backend(None if jax.distributed.is_initialized() else count)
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
        remedy = (
            f"JAX fixes their number at first use. Call fnets.parallel.get_places({count}) before anything else "
            "computes; in a notebook, restart the kernel and put it in the first cell."
            if kind == "cpu"
            else "Ask for fewer, or pass platform='cpu'."
        )
        raise ValueError(
            f"{count} devices were asked for, but JAX has {len(devices)} on the platform '{kind}'. {remedy}"
        )
    processes = jax.process_count()
    if count % processes:
        raise ValueError(f"{count} devices cannot be shared equally by {processes} processes. Ask for a multiple.")
    by_process = ([device for device in devices if device.process_index == number] for number in range(processes))
    return [device for own in by_process for device in own[: count // processes]]


def keep_memory() -> None:
    """Let the process keep the memory it frees, which makes training on a CPU faster. Call it before JAX computes.

    XLA allocates its temporaries in each step, and glibc maps fresh pages for any above 32 MB. This turns that off for
    the whole process, so its memory never shrinks. The command line does it. It does nothing without glibc.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if sys.platform == "linux" else None
    if mallopt is not None:
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for setting, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            mallopt(setting, value)
