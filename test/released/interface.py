"""Describes the public interface of the installed package. Run it to print what a release must keep."""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import json
from unittest import mock

import cutekernels as ck
from bench import __main__ as races
from bench import budget, chart, sweep
from bench.step import __main__ as steps
from cutekernels import cli
from examples import train


def parameters(function):
    return [
        [each.name, each.kind.name.lower(), None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def describe_functions():
    found = {}
    for module in (ck, ck.nn, ck.testing):
        for name in module.__all__:
            value, place = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isfunction(value):
                found[place] = parameters(value)
            elif module is ck.nn:
                found[f"{place}.forward"] = parameters(value.forward)
                if "__init__" in vars(value) and value.__base__.__module__ == value.__module__:
                    found[place] = parameters(value)
    return found


def describe_classes():
    """Their bases, their public members, and the fields that programs may unpack."""
    found = {}
    for name in ck.__all__:
        if inspect.isclass(kind := getattr(ck, name)):
            fields = (
                [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
            )
            members = {each for each in vars(kind) if not each.startswith("_")}
            found[name] = {
                "bases": sorted(
                    base.__name__
                    for base in kind.__mro__[1:-1]
                    if base.__module__ in ("builtins", "collections.abc", "cutekernels.dispatch.signal")
                ),
                "members": sorted(
                    kind.__members__
                    if issubclass(kind, enum.Enum)
                    else {*members, *fields} - {"columns", "nothing"}
                ),
                "tuple": list(getattr(kind, "_fields", ())) if issubclass(kind, tuple) else None,
            }
    return found


def describe_flags():
    found = {}

    def note(parser, *args):
        found[parser.prog] = sorted(flag for action in parser._actions for flag in action.option_strings)
        for action in parser._actions:
            for command in action.choices.values() if isinstance(action, argparse._SubParsersAction) else ():
                with contextlib.suppress(SystemExit):
                    note(command)
        raise SystemExit

    with mock.patch.object(argparse.ArgumentParser, "parse_args", note), mock.patch("sys.argv", ["train.py"]):
        for program in (cli, races, budget, chart, sweep, steps, train):
            with contextlib.suppress(SystemExit):
                program.main([])
    *others, (_, example) = found.items()  # Python versions differ in what they call a script.
    return dict(others) | {"examples/train.py": example}


if __name__ == "__main__":
    sections = {"functions": describe_functions(), "classes": describe_classes(), "flags": describe_flags()}
    lines = {
        name: ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in each.items())
        for name, each in sections.items()
    }
    print("{" + ",\n".join(f'"{name}": {{\n{text}\n}}' for name, text in lines.items()) + "}")
