"""ONNX Runtime behind Starlette and Uvicorn, with a call for each request: onnx_server.py FOLDER CALLS

With CALLS of 1, each call has every core. With more, so many calls run side by side on one core each.
"""

import asyncio
import concurrent.futures
import socket
import sys

import msgspec
import uvicorn
from onnx_alone import embedder
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route


def main(folder, calls):
    embed = embedder(folder, threads=0 if calls == 1 else 1)
    pool = concurrent.futures.ThreadPoolExecutor(calls)

    async def predict(request):
        (text,) = msgspec.json.decode(await request.body())["inputs"]
        vector = await asyncio.get_running_loop().run_in_executor(pool, embed, text)
        body = msgspec.json.encode({"outputs": [{"embedding": vector.tolist()}]})
        return Response(body, media_type="application/json")

    app = Starlette(routes=[Route("/predict", predict, methods=["POST"])])
    config = uvicorn.Config(app, access_log=False, log_level="critical", proxy_headers=False, server_header=False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(f"listening on http://127.0.0.1:{listener.getsockname()[1]}\nwarm", file=sys.stderr, flush=True)
        uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
