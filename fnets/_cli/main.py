"""The entry of the command `fnets`. It imports JAX only once the flags have been parsed."""

import argparse
from collections.abc import Sequence
from typing import Any

from fnets._cli.parser import make_parser
from fnets._commands import print_error, print_warning, run_command


def _warn(message: Warning | str, *_: Any, **__: Any) -> None:
    from fnets._cli.process import heal_compilation_cache

    if not heal_compilation_cache(str(message)):
        print_warning(message)


def _run(options: argparse.Namespace) -> None:
    from fnets._cli.commands import run

    run(options)


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    status, message = run_command(lambda: _run(options), _warn)
    if status and getattr(options, "coordinator", None):
        from fnets._cli.cluster import leave

        leave(status, message)
    print_error(message)
    return status
