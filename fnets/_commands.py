"""What each command of the command line calls."""

import contextlib
import inspect
import json
import os
import sys
import tempfile
import zipfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import jax

import fnets
from fnets._artifacts._inspection import summary
from fnets._cli import MODELS
from fnets._engine import _cluster
from fnets._files import cache_folder, check_writable
from fnets._inference._model import Model, predictor_of
from fnets._messages import show_path
from fnets._predictions import write_predictions
from fnets.data._read import read_like, read_rows
from fnets.training._examples import check_test, trained_columns

_READING = ("text", "label", "label_separator", "encoding", "format")


def _own_the_process() -> None:
    """Settings that a library must leave alone, but a program may choose."""
    fnets.parallel.keep_memory()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):
            stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        try:
            folder = cache_folder() / "compiled"
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError):  # With nowhere to keep them, compilations are only repeated.
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _reading(options: Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in _READING}


def _fields(options: Namespace, *, encoder: bool, name: str) -> dict[str, Any]:
    fields = {key: value for key in ("dropout", "head_only", "max_length") if (value := vars(options)[key]) is not None}
    if not encoder and set(fields) - {"dropout"}:
        raise ValueError(f"--head-only and --max-length are for a pretrained encoder, not for {name!r}.")
    return fields


def _module(name: str, options: Namespace) -> Any:
    fields = _fields(options, encoder=name not in MODELS, name=name)
    if name in MODELS:
        return getattr(fnets.models, MODELS[name])(**fields)
    if not ("/" in name or "bert" in name.lower() or os.path.exists(name)):  # A slip of the keys is not for the hub.
        raise ValueError(
            f"There is no model {name!r}. Choose one of {', '.join(MODELS)}, or give a pretrained encoder's folder or "
            "its hub name, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    return fnets.models.Encoder.from_pretrained(name, **fields)


def _starting_point(options: Namespace) -> tuple[Any, Any]:
    """The model to go on from, and its module as the flags change it."""
    fnets.parallel.get_places(options.devices, platform=options.platform)  # Loading would fix the number of devices.
    model, name = fnets.load(options.start_from, platform=options.platform), options.start_from
    if model.module is None:
        raise ValueError(
            f"{name!r} holds no built-in model. To train it further, call fit with start_from=, in Python."
        )
    return model, model.module.clone(**_fields(options, encoder=hasattr(model.module, "head_only"), name=name))


def _save(model: Any, path: str) -> None:
    fnets.save(model, path)
    size = os.path.getsize(path)
    shown = f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.0f} kB"
    print(f"Saved {show_path(path)} ({shown}).", file=sys.stderr)


def _load(options: Namespace) -> Model:
    paths = (options.model, options.file)
    if all(path and os.path.isfile(path) for path in paths) and list(map(zipfile.is_zipfile, paths)) == [False, True]:
        raise ValueError(f"The model comes first: fnets {options.command} {' '.join(map(show_path, paths[::-1]))}")
    return fnets.load(options.model)


def _train(options: Namespace) -> None:
    start, module = _starting_point(options) if options.start_from else (None, None)
    module, leads = _module(options.model, options) if options.model else module, not options.process_id
    if leads:
        check_writable(options.output)
    files = (options.file, options.valid, options.test)
    if any(file and Path(file).resolve() == Path(options.output).resolve() for file in files):
        raise ValueError(f"The output '{options.output}' is one of the inputs, and would replace it. Choose another.")
    data = read_like(trained_columns(start), options.file, **_reading(options))
    valid, test = (file and read_like(trained_columns(start, data), file, **_reading(options)) for file in files[1:])
    module = module or _module("tagger" if data.task == "tag" else "ngram", options)
    if test is not None:
        check_test(test, data, valid, start, options.vocab_size)
    settings = {name: value for name, value in vars(options).items() if name in inspect.signature(fnets.fit).parameters}
    settings.update(valid=valid, start_from=start)
    model = fnets.fit(module, data, **settings)
    if not leads:
        return
    _save(model, options.output)
    report = None if test is None else fnets.evaluate(model, test)
    if options.json:
        result = {"epochs": model.history, "best_epoch": model.best_epoch, "resumed_from": model.resumed_from}
        print(json.dumps(result if report is None else result | {"test": report.to_dict()}))
    elif report is not None:
        print(report)


def _pretrained(options: Namespace) -> None:
    check_writable(options.output)
    _save(fnets.pretrained(options.name, max_length=options.max_length), options.output)


def _evaluate(options: Namespace) -> None:
    model = _load(options)
    report = fnets.evaluate(model, read_like(predictor_of(model).columns, options.file, **_reading(options)))
    print(json.dumps(report.to_dict()) if options.json else report)


def _predict(options: Namespace) -> None:
    model, piped = _load(options), options.file in (None, "-")
    if not piped and not os.path.exists(options.file) and " " in options.file:
        raise FileNotFoundError(
            f"There is no file {show_path(options.file)}. To label a text, pipe it in: echo TEXT | fnets predict MODEL"
        )
    source = sys.stdin.buffer if piped else options.file
    found, rows = read_rows(predictor_of(model).columns, source, whole_rows=options.csv, **_reading(options))
    form = "json" if options.json else "csv" if options.csv else "plain"
    write_predictions(model, rows, found, sys.stdout, form, prompt=piped)


def _inspect(options: Namespace) -> None:
    facts = fnets.export.inspect(options.model)
    print(json.dumps(facts) if options.json else summary(facts))


def _stablehlo(options: Namespace) -> None:
    sizes = {} if options.batch_size is None else {"batch": options.batch_size}
    fnets.export.write_stablehlo(
        options.model, options.output, capacity=options.capacity, sizes=sizes, platform=options.platform
    )


def _demo(_: Namespace) -> None:
    train, test = fnets.data.sample("train"), fnets.data.sample("test")
    print(f"Training a convolutional net on {len(train):,} synthetic reviews.", flush=True)
    model = fnets.fit(fnets.models.CNN(), train)
    print(f"\n{fnets.evaluate(model, test)}\n")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "demo.fnets")
        fnets.save(model, path)
        print(f"Exported one artifact of {path.stat().st_size / 1e3:.0f} kB. Loaded again, it says:")
        loaded = fnets.load(path)
    texts = ["The acting was wonderful.", "The plot was dull.", "The ending was not superb."]
    for text, label, row in zip(texts, loaded.predict(texts), loaded.probabilities(texts), strict=True):
        print(f"  {label} ({row.max():.0%})  {text}")
    print("\nNext, a file of your own: fnets train FILE -o MODEL")


def run(options: Namespace) -> None:
    _own_the_process()
    cluster = (getattr(options, name, None) for name in ("coordinator", "processes", "process_id", "devices"))
    with _cluster.joined(*cluster):
        globals()[f"_{options.command}"](options)
