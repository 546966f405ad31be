"""Several processes on `jax.distributed`: joining them, and ending when one is lost."""

import contextlib
import os
import re
import socket
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

import jax

from fnets._commands import print_error
from fnets._engine import LOST_CONTACT, explaining_failures, in_any_process, start_backend
from fnets.runtime import first_line

_HEARTBEAT_SECONDS = 50
_leaving = threading.Lock()


def leave(status: int, message: str | None = None) -> NoReturn:
    """End at once. At an ordinary exit JAX would wait for the other processes, and then abort."""
    with _leaving:
        print_error(message)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def _watch_coordinator(host: str, port: int, done: threading.Event) -> None:
    """JAX aborts a fraction of a second after process 0 dies. An idle connection to it gives word first."""
    while not done.is_set():
        try:
            with socket.create_connection((host, port)) as connection, contextlib.suppress(ConnectionResetError):
                while connection.recv(4096):
                    pass
        except ConnectionRefusedError:
            if not done.is_set():
                leave(2, LOST_CONTACT)
        except OSError:  # Anything else is for JAX's heartbeat to judge.
            done.wait(1)
        done.wait(0.005)


def _bind_address(host: str, port: int) -> str:
    """Where process 0 listens. As in JAX, that is on every interface, since others may know it by any name.

    JAX_COORDINATOR_BIND_ADDRESS overrides that, and a run on loopback stays there.
    """
    if host == "::1":
        interface = "[::1]"
    elif host == "localhost" or re.fullmatch(r"127(\.\d+){3}", host):
        interface = host
    elif socket.has_dualstack_ipv6():
        interface = "[::]"
    else:
        interface = "0.0.0.0"
    address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or f"{interface}:{port}"
    host, _, number = address.rpartition(":")
    try:  # JAX would crash on an address that it cannot listen on.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host.strip("[]"), int(number)), family=family).close()
    except (OSError, ValueError, OverflowError) as error:
        raise OSError(f"Process 0 cannot listen on {address}: {first_line(error)}. Choose another.") from None
    return address


def _cluster_detection() -> str | None:
    """Under SLURM or MPI, JAX gives each process one GPU. A process that is alone on its machine should get all."""
    environment = os.environ
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in environment:
        is_alone = environment["OMPI_COMM_WORLD_LOCAL_SIZE"] == "1"
    else:
        machines = environment.get("SLURM_STEP_NUM_NODES")
        is_alone = machines is not None and machines == environment.get("SLURM_NTASKS")
    if is_alone:
        return "deactivate"
    return None


@contextlib.contextmanager
def joined(
    coordinator: str | None, processes: int | None, process_id: int | None, devices: int | None
) -> Iterator[None]:
    """Take part in a run of several processes, for a program that owns its process. `devices` is over all of them."""
    if coordinator is None and processes is None and process_id is None:
        yield
        return
    if coordinator is None or processes is None or process_id is None:
        raise ValueError("--coordinator, --processes and --process-id go together. Give all three.")
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"--coordinator must be HOST:PORT, where process 0 listens, but got {coordinator!r}.")
    if not 0 <= process_id < processes:
        raise ValueError(
            f"--process-id must be from 0 to {processes - 1} for {processes} processes, but got {process_id}."
        )
    host = host.strip("[]")
    address = _bind_address(host, int(port)) if process_id == 0 else None
    # Gloo prints its connections to standard output, which must hold results alone.
    sys.stdout = open(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")  # noqa: SIM115
    os.dup2(2, 1)
    jax.config.update("jax_enable_compilation_cache", False)  # With jax 0.12, runs on cached programs have hung.
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method=_cluster_detection(),
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=86400,  # The others wait there while process 0 saves and tests.
        coordinator_bind_address=address,
    )
    done = threading.Event()
    if process_id:
        threading.Thread(target=_watch_coordinator, args=(host, int(port), done), daemon=True).start()
    with explaining_failures():
        start_backend(max((devices or 1) // processes, 1))
        in_any_process(False)  # The first collective allows only 30 s for all to arrive, so it comes before any work.
        yield
    done.set()
    jax.distributed.shutdown()
