"""Several processes on `jax.distributed`: joining them, passing bytes among them, and ending when one is lost."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

import jax
import numpy as np
from jax.experimental import multihost_utils

from fnets._engine._places import start_backend

_HEARTBEAT_SECONDS = 50
_LOST = "Lost contact with another process of this run. Start all of them again; with checkpoints, the run resumes."
_leaving = threading.Lock()


def from_first(data: bytes) -> bytes:
    """The bytes of process 0, in every process."""
    size = int(multihost_utils.broadcast_one_to_all(np.int32(-(-len(data) // 4))))
    spare = int(multihost_utils.broadcast_one_to_all(np.int32(-len(data) % 4)))
    if size == 0:
        return b""
    words = np.frombuffer(data + bytes(spare), np.int32) if jax.process_index() == 0 else np.zeros(size, np.int32)
    return np.asarray(multihost_utils.broadcast_one_to_all(words)).tobytes()[: 4 * size - spare]


def any_process(flag: bool) -> bool:
    return bool(multihost_utils.process_allgather(np.bool_(flag)).any())


@contextlib.contextmanager
def naming_lost_peers() -> Iterator[None]:
    """JAX reports a dead peer as a failure of whichever collective was running."""
    try:
        yield
    except (ValueError, jax.errors.JaxRuntimeError) as error:
        if jax.distributed.is_initialized() and any(word in str(error) for word in ("Gloo", "NCCL", "oordination")):
            raise ConnectionError(_LOST) from error
        raise


def leave(status: int, message: str | None = None) -> NoReturn:
    """End at once. At an ordinary exit JAX would wait for the other processes, and then abort."""
    with _leaving:
        if message is not None:
            print(f"fnets: error: {message}", file=sys.stderr)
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
                leave(2, _LOST)
        except OSError:  # Anything else is for JAX's heartbeat to judge.
            done.wait(1)
        done.wait(0.005)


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
    if process_id == 0:
        try:  # JAX would crash on an address that it cannot listen on.
            socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
        except OSError as error:
            raise OSError(f"Process 0 cannot listen on {coordinator}: {error.strerror}. Choose another.") from None
    # Gloo prints its connections to standard output, which must hold results alone.
    sys.stdout = open(os.dup(1), "w", errors="backslashreplace")  # noqa: SIM115
    os.dup2(2, 1)
    jax.config.update("jax_enable_compilation_cache", False)  # With jax 0.12, runs on cached programs have hung.
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        shutdown_timeout_seconds=86400,  # The others wait there while process 0 saves and tests.
        coordinator_bind_address=coordinator,
    )
    done = threading.Event()
    if process_id:
        threading.Thread(target=_watch_coordinator, args=(host, int(port), done), daemon=True).start()
    with naming_lost_peers():
        start_backend(max((devices or 1) // processes, 1))
        any_process(False)  # The first collective allows only 30 s for all to arrive, so it comes before any work.
        yield
    done.set()
    jax.distributed.shutdown()
