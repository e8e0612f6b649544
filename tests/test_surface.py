"""The public surface is a promise. To add to it, document the addition and run this file to list it."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import click

from edgeattn.cache import Step
from edgeattn.cli import _group
from edgeattn.plugin.registry import BackendInfo
from edgeattn.program.manifest import Left
from edgeattn.program.report import Report
from edgeattn.text.answer import Stats
from edgeattn.text.logprobs import Logprob
from edgeattn.text.options import Options
from edgeattn.text.parsing import Delta
from edgeattn.text.tools.described import ToolCall
from support import ROOT

LISTING = Path(__file__).with_name("surface.txt")
MODULES = ("edgeattn", "edgeattn.plugin", "edgeattn.testing")
# Given or taken, but never imported.
UNNAMED = (Step, Report, Left, Stats, BackendInfo, Options, Delta, ToolCall, Logprob)
MADE_BY_EDGEATTN = ("Model", "Conversation", "Stream", "KVCache", "Case", "Result", "Fault")


def parameters(function):
    """Without their types, which each version of Python spells its own way."""
    listed = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in listed if each.name not in ("self", "cls")]
    return str(inspect.Signature(bare))


def members(kind):
    names = set()
    for base in (each for each in kind.__mro__ if each.__module__.startswith("edgeattn")):
        names |= {*vars(base), *inspect.get_annotations(base)}
        for node in ast.walk(ast.parse(inspect.getsource(base))):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    names.add(name)
    for name in sorted(name for name in names if not name.startswith("_")):
        value = getattr(kind, name, None)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        yield f"    .{name}{parameters(value) if is_method else ''}"


def described(name, value):
    if not inspect.isclass(value) or not value.__module__.startswith("edgeattn"):
        return [name + (parameters(value) if inspect.isfunction(value) else "")]
    if issubclass(value, Exception):
        return [f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"]
    plain = value.__name__ in MADE_BY_EDGEATTN or value in UNNAMED or getattr(value, "_is_protocol", False)
    return [name + ("" if plain else parameters(value)), *members(value)]


def python_surface(module):
    found = importlib.import_module(module)
    return [
        line for name in sorted(found.__all__) for line in described(f"{module}.{name}", getattr(found, name))
    ]


def unnamed_surface():
    return [line for kind in UNNAMED for line in described(kind.__name__, kind)]


def command_surface():
    for name in _group.list_commands(None):
        yield f"edgeattn {name}"
        for each in _group.get_command(None, name).params:
            words = [*each.opts, *each.secondary_opts]
            if isinstance(each.type, click.Choice):
                words.append("|".join(each.type.choices))
            if type(each.default) in (str, int, float):
                words.append(f"= {each.default}")
            yield f"    {' '.join(words)}"


def surface():
    python = (line for module in MODULES for line in python_surface(module))
    return [*python, *unnamed_surface(), *command_surface()]


def test_it_is_as_listed():
    assert surface() == LISTING.read_text().splitlines()


def test_the_api_page_names_all_of_it():
    named = set(re.findall(r"`(?:[\w.]+\.)?(\w+)[`(]", (ROOT / "docs" / "api.md").read_text("utf-8")))
    wanted = {name for module in MODULES for name in importlib.import_module(module).__all__}
    wanted |= set(re.findall(r"^ +\.(\w+)", "\n".join(python_surface("edgeattn") + unnamed_surface()), re.M))
    assert not wanted - named


def test_the_manual_names_every_command_and_flag():
    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    wanted = re.findall(r"^edgeattn \w+|--[\w-]+", "\n".join(command_surface()), re.MULTILINE)
    assert not {each for each in wanted if not re.search(rf"{each}(?![\w-])", manual)}


if __name__ == "__main__":
    LISTING.write_text("\n".join(surface()) + "\n")
