"""The HTTP server, for a model with any backend. It needs no JAX, and imports the web stack only when it starts."""

from fnets._serving.limits import BATCH_EXAMPLES, Limits
from fnets._serving.starting import run_server
