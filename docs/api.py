"""Write docs/api.md from the package's export lists and docstrings: python docs/api.py"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import fnets

PAGES = {
    "fnets": None,
    "fnets.data": "data.md",
    "fnets.training": "training.md",
    "fnets.fitting": "own-models.md",
    "fnets.inputs": "inputs.md",
    "fnets.tasks": "own-models.md",
    "fnets.inference": "artifacts.md",
    "fnets.models": "models.md",
    "fnets.recipes": "models.md",
    "fnets.layers": "operators.md",
    "fnets.ops": "operators.md",
    "fnets.parallel": "gradients.md",
    "fnets.metrics": "gradients.md",
    "fnets.optimizers": "gradients.md",
    "fnets.export": "artifacts.md",
    "fnets.runtime": "artifacts.md",
    "fnets.concurrency": "concurrency.md",
    "fnets.plots": None,
    "fnets.sklearn": "classify.md",
}
RETURNED = {"Dataset", "Explanation", "Function", "Gradients", "Model", "Ragged", "Report", "State", "StepResult"}
RETURNED |= {"KeyValueCache", "StaticSequence", "Task", "Tokenizer", "EncodedExamples", "Features", "Plan"}
RETURNED |= {"Routine", "Settings"}
"""Classes whose constructors are not public."""
INTERNAL = {"as_examples", "backend", "batch_limit", "build_optimizer", "check_all_apply", "check_threshold"}
INTERNAL |= {"checked_run", "complement", "cut_to", "dropout_key", "has_built_in_scores", "logistic_if_possible"}
INTERNAL |= {"scored_spans", "training_hashes", "windows", "with_prompt", "with_tokenizer", "with_top"}
"""Members that only other parts of fnets use. They may change in any release."""
OPEN_CLASSES = (fnets.inputs.Input, fnets.tasks.Task, fnets.recipes.Recipe)


def _parameters(thing):
    def shown(value):
        return getattr(value, "__name__", "...") if callable(value) else repr(value).replace("'", '"')

    parts = []
    for parameter in inspect.signature(thing).parameters.values():
        if parameter.name in ("self", "parent") or parameter.name.startswith("_"):
            continue
        if parameter.name == "name" and dataclasses.is_dataclass(thing):  # Every Linen module has it.
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        parts.append(
            stars + parameter.name + ("" if parameter.default is parameter.empty else f"={shown(parameter.default)}")
        )
    return f"({', '.join(parts)})"


def _first_sentence(text):
    return re.split(r"(?<=[^.]\.) (?=[A-Z`])", text)[0]


def _entry(name, thing, indent="", called=True):
    paragraph = " ".join((inspect.getdoc(thing) or "").split("\n\n")[0].split())
    summary = _first_sentence(paragraph)
    return f"{indent}- `{name}{_parameters(thing) if called else ''}`" + (f": {summary}" if summary else "")


def _attributes(kind):
    """A line for each entry under "Attributes:" in the docstring, and for each field that has none."""
    section = inspect.getdoc(kind).partition("Attributes:\n")[2].split("\n\n")[0]
    entries = re.findall(r"^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    described = {tuple(names.split(", ")): _first_sentence(" ".join(text.split())) for names, text in entries}
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    if others := [name for name in fields if name[0] != "_" and not any(name in names for names in described)]:
        described[tuple(others)] = ""
    for names, text in described.items():
        if INTERNAL.isdisjoint(names):
            yield "  - " + ", ".join(f"`.{name}`" for name in names) + (f": {text}" if text else "")


def _is_plumbing(thing, value):
    """A method that a net marks as no part of its computation."""
    return thing.__module__.startswith("fnets.models") and getattr(value, "nowrap", False)


def _entries(name, thing):
    if not inspect.isclass(thing):
        yield _entry(name, thing)
        return
    yield _entry(name, thing, called=not (issubclass(thing, Exception) or name in RETURNED))
    if name in RETURNED:
        yield from _attributes(thing)
    own = {
        key: value
        for base in reversed(thing.__mro__)
        if base.__module__.startswith("fnets")
        for key, value in vars(base).items()
    }
    listed_elsewhere = next((dir(base) for base in OPEN_CLASSES if base in thing.__mro__[1:]), ())
    for key, value in own.items():
        if key in listed_elsewhere or key in INTERNAL or _is_plumbing(thing, value):
            continue
        if key == "__call__":
            yield f"  - called with `{_parameters(value)}`"
        elif not key.startswith(("_", "tree_")) and key not in ("setup", *getattr(thing, "__dataclass_fields__", ())):
            if isinstance(value, property) or type(value).__name__ == "cached_property":
                yield _entry(f".{key}", value, "  ", called=False)
            elif inspect.isfunction(value) or isinstance(value, classmethod):
                yield _entry(f".{key}", getattr(thing, key), "  ")


def reference():
    lines = [
        "# API reference",
        "",
        "Every public name. `help(name)` gives shapes and details. Tasks, inputs and recipes have the methods of "
        "`Task`, `Input` and `Recipe`. `python docs/api.py` writes this page.",
    ]
    seen = {}
    for module_name, page in PAGES.items():
        module = importlib.import_module(module_name)
        lines += ["", f"## `{module_name}`", "", *([f"Explained in [{page}]({page}).", ""] if page else [])]
        for name in module.__all__:
            thing = getattr(module, name)
            if callable(thing):
                first = seen.setdefault(thing, module_name)
                lines += (
                    _entries(name, thing) if first == module_name else [f"- `{name}`: the same as `{first}.{name}`."]
                )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(reference())
