"""The command `serve`."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable

from fnets._serving import Limits, run_server
from fnets.runtime import HostModel


def serve(model: HostModel, warm_up: Callable[[], None], options: Namespace) -> None:
    limits = Limits(options.max_bytes, options.max_examples, options.max_queue, options.max_tokens)
    is_warm = run_server(model, warm_up, limits, options.host, options.port)
    if not is_warm:  # A compiler cannot be interrupted, and Python would abort if it ended beside one.
        sys.stderr.flush()
        os._exit(0)
