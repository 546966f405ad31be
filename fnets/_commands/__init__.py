"""The part of the command line that needs no JAX. `fnets` and a bundle both run it."""

from fnets._commands.arguments import (
    PREDICT_SUMMARY,
    SERVE_SUMMARY,
    Parser,
    add_predicting,
    add_reading,
    add_serving,
    reading_options,
)
from fnets._commands.bundled import run_bundle
from fnets._commands.predicting import predict
from fnets._commands.running import print_error, print_warning, run_command, write_utf8
from fnets._commands.serving import serve
