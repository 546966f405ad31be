"""A server in a thread of the tests, and a client for any server on loopback."""

import contextlib
import http.client
import json
import socket
import threading
import time

import uvicorn

from fnets._serving import Limits
from fnets._serving.app import make_app


class Client:
    def __init__(self, port):
        self.port = port

    def send(self, method, path, body=None, **options):
        """The status and the bytes of the response."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, path, body, **options)
            response = connection.getresponse()
            return response.status, response.read()

    def post(self, path, **body):
        status, data = self.send("POST", path, json.dumps(body))
        return status, json.loads(data)

    def outputs(self, inputs, **more):
        status, body = self.post("/predict", inputs=inputs, **more)
        assert status == 200, body
        return body["outputs"]

    def refusal(self, path, **body):
        status, body = self.post(path, **body)
        return status, body["error"]["message"]

    def metric(self, name):
        lines = self.send("GET", "/metrics")[1].decode().splitlines()
        return next(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"{name} "))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def serving(model, is_warm=lambda: True, **limits):
    app = make_app(model, Limits(**limits), is_warm)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield Client(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()
