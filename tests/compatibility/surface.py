"""The public names, arguments and flags of the installed fnets as JSON, and what a change to them would break."""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import runpy
from unittest import mock

import fnets

# Functions of fnets return these, so their constructors are not public.
RETURNED = ("Dataset", "Explanation", "Function", "Gradients", "Model", "Report", "Task", "Tokenizer")
NOT_CALLED_BY_USERS = ("__init__", "__post_init__", "__getattr__", "__del__", "__new__", "setup")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def _default(parameter):
    if parameter.default is parameter.empty:
        return None
    if isinstance(parameter.default, str | int | float | tuple | None):
        return repr(parameter.default)
    return getattr(parameter.default, "__name__", "...")


def _parameters(function):
    """A line for each parameter: its name, its kind and any default."""
    parameters = inspect.signature(function).parameters.values()
    return [" ".join(filter(None, (p.name, p.kind.name, _default(p)))) for p in parameters if p.name != "self"]


def _members(kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    members = {name: None for name in fields if not name.startswith("_")}
    for base in kind.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("fnets") else ():
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            if name in members or name in NOT_CALLED_BY_USERS:
                continue
            if not name.startswith("_") or name == "__call__":
                members[name] = _parameters(getattr(kind, name)) if is_method else None
            elif is_method and (name.endswith("__") or name == "_repr_html_"):  # Python chooses their arguments.
                members[name] = None
    return members


def python_names():
    """Each public name with its parameters, or with None if it is not called."""
    names = {}
    modules = [fnets, *filter(inspect.ismodule, (getattr(fnets, name) for name in fnets.__all__))]
    for module in modules:
        for name in module.__all__:
            thing, full = getattr(importlib.import_module(module.__name__), name, ...), f"{module.__name__}.{name}"
            if thing is ...:
                continue
            is_exception = inspect.isclass(thing) and issubclass(thing, Exception)
            names[full] = _parameters(thing) if callable(thing) and name not in RETURNED and not is_exception else None
            if inspect.isclass(thing):
                names |= {f"{full}.{member}": found for member, found in _members(thing).items()}
    return names


def _parser():
    """The command's parser, wherever it is defined."""
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse,
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module("fnets", run_name="__main__")
    return parse.call_args.args[0]


def _arguments(parser, command):
    positions = (action for action in parser._actions if not action.option_strings)
    numbers = {action: f"argument {number}" for number, action in enumerate(positions, 1)}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from _arguments(subparser, f"{command} {name}")
            continue
        about = {
            "action": type(action).__name__,
            "type": getattr(action.type, "__name__", None),
            "nargs": action.nargs,
            "default": action.default,
            "required": action.required,
            "choices": action.choices and list(action.choices),
        }
        for name in action.option_strings or [numbers[action]]:
            yield f"{command} {name}", about


def surface():
    return {"python": python_names(), "command": dict(_arguments(_parser(), "fnets"))}


def _call_breaks(then, now):
    then, now = ([(*line.split(" ", 2), None)[:3] for line in side] for side in (then, now))
    current = {name: (kind, default) for name, kind, default in now}
    by_position = [name for name, kind, _ in now if kind in POSITIONAL]
    for position, (name, kind, default) in enumerate(then):
        if kind in VARIADIC:
            if kind not in {kind for _, kind, _ in now}:
                yield f"no longer takes any number of '{name}'"
        elif kind == "POSITIONAL_ONLY":
            if position >= len(by_position):
                yield f"lacks the argument '{name}'"
        elif name not in current or current[name][0] == "POSITIONAL_ONLY":
            yield f"lacks the argument '{name}'"
        elif kind in POSITIONAL and by_position[position : position + 1] != [name]:
            yield f"no longer takes '{name}' in position {position}"
        elif default is not None and current[name][1] != default:
            yield f"had the default {default} for '{name}', and now has {current[name][1]}"
    known = {name for name, _, _ in then}
    for name, kind, default in now:
        if name not in known and default is None and kind not in (*VARIADIC, "POSITIONAL_ONLY"):
            yield f"needs the new argument '{name}'"


def _flag_breaks(then, now):
    for key in ("action", "type", "nargs", "default"):
        # A flag that may be repeated takes the same calls. tests/test_cli.py checks that its last value still counts.
        if then[key] != now[key] and (then[key], now[key]) != ("_StoreAction", "_AppendAction"):
            yield f"had the {key} {then[key]!r}, and now has {now[key]!r}"
    if now["required"] and not then["required"]:
        yield "is now required"
    if now["choices"] is not None and not (then["choices"] and set(then["choices"]) <= set(now["choices"])):
        yield "has fewer choices"


def breaks(then, now):
    """A sentence for each way in which a program written for the first surface could fail on the second."""
    found = []
    for part, compare in (("python", _call_breaks), ("command", _flag_breaks)):
        for name, old in then[part].items():
            if name not in now[part]:
                found.append(f"{name} is gone")
            elif old is not None and now[part][name] is None:
                found.append(f"{name} can no longer be called")
            elif old is not None:
                found += [f"{name} {problem}" for problem in compare(old, now[part][name])]
    commands = {" ".join(name.split()[:2]) for name in then["command"]}
    for name, new in now["command"].items():
        if new["required"] and name not in then["command"] and " ".join(name.split()[:2]) in commands:
            found.append(f"{name} is new and required")
    return found
