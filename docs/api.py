"""Write docs/api.md from the package's export lists and docstrings: python docs/api.py"""

import dataclasses
import functools
import importlib
import inspect
import re
from pathlib import Path

import fnets

INTRODUCTION = """\
# API reference

This page lists every public name once, under the module to import it from. Most programs need only the first entries:
`fnets.read`, `fit`, `evaluate`, `save` and `load`, and the methods of `Model`. `help(name)` gives the shapes and the
details. `python docs/api.py` writes this page from the docstrings.
"""
# What each module has and the page that explains it, with those that most users need first.
MODULES = {
    "fnets": ("reading data, training, saving and predicting", "classify.md"),
    "fnets.models": ("the built-in and the pretrained nets", "models.md"),
    "fnets.plots": ("figures", "classify.md"),
    "fnets.inference": ("the reports and answers that models return", "classify.md"),
    "fnets.data": ("data sets and tokenizers", "data.md"),
    "fnets.export": ("other ways to save and ship", "artifacts.md"),
    "fnets.sklearn": ("estimators for scikit-learn", "classify.md"),
    "fnets.layers": ("Flax layers for a Ragged", "operators.md"),
    "fnets.ops": ("operators on a Ragged", "operators.md"),
    "fnets.training": ("the state, hooks and batches of a `Trainer`", "own-models.md"),
    "fnets.parallel": ("devices, and the results of `parallel_do`", "gradients.md"),
    "fnets.metrics": ("metrics for a loop of your own", "gradients.md"),
    "fnets.optimizers": ("Fluid's optimizers, and learning rates by name", "gradients.md"),
    "fnets.fitting": ("the steps of `fit`", "own-models.md"),
    "fnets.inputs": ("kinds of input, which all have the methods of `Input`", "extending.md"),
    "fnets.tasks": ("tasks, which all have the methods of `Task`", "extending.md"),
    "fnets.recipes": ("how each net is trained. All recipes have the methods of `Recipe`", "extending.md"),
    "fnets.concurrency": ("routines and channels", "concurrency.md"),
    "fnets.runtime": ("the part of a model that needs no JAX", "bundles.md"),
}
# The names that lead their module or class. All others follow in the order of the source.
LEADING = {
    "fnets": "read fit evaluate save load pretrained Model Ragged Trainer",
    "fnets.models": "Ngram Encoder LanguageModel Tabular Tagger",
    "fnets.inference": "Report",
    "fnets.export": "to_transformers write_bundle inspect save_function load_function",
    "fnets.layers": "Embedding Dense Conv LSTM GRU SelfAttention TransformerBlock",
    "fnets.ops": "sequence_pool cross_entropy embedding fc sequence_scan linear_scan scaled_dot_product_attention",
    "fnets.inputs": "Input",
    "fnets.tasks": "Task",
    "fnets.recipes": "Recipe",
    "Model": "predict probabilities labels records top_k explain spans embed rank generate log_likelihood "
    "with_threshold with_min_confidence warm_up from_module",
    "Ragged": "from_sequences from_padded from_offsets lengths map to_list to_padded",
}
# Classes whose constructors are not public.
RETURNED = {"Dataset", "Explanation", "Function", "Gradients", "Model", "Ragged", "Report", "State", "StepResult"}
RETURNED |= {"KeyValueCache", "StaticSequence", "Task", "Tokenizer", "EncodedExamples", "Features", "Plan"}
RETURNED |= {"Routine", "Settings"}
# Members that only other parts of fnets use. They may change in any release.
INTERNAL = {"as_examples", "backend", "batch_limit", "build_optimizer", "check_all_apply", "check_threshold"}
INTERNAL |= {"checked_run", "complement", "cut_to", "dropout_key", "has_built_in_scores", "logistic_if_possible"}
INTERNAL |= {"scored_spans", "training_hashes", "windows", "with_prompt", "with_tokenizer", "with_top"}
OPEN_CLASSES = (fnets.inputs.Input, fnets.tasks.Task, fnets.recipes.Recipe)


def _in_order(owner, names):
    leading = LEADING.get(owner, "").split()
    return leading + [name for name in names if name not in leading]


def _default(value):
    if callable(value):
        return getattr(value, "__name__", "...")
    return repr(value).replace("'", '"')


def _parameters(thing):
    parts = []
    for parameter in inspect.signature(thing).parameters.values():
        if parameter.name in ("self", "parent") or parameter.name.startswith("_"):
            continue
        if parameter.name == "name" and dataclasses.is_dataclass(thing):  # Every Linen module has it.
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.default is parameter.empty:
            parts.append(stars + parameter.name)
        else:
            parts.append(f"{parameter.name}={_default(parameter.default)}")
    return f"({', '.join(parts)})"


def _first_sentence(text):
    return re.split(r"(?<=[^.]\.) (?=[A-Z`])", " ".join(text.split()))[0]


def _line(code, summary):
    if summary:
        return f"- {code}: {summary}"
    return f"- {code}"


def _entry(name, thing, called=True):
    paragraph = (inspect.getdoc(thing) or "").split("\n\n")[0]
    if called:
        name += _parameters(thing)
    return _line(f"`{name}`", _first_sentence(paragraph))


def _attributes(kind):
    """A line for each entry under "Attributes:" in the docstring, and one for all fields that have no entry."""
    section = inspect.getdoc(kind).partition("Attributes:\n")[2].split("\n\n")[0]
    entries = re.findall(r"^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", section, re.MULTILINE)
    summaries = {tuple(names.split(", ")): _first_sentence(text) for names, text in entries}
    if dataclasses.is_dataclass(kind):
        described = {name for names in summaries for name in names}
        public = [field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")]
        others = tuple(name for name in public if name not in described)
        if others:
            summaries[others] = ""
    for names, summary in summaries.items():
        if INTERNAL.isdisjoint(names):
            yield _line(", ".join(f"`.{name}`" for name in names), summary)


def _is_plumbing(kind, value):
    """A method that a net marks as no part of its computation."""
    return kind.__module__.startswith("fnets.models") and getattr(value, "nowrap", False)


def _methods(kind):
    """A line for each public method and property, apart from those that are listed with its open base class."""
    members = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("fnets"):
            members |= vars(base)
    hidden = {"setup", *INTERNAL, *getattr(kind, "__dataclass_fields__", ())}
    for base in OPEN_CLASSES:
        if base in kind.__mro__[1:]:
            hidden.update(dir(base))
    for name in _in_order(kind.__name__, members):
        value = members[name]
        if name in hidden or _is_plumbing(kind, value):
            continue
        if name == "__call__":
            yield f"- called with `{_parameters(value)}`"
        elif name.startswith(("_", "tree_")):
            continue
        elif isinstance(value, property | functools.cached_property):
            yield _entry(f".{name}", value, called=False)
        elif inspect.isfunction(value) or isinstance(value, classmethod):
            yield _entry(f".{name}", getattr(kind, name))


def _entries(name, thing):
    if not inspect.isclass(thing):
        return [_entry(name, thing)]
    is_constructed = name not in RETURNED and not issubclass(thing, Exception)
    members = list(_methods(thing))
    if name in RETURNED:
        members += _attributes(thing)
    return [_entry(name, thing, called=is_constructed), *(f"  {member}" for member in members)]


def _contents():
    yield "| Module | Has |"
    yield "|---|---|"
    for name, (contents, _) in MODULES.items():
        yield f"| [`{name}`](#{name.replace('.', '')}) | {contents} |"


def _title(page):
    return Path(__file__).with_name(page).read_text().partition("\n")[0].removeprefix("# ")


def reference():
    lines = [INTRODUCTION, *_contents()]
    listed = set()
    for module_name, (_, page) in MODULES.items():
        module = importlib.import_module(module_name)
        lines += ["", f"## `{module_name}`", "", f"For examples, see [{_title(page)}]({page}).", ""]
        for name in _in_order(module_name, module.__all__):
            thing = getattr(module, name)
            if callable(thing) and thing not in listed:
                listed.add(thing)
                lines += _entries(name, thing)
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(reference())
