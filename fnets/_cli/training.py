"""The commands that train. Only they wait for Flax and Optax to be imported."""

import json
import os
import re
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from fnets import models
from fnets._cli.decisions import check_decisions, threshold_of, with_confidence
from fnets._cli.files import check_output, save_and_report
from fnets._cli.parser import MODELS
from fnets._commands import reading_options
from fnets._examples import Dataset, forms_of, label_counts
from fnets.data import read_like, sample
from fnets.fitting import check_test, choose_start, default_module, evaluate, fit, later_columns, trained_columns
from fnets.inference import load, save
from fnets.recipes import recipe_for
from fnets.runtime import INPUTS, Input, declared, find_kind, show
from fnets.tasks import TASKS, Task, UnreachableGoal

_FEW_FOR_A_LABEL = 30
_FIELDS = {
    "dropout": "a net that drops out",
    "head_only": "a pretrained encoder",
    "transformers_head": "a pretrained encoder",
    "revision": "a pretrained model",
    "special_tokens": "a pretrained language model",
    "max_length": "a pretrained model or seq2seq",
    "architecture": "seq2seq",
    "beam": "seq2seq",
    "n_best": "seq2seq",
}


def _inputs(flags: list[str] | None) -> dict[str, str | None] | None:
    """The kind of each column that --input names. A name that holds a colon needs its kind after another."""
    inputs: dict[str, str | None] = {}
    for flag in flags or ():
        column, colon, kind = flag.rpartition(":")
        if not colon:
            column = flag
        if column in inputs:
            raise ValueError(f"--input names {show(column)} twice. Give each column once.")
        if colon:
            inputs[column] = find_kind(kind.lower(), Input, INPUTS, "input").name
        else:
            inputs[column] = None
    return inputs or None


def _fields(options: Namespace, kind: Any, name: str) -> dict[str, Any]:
    """The flags that set a field of the module, after checking that its class has them."""
    fields = {key: vars(options)[key] for key in _FIELDS if vars(options)[key] is not None}
    lacking = [key for key in fields if key not in kind.__dataclass_fields__]
    if lacking:
        raise ValueError(f"--{lacking[0].replace('_', '-')} is for {_FIELDS[lacking[0]]}, not for {name}.")
    return fields


def _module(name: str, options: Namespace) -> Any:
    if name in MODELS or (name.lower() in MODELS and not os.path.isdir(name)):  # A folder "CNN" is an encoder's.
        kind = getattr(models, MODELS[name.lower()])
        return kind(**_fields(options, kind, repr(name)))
    looks_published = re.search("/|bert|gpt2|t5-", name.lower())  # A slip of the keys is not for the hub.
    if not (looks_published or os.path.exists(name)):
        raise ValueError(
            f"There is no model {name!r}. Choose one of {', '.join(MODELS)}, or give a pretrained model's folder or "
            "its hub name, such as sentence-transformers/all-MiniLM-L6-v2."
        )
    kind = models.LanguageModel if models.is_language_model(name, options.revision) else models.Encoder
    return kind.from_pretrained(name, **_fields(options, kind, repr(name)))


def _starting_point(options: Namespace) -> tuple[Any, Any]:
    """The model to go on from, and its module as the flags change it."""
    model = load(options.start_from, platform=options.platform, devices=options.devices)
    name = options.start_from
    if model.module is None:
        raise ValueError(
            f"{name!r} holds no built-in model. To train it further, call fit with start_from=, in Python."
        )
    return model, model.module.clone(**_fields(options, model.module, repr(name)))


def _refuse_empty_name(name: str | None, flag: str) -> None:
    """An empty name comes from a variable that the shell has not set."""
    if name == "":
        raise ValueError(f"{flag} is empty. Give it a file, or leave it out.")


def _mention_few_shot(data: Dataset) -> None:
    counts = label_counts(data)
    if len(counts) > 1 and forms_of(data) == ["text"] and len(data) < _FEW_FOR_A_LABEL * len(counts):
        print(
            f"With about {max(round(len(data) / len(counts)), 1)} examples for each label, a pretrained encoder is "
            "usually far more accurate. Add: --model sentence-transformers/all-MiniLM-L6-v2 --head-only",
            file=sys.stderr,
        )


def train(options: Namespace) -> None:
    start = None
    module = None
    if options.start_from:
        start, module = _starting_point(options)
    if options.model:
        module = _module(options.model, options)
    leads = not options.process_id
    check_output(options)
    if start is not None and options.input:
        raise ValueError("--start-from brings its own inputs. Leave --input out.")
    task = options.task
    if task:
        task = find_kind(task, Task, TASKS, "task").name
    learned_task = task
    if start is None and module is not None:
        learned_task = recipe_for(module).task_for(task)
        task = getattr(learned_task, "name", task)
    continued = choose_start(start, task).continued
    trained = trained_columns(continued)
    reading = reading_options(options, trained, task)
    inputs = _inputs(options.input)
    data = read_like(trained, options.file, task=task, inputs=inputs, weight=options.weight, **reading)
    _refuse_empty_name(options.valid, "--valid")
    _refuse_empty_name(options.test, "--test")
    valid = None
    test = None
    if options.valid:
        valid = read_like(later_columns(continued, data), options.valid, **reading)
    if options.test:
        test = read_like(later_columns(continued, data), options.test, **reading)
    if module is None:
        module = default_module(data)
        module = module.clone(**_fields(options, module, "the default model"))
    task_spec = continued.task_spec if continued else TASKS[data.task]
    check_decisions(task_spec, options)
    if test is not None:
        check_test(
            test, data, valid, start, learned_task, options.vocab_size, options.tokenizer, options.unknown_labels
        )
    settings = declared(fit, vars(options))
    settings.update(task=learned_task, valid=valid, start_from=start, threshold=threshold_of(options))
    try:
        model = with_confidence(fit(module, data, **settings), options)
    except UnreachableGoal as error:
        if leads:
            save_and_report(with_confidence(error.model, options), options.output)
        raise ValueError(
            f"{error} The model was saved without that threshold; `fnets decide` gives it another."
        ) from None
    if not leads:
        return
    save_and_report(model, options.output)
    if start is None and isinstance(module, models.Ngram):
        _mention_few_shot(data)
    if test is None:
        report = None
    else:
        report = evaluate(model, test, unknown_labels=options.unknown_labels)
    if options.json:
        result: dict[str, Any] = {
            "epochs": model.history,
            "best_epoch": model.best_epoch,
            "resumed_from": model.resumed_from,
        }
        if report is not None:
            result["test"] = report.to_dict()
        print(json.dumps(result))
    elif report is not None:
        print(report)


def demo(_: Namespace) -> None:
    examples = sample("train")
    test = sample("test")
    print(f"Training a convolutional net on {len(examples):,} synthetic reviews.", flush=True)
    model = fit(models.CNN(), examples)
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
