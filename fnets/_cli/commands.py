"""What each command calls."""

import json
import os
import re
import sys
import zipfile
from argparse import Namespace

from fnets._cli.cluster import joined
from fnets._cli.decisions import decided, generation_options, with_generation
from fnets._cli.describing import describe_artifact
from fnets._cli.files import check_output, report_folder, save_and_report
from fnets._cli.process import own_the_process
from fnets._commands import predict, reading_options, serve
from fnets._engine import MOST_TOKENS_IN_A_REQUEST
from fnets._examples import Dataset
from fnets._export import inspect, write_stablehlo
from fnets._serving import BATCH_EXAMPLES
from fnets.data import read_like
from fnets.inference import Model, load, pretrained, to_transformers, write_bundle
from fnets.runtime import as_names, reading_of, show_path


def _read_for(model: Model, options: Namespace) -> Dataset:
    trained = reading_of(model)
    return read_like(trained, options.file, **reading_options(options, trained))


def _load(options: Namespace) -> Model:
    paths = (options.model, *as_names(getattr(options, "file", None) or ()))
    if all(map(os.path.isfile, paths)) and list(map(zipfile.is_zipfile, paths)) == [False, True]:
        file, model = map(show_path, paths)
        raise ValueError(f"The model comes first: fnets {options.command} {model} {file}")
    may_be_on_the_hub = re.fullmatch(r"[\w-]+/[\w.-]+", options.model) and not options.model.endswith(".fnets")
    if may_be_on_the_hub and not os.path.exists(options.model):
        name = show_path(options.model)
        raise FileNotFoundError(
            f"There is no artifact {name}. Check the path. If it is a model on the hub, save it first: "
            f"fnets pretrained {name} -o model.fnets"
        )
    return load(options.model)


def _train(options: Namespace) -> None:
    from fnets._cli.training import train

    train(options)


def _demo(options: Namespace) -> None:
    from fnets._cli.training import demo

    demo(options)


def _pretrained(options: Namespace) -> None:
    check_output(options)
    model = pretrained(options.name, revision=options.revision, pairs=options.pairs, max_length=options.max_length)
    save_and_report(model, options.output)


def _evaluate(options: Namespace) -> None:
    from fnets.fitting import evaluate

    model = with_generation(decided(_load(options), options), options)
    report = evaluate(model, _read_for(model, options), unknown_labels=options.unknown_labels)
    if options.json:
        print(json.dumps(report.to_dict()))
    else:
        print(report)


def _report_decisions(model: Model, data: Dataset) -> None:
    from fnets.fitting import evaluate

    print(f"With the new thresholds, on the examples that chose them:\n{evaluate(model, data)}", file=sys.stderr)


def _decide(options: Namespace) -> None:
    check_output(options)
    has_changes = options.threshold or options.span_confidence or generation_options(options)
    if not has_changes and options.min_confidence is None:
        raise ValueError(
            "There is nothing to change. Give --threshold, --min-confidence or --span-confidence, or an option of "
            "generating such as --beam."
        )
    model = with_generation(_load(options), options)
    data = _read_for(model, options) if options.file else None
    model = decided(model, options, data)
    if data is not None:
        _report_decisions(model, data)
    save_and_report(model, options.output)


def _predict(options: Namespace) -> None:
    predict(with_generation(decided(_load(options), options), options), options)


def _serve(options: Namespace) -> None:
    if options.max_tokens > MOST_TOKENS_IN_A_REQUEST:
        raise ValueError(
            f"--max-tokens can be {MOST_TOKENS_IN_A_REQUEST:,} at most, since longer examples cannot be compiled for "
            "ahead. Split them, or use fnets predict."
        )
    model = decided(_load(options), options)
    serve(model, lambda: model.warm_up(BATCH_EXAMPLES, options.max_tokens), options)


def _bundle(options: Namespace) -> None:
    if sys.stderr.isatty():
        print("Compiling, which takes from ten seconds to a few minutes.", file=sys.stderr, flush=True)
    write_bundle(options.model, options.output, max_tokens=options.max_tokens, cpu=options.cpu)
    report_folder(options.output)


def _transformers(options: Namespace) -> None:
    model = _load(options)
    if options.drop_thresholds and "with_threshold" in model.task_spec.methods:
        model = model.with_threshold({})
    loader = to_transformers(model, options.output)
    report_folder(options.output)
    print(f"Load it with {loader}, as its README.md shows.", file=sys.stderr)


def _inspect(options: Namespace) -> None:
    facts = inspect(options.model)
    if options.json:
        print(json.dumps(facts))
    else:
        print(describe_artifact(facts))


def _stablehlo(options: Namespace) -> None:
    sizes = {} if options.batch_size is None else {"batch": options.batch_size}
    write_stablehlo(options.model, options.output, capacity=options.capacity, sizes=sizes, platform=options.platform)


_COMMANDS = {
    "train": _train,
    "evaluate": _evaluate,
    "decide": _decide,
    "predict": _predict,
    "serve": _serve,
    "bundle": _bundle,
    "transformers": _transformers,
    "inspect": _inspect,
    "stablehlo": _stablehlo,
    "pretrained": _pretrained,
    "demo": _demo,
}


def run(options: Namespace) -> None:
    own_the_process()
    flags = vars(options)
    with joined(flags.get("coordinator"), flags.get("processes"), flags.get("process_id"), flags.get("devices")):
        _COMMANDS[options.command](options)
