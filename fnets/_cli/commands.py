"""What each command calls."""

import json
import os
import sys
import tempfile
import warnings
import zipfile
from argparse import Namespace
from inspect import signature
from pathlib import Path
from typing import Any

from fnets import models
from fnets._cli.cluster import joined
from fnets._cli.decisions import check_decisions, decided, threshold_of, with_confidence
from fnets._cli.output import describe_artifact, write_predictions
from fnets._cli.parser import MODELS
from fnets._cli.process import own_the_process
from fnets._core import check_writable, find_kind, show, show_path
from fnets._export import write_stablehlo
from fnets.data import Columns, Dataset, forms_of, label_counts, read_like, read_rows, sample
from fnets.export import inspect
from fnets.inference import Model, load, pretrained, reading_of, save
from fnets.inputs import INPUTS, Input
from fnets.tasks import TASKS, Task
from fnets.training import check_test, default_module, evaluate, fit, later_columns, trained_columns

_FEW_FOR_A_LABEL = 30
_READING: tuple[str, ...] = ("text", "label", "sentence", "encoding", "format", "separator", "quoting", "header")
_READING += ("label_separator", "label_names", "merge_labels")
_FIELDS = {
    "dropout": "a net that drops out",
    **dict.fromkeys(["head_only", "revision"], "a pretrained encoder"),
    "max_length": "a pretrained encoder or seq2seq",
    **dict.fromkeys(["architecture", "beam", "n_best"], "seq2seq"),
}


def _reading(options: Namespace, trained: Columns, task: str | None = None) -> dict[str, Any]:
    """Without a task or a model that could take several, the last --label counts."""
    reading = {name: value for name, value in vars(options).items() if name in _READING}
    if (labels := reading.get("label")) and not (task or trained.task or isinstance(trained.label, tuple)):
        reading["label"] = labels[-1]
        if len(labels) > 1:
            warnings.warn(
                f"Read only the last --label, {show(labels[-1])}. For a column for each label, add --task multilabel.",
                stacklevel=1,
            )
    return reading


def _read_for(model: Model, options: Namespace) -> Dataset:
    return read_like(reading_of(model), options.file, **_reading(options, reading_of(model)))


def _inputs(flags: list[str] | None) -> dict[str, str | None] | None:
    """The kind of each column that --input names. A name that holds a colon needs its kind after another."""
    inputs: dict[str, str | None] = {}
    for flag in flags or ():
        column, colon, kind = flag.rpartition(":")
        if (column := column if colon else flag) in inputs:
            raise ValueError(f"--input names {show(column)} twice. Give each column once.")
        inputs[column] = find_kind(kind.lower(), Input, INPUTS, "input").name if colon else None
    return inputs or None


def _fields(options: Namespace, kind: Any, name: str) -> dict[str, Any]:
    """The flags that set a field of the module, after checking that its class has them."""
    fields = {key: value for key in _FIELDS if (value := vars(options)[key]) is not None}
    if lacking := [key for key in fields if key not in kind.__dataclass_fields__]:
        raise ValueError(f"--{lacking[0].replace('_', '-')} is for {_FIELDS[lacking[0]]}, not for {name}.")
    return fields


def _module(name: str, options: Namespace) -> Any:
    kind = getattr(models, MODELS.get(name, "Encoder"))
    fields = _fields(options, kind, repr(name))
    if name in MODELS:
        return kind(**fields)
    if not ("/" in name or "bert" in name.lower() or os.path.exists(name)):  # A slip of the keys is not for the hub.
        raise ValueError(
            f"There is no model {name!r}. Choose one of {', '.join(MODELS)}, or give a pretrained encoder's folder or "
            "its hub name, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    return models.Encoder.from_pretrained(name, **fields)


def _starting_point(options: Namespace) -> tuple[Any, Any]:
    """The model to go on from, and its module as the flags change it."""
    model, name = load(options.start_from, platform=options.platform, devices=options.devices), options.start_from
    if model.module is None:
        raise ValueError(
            f"{name!r} holds no built-in model. To train it further, call fit with start_from=, in Python."
        )
    return model, model.module.clone(**_fields(options, model.module, repr(name)))


def _mention_few_shot(data: Dataset) -> None:
    counts = label_counts(data)
    if len(counts) > 1 and forms_of(data) == ["text"] and len(data) < _FEW_FOR_A_LABEL * len(counts):
        print(
            f"With about {max(round(len(data) / len(counts)), 1)} examples for each label, a pretrained encoder is "
            "usually far more accurate. Add: --model sentence-transformers/all-MiniLM-L6-v2 --head-only",
            file=sys.stderr,
        )


def _save(model: Any, path: str) -> None:
    save(model, path)
    size = os.path.getsize(path)
    shown = f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
    print(f"Saved {show_path(path)} ({shown}).", file=sys.stderr)


def _load(options: Namespace) -> Model:
    paths = (options.model, options.file)
    if all(path and os.path.isfile(path) for path in paths) and list(map(zipfile.is_zipfile, paths)) == [False, True]:
        raise ValueError(f"The model comes first: fnets {options.command} {' '.join(map(show_path, paths[::-1]))}")
    return load(options.model)


def _train(options: Namespace) -> None:
    start, module = _starting_point(options) if options.start_from else (None, None)
    module, leads = _module(options.model, options) if options.model else module, not options.process_id
    if leads:
        check_writable(options.output)
    files = (options.file, options.valid, options.test)
    if any(file and Path(file).resolve() == Path(options.output).resolve() for file in files):
        raise ValueError(f"The output '{options.output}' is one of the inputs, and would replace it. Choose another.")
    if start is not None and (options.task or options.input):
        raise ValueError("--start-from brings its own task and inputs. Leave --task and --input out.")
    task = options.task and find_kind(options.task, Task, TASKS, "task").name
    reading = _reading(options, trained_columns(start), task)
    data = read_like(trained_columns(start), options.file, task=task, inputs=_inputs(options.input), **reading)
    valid, test = (file and read_like(later_columns(start, data), file, **reading) for file in files[1:])
    if module is None:
        module = default_module(data)
        module = module.clone(**_fields(options, module, "the default model"))
    check_decisions(start.task_spec if start else TASKS[data.task], options)
    if test is not None:
        check_test(test, data, valid, start, options.vocab_size, options.tokenizer, options.unknown_labels)
    settings = {name: value for name, value in vars(options).items() if name in signature(fit).parameters}
    settings.update(task=None, valid=valid, start_from=start, threshold=threshold_of(options))
    model = with_confidence(fit(module, data, **settings), options)
    if not leads:
        return
    _save(model, options.output)
    if start is None and isinstance(module, models.Ngram):
        _mention_few_shot(data)
    report = None if test is None else evaluate(model, test, unknown_labels=options.unknown_labels)
    if options.json:
        result = {"epochs": model.history, "best_epoch": model.best_epoch, "resumed_from": model.resumed_from}
        print(json.dumps(result if report is None else result | {"test": report.to_dict()}))
    elif report is not None:
        print(report)


def _pretrained(options: Namespace) -> None:
    check_writable(options.output)
    model = pretrained(options.name, revision=options.revision, pairs=options.pairs, max_length=options.max_length)
    _save(model, options.output)


def _evaluate(options: Namespace) -> None:
    model = decided(_load(options), options)
    report = evaluate(model, _read_for(model, options), unknown_labels=options.unknown_labels)
    print(json.dumps(report.to_dict()) if options.json else report)


def _decide(options: Namespace) -> None:
    check_writable(options.output)
    if options.file and Path(options.file).resolve() == Path(options.output).resolve():
        raise ValueError(f"The output '{options.output}' is the examples' file, and would replace it. Choose another.")
    if not (options.threshold or options.span_confidence) and options.min_confidence is None:
        raise ValueError("There is nothing to change. Give --threshold, --min-confidence or --span-confidence.")
    model = _load(options)
    data = options.file and _read_for(model, options)
    _save(decided(model, options, data), options.output)


def _predict(options: Namespace) -> None:
    model, piped = decided(_load(options), options), options.file in (None, "-")
    if not piped and not os.path.exists(options.file) and " " in options.file:
        raise FileNotFoundError(
            f"There is no file {show_path(options.file)}. To label a text, pipe it in: echo TEXT | fnets predict MODEL"
        )
    source = sys.stdin.buffer if piped else options.file
    found, rows = read_rows(reading_of(model), source, whole_rows=options.csv, **_reading(options, reading_of(model)))
    form = "json" if options.json else "csv" if options.csv else "plain"
    write_predictions(model, rows, found, sys.stdout, form, prompt=piped)


def _inspect(options: Namespace) -> None:
    facts = inspect(options.model)
    print(json.dumps(facts) if options.json else describe_artifact(facts))


def _stablehlo(options: Namespace) -> None:
    sizes = {} if options.batch_size is None else {"batch": options.batch_size}
    write_stablehlo(options.model, options.output, capacity=options.capacity, sizes=sizes, platform=options.platform)


def _demo(_: Namespace) -> None:
    train, test = sample("train"), sample("test")
    print(f"Training a convolutional net on {len(train):,} synthetic reviews.", flush=True)
    model = fit(models.CNN(), train)
    print(f"\n{evaluate(model, test)}\n")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "demo.fnets")
        save(model, path)
        print(f"Exported one artifact of {path.stat().st_size / 1e3:.0f} kB. Loaded again, it says:")
        loaded = load(path)
    texts = ["The acting was wonderful.", "The plot was dull.", "The ending was not superb."]
    for text, label, row in zip(texts, loaded.predict(texts), loaded.probabilities(texts), strict=True):
        print(f"  {label} ({row.max():.0%})  {text}")
    print("\nNext, a file of your own: fnets train FILE -o MODEL")


_COMMANDS = {
    "train": _train,
    "evaluate": _evaluate,
    "decide": _decide,
    "predict": _predict,
    "inspect": _inspect,
    "stablehlo": _stablehlo,
    "pretrained": _pretrained,
    "demo": _demo,
}


def run(options: Namespace) -> None:
    own_the_process()
    with joined(*(getattr(options, name, None) for name in ("coordinator", "processes", "process_id", "devices"))):
        _COMMANDS[options.command](options)
