"""The cores and the memory that the process may use, in a container too."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def _cgroup_limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each of this process's cgroups and their parents that sets a limit there."""
    with contextlib.suppress(OSError):  # Only Linux has them.
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # "max" is no number, and no limit.
                    words = " ".join((_CGROUPS / controllers / folder / file).read_text() for file in files).split()
                    yield list(map(int, words))


def usable_cores() -> int:
    """The cores that the process may run on, or as many as its container's share of time amounts to."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    shares = [*_cgroup_limits("", "cpu.max"), *_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    for quota, period in shares:
        if quota > 0:
            cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory() -> float:
    """The bytes of the machine, or of the process's container."""
    memory = math.inf
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [*_cgroup_limits("", "memory.max"), *_cgroup_limits("memory", "memory.limit_in_bytes")]
    for (limit,) in limits:
        memory = min(memory, limit)
    return memory
