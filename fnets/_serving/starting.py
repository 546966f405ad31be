"""The server's entry, which checks for the extra before it imports the web stack."""

from collections.abc import Callable

from fnets._serving.limits import Limits
from fnets.runtime import HostModel, import_extra

_WEB_STACK = ("starlette", "uvicorn", "msgspec", "prometheus_client")


def run_server(model: HostModel, warm_up: Callable[[], None], limits: Limits, host: str, port: int) -> bool:
    """Serve until SIGTERM or SIGINT, and then finish the accepted requests. Returns whether `warm_up` has ended."""
    for module in _WEB_STACK:
        import_extra(module, "serve", "Serving")
    from fnets._serving.server import listen_and_serve

    return listen_and_serve(model, warm_up, limits, host, port)
