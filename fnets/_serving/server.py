"""The process's side of serving: the socket, warming up, and stopping."""

import concurrent.futures
import signal
import socket
import threading
import time
from collections.abc import Callable

import uvicorn

from fnets._serving.app import make_app
from fnets._serving.errors import log
from fnets._serving.limits import Limits
from fnets.runtime import HostModel, show

_BACKLOG = 2048
_IDLE_SECONDS = 75  # Longer than usual proxies keep a connection, so that none sends on one that is being closed.


def _listen(host: str, port: int) -> socket.socket:
    if not host.strip():  # As from a variable that is not set. To a socket it means every address.
        raise ValueError("--host is empty. Give an address, such as 127.0.0.1 for this machine alone.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (")[0].rstrip(".")
        raise OSError(f"Cannot listen on {show(host)}, port {port}: {reason}. Give another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Its connections inherit this.
    return listener


def _address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    if listener.family == socket.AF_INET6:
        return f"http://[{host}]:{port}"
    return f"http://{host}:{port}"


def listen_and_serve(model: HostModel, warm_up: Callable[[], None], limits: Limits, host: str, port: int) -> bool:
    """See `run_server`. An error of `warm_up` stops the server, and is raised."""
    warming: concurrent.futures.Future[None] = concurrent.futures.Future()
    app = make_app(model, limits, lambda: warming.done() and warming.exception() is None)
    # An access log would hold whatever clients put in their addresses.
    config = uvicorn.Config(
        app,
        access_log=False,
        log_level="critical",
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    server = uvicorn.Server(config)

    def warm() -> None:
        start = time.perf_counter()
        try:
            warm_up()
        except Exception as error:
            warming.set_exception(error)
            server.should_exit = True
        else:
            warming.set_result(None)
            log(f"warm after {time.perf_counter() - start:.1f} s")

    # Uvicorn raises the signal again once it has stopped, which by default would end the process as a failure.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    with _listen(host, port) as listener:
        log(f"listening on {_address_of(listener)}")
        threading.Thread(target=warm, name="fnets-warming", daemon=True).start()
        server.run([listener])
    log("stopped")
    if not warming.done():
        return False
    warming.result()
    return True
