"""The commands of a bundle: `python FOLDER predict` and `python FOLDER serve`."""

import argparse
from pathlib import Path

from fnets._commands.arguments import PREDICT_SUMMARY, SERVE_SUMMARY, Parser, add_predicting, add_serving
from fnets._commands.predicting import predict
from fnets._commands.running import print_error, run_command, write_utf8
from fnets._commands.serving import serve
from fnets.runtime import IreeBackend, load_bundle


def _make_parser(folder: Path) -> argparse.ArgumentParser:
    parser = Parser(prog=f"python {folder}".replace("%", "%%"), description="Run the model in this folder.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    add_predicting(commands.add_parser("predict", help=PREDICT_SUMMARY))
    serving = commands.add_parser("serve", help=SERVE_SUMMARY)
    add_serving(serving, limits_tokens=False)
    serving.set_defaults(max_tokens=None)  # The backend keeps to the bundle's own limit.
    return parser


def _run(folder: Path, options: argparse.Namespace) -> None:
    write_utf8()
    model = load_bundle(folder)
    assert isinstance(model.backend, IreeBackend)
    if options.command == "predict":
        predict(model, options)
    else:
        serve(model, model.backend.warm_up, options)


def run_bundle(folder: Path) -> int:
    """Run the command in `sys.argv`, and return its exit status."""
    options = _make_parser(folder).parse_args()
    status, message = run_command(lambda: _run(folder, options))
    print_error(message)
    return status
