"""The web application: routes, bodies and limits."""

import asyncio
import codecs
import functools
import time
from collections.abc import Callable
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from fnets._serving.batching import Batcher
from fnets._serving.endpoints import Body, Endpoint, endpoints_of
from fnets._serving.errors import fault_of
from fnets._serving.examples import describe_inputs
from fnets._serving.limits import Limits, Refusal
from fnets._serving.metrics import CONTENT_TYPE, Metrics
from fnets.runtime import HostModel

_SECONDS_FOR_A_BODY = 30  # A client that stalls would keep its place in the queue, and the server from stopping.


def _json_response(content: Any, status: int = 200) -> Response:
    """NaN and infinity, which a task of the user's may give, become null."""
    body = msgspec.json.encode(content, enc_hook=lambda array: array.tolist())
    return Response(body, status, media_type="application/json")


def _error_response(refusal: Refusal) -> Response:
    """In the form that OpenAI's clients read."""
    kind = "invalid_request_error" if refusal.status < 500 else "server_error"
    response = _json_response({"error": {"message": refusal.message, "type": kind}}, refusal.status)
    if refusal.status == 429:
        response.headers["Retry-After"] = "1"
    return response


async def _read_bytes(request: Request, most: int) -> bytearray:
    too_long = (
        f"The body is longer than the limit of {most:,} bytes. Send fewer examples at once, or start the server with a "
        "greater --max-bytes."
    )
    if int(request.headers.get("content-length", 0)) > most:
        raise Refusal(413, too_long)
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > most:
            raise Refusal(413, too_long)
    return data


async def _read_body(request: Request, most_bytes: int) -> Body:
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            data = await _read_bytes(request, most_bytes)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The body did not arrive whole within {_SECONDS_FOR_A_BODY} seconds.") from None
    try:
        body = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Refusal(400, f"The body is not JSON in UTF-8. {error}.") from None
    except RecursionError:
        raise Refusal(400, "The body is not JSON that can be read: it is nested too deeply.") from None
    if not isinstance(body, dict):
        raise Refusal(400, 'The body must be a JSON object, such as {"inputs": [...]} for /predict.')
    return body


class _Service:
    def __init__(self, model: HostModel, limits: Limits, is_warm: Callable[[], bool]) -> None:
        self._model = model
        self._limits = limits
        self._is_warm = is_warm
        self._accepted = 0
        self._metrics = Metrics()
        self._metrics.queue.set_function(lambda: self._accepted)
        self._metrics.warm.set_function(is_warm)
        self._batcher = Batcher(model, limits.tokens, self._metrics.batches.observe)
        self.endpoints = endpoints_of(model)

    async def _answer(self, endpoint: Endpoint, request: Request) -> Body:
        if self._accepted >= self._limits.queue:
            raise Refusal(429, f"The queue is full, with {self._limits.queue:,} requests. Try again shortly.")
        self._accepted += 1
        try:
            call = endpoint(self._model, await _read_body(request, self._limits.bytes))
            if call.examples > self._limits.examples:
                raise Refusal(
                    413,
                    f"The request has {call.examples:,} examples, and the limit is {self._limits.examples:,}. Send "
                    "fewer at once, or start the server with a greater --max-examples.",
                )
            return await self._batcher.answer(call.prepare)
        finally:
            self._accepted -= 1

    async def post(self, path: str, request: Request) -> Response:
        start = time.perf_counter()
        try:
            response = _json_response(await self._answer(self.endpoints[path], request))
        except Refusal as refusal:
            response = _error_response(refusal)
        except Exception as error:
            response = _error_response(fault_of(error))
        self._metrics.requests.labels(path, response.status_code).inc()
        self._metrics.seconds.labels(path).observe(time.perf_counter() - start)
        return response

    async def health(self, _: Request) -> Response:
        is_warm = self._is_warm()
        tokens = self._limits.tokens or getattr(self._model.backend, "max_tokens", None)  # A bundle has its own.
        facts = {
            "status": "warm" if is_warm else "warming",
            "task": self._model.task,
            "inputs": describe_inputs(self._model),
            "paths": list(self.endpoints),
            "limits": self._limits._asdict() | {"tokens": tokens},
        }
        return _json_response(facts, 200 if is_warm else 503)

    async def metrics(self, _: Request) -> Response:
        return Response(self._metrics.text(), media_type=CONTENT_TYPE)

    async def unknown(self, _: Request, error: Any) -> Response:
        posts = ", ".join(f"POST {path}" for path in self.endpoints)
        message = f"This model's task is {self._model.task!r}. It answers {posts}, GET /health and GET /metrics."
        response = _error_response(Refusal(error.status_code, message))
        response.headers.update(error.headers or {})
        return response


def make_app(model: HostModel, limits: Limits, is_warm: Callable[[], bool]) -> Starlette:
    service = _Service(model, limits, is_warm)
    routes = [Route(path, functools.partial(service.post, path), methods=["POST"]) for path in service.endpoints]
    routes += [Route("/health", service.health), Route("/metrics", service.metrics)]
    return Starlette(routes=routes, exception_handlers={404: service.unknown, 405: service.unknown})
