"""Everything that a program, a recipe or a plugin may rely on, one fact to a line.

After adding to it: python -m tests.promises.surface
The lines that begin with "json" come from json_keys.py, which has to run the commands.
"""

import inspect
import re
from math import inf
from pathlib import Path
from types import UnionType
from typing import Annotated, Union, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

import qtool
import qtool.plugin
import qtool.testing
from qtool.cli import app
from qtool.plugin import registry
from qtool.plugin.base import Plugin, glossary_of
from qtool.plugin.hooks import Hooks
from qtool.plugin.options import Options, describe
from qtool.recipe.declarations import CORE, kinds_of
from qtool.recipe.inline import inline_toml
from qtool.recipe.sources import shipped_recipes
from qtool.recipe.tables import ENV_ALIASES, TopLevel
from qtool.runs import glossary

SNAPSHOT = Path(__file__).with_name("surface.txt")
MADE_BY_QTOOL = {"TrainedAgent", "Check", "Ring", "Run", "Shell", "NetworkCall"}


def needs(name, required):
    """List what is required on one line, so that a new requirement shows as a changed line."""
    return f"{name} needs {', '.join(sorted(required)) or 'nothing'}"


def parameters(name, function, *, may_be_overridden=False):
    every = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    yield needs(name, [p.name for p in every if p.default is p.empty or may_be_overridden])
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        position = "keyword" if p.kind is p.KEYWORD_ONLY else place
        default = "" if p.default is p.empty else f" = {p.default!r}"
        if p.name not in ("self", "cls"):
            yield f"{name}({position}: {p.name}{default})"


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("qtool")]
    declared = {key for base in ours for key in (*vars(base), *inspect.get_annotations(base))}
    sources = "".join(map(inspect.getsource, ours))
    declared |= set(re.findall(r"^ {8}self\.(\w+)(?::.*)? = ", sources, re.MULTILINE))
    for key in declared:
        if not key.startswith(("_", "model_")):
            member = getattr(cls, key, None)
            is_plain = isinstance(member, bool | int | str | tuple) and key != "examples"
            yield f"{name}.{key}" + f" = {member!r}" * is_plain
            if callable(member):
                yield from parameters(
                    f"{name}.{key}", member, may_be_overridden=issubclass(cls, Plugin)
                )
    yield needs(f"{name}'s subclass", getattr(cls, "__abstractmethods__", ()))
    if not (cls.__name__ in MADE_BY_QTOOL or issubclass(cls, Exception | Options)):
        yield from parameters(name, cls)


def python_names():
    for module in (qtool, qtool.plugin, qtool.testing):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            yield name
            if inspect.isfunction(value):
                yield from parameters(name, value)
            elif inspect.isclass(value) and value.__module__.startswith("qtool"):
                yield from members(name, value)


def interval(lower, upper):
    """Write the tightest of some bounds, each a pair (value, is_excluded), as in "(0, 1]"."""
    low, excludes_low = max([(-inf, True), *lower])
    high, excludes_high = min([(inf, True), *upper], key=lambda bound: (bound[0], not bound[1]))
    ends = ", ".join(str(end).removesuffix(".0") for end in (low, high))
    return f"{'(' if excludes_low else '['}{ends}{')' if excludes_high else ']'}"


def bounds(annotation, constraints=()):
    """Describe the declared ranges of a type's numbers and lengths. Empty if it has neither.

    A number without bounds is described too, so that a new bound shows as a changed line.
    """

    def declared(name, is_excluded=False):
        return [(getattr(c, name), is_excluded) for c in constraints if hasattr(c, name)]

    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        inner, *extras = arguments
        own = [c for e in extras for c in (e.metadata if isinstance(e, FieldInfo) else [e])]
        return bounds(inner, [*constraints, *own])
    if origin in (Union, UnionType):
        return " or ".join(sorted(filter(None, (bounds(a, constraints) for a in arguments))))
    if annotation in (int, float):
        lower, upper = declared("ge") + declared("gt", True), declared("le") + declared("lt", True)
        return f"{annotation.__name__} in {interval(lower, upper)}"
    items = ", ".join(filter(None, map(bounds, arguments))) if origin else ""
    if origin is tuple:
        return items and f"({items})"
    if origin in (list, dict):
        length = interval([(0, False), *declared("min_length")], declared("max_length"))
        return f"{origin.__name__} with a length in {length}" + f" of ({items})" * bool(items)
    return ""


def flags(name, command):
    yield needs(
        name,
        [
            p.opts[-1] if p.opts[0][0] == "-" else "an argument"
            for p in command.params
            if p.required
        ],
    )
    for p in command.params:
        default = "" if p.default is None or p.required else f" = {p.default}"
        is_flag = p.opts[0][0] == "-"
        ends = (getattr(p if hasattr(p, end) else p.type, end, None) for end in ("min", "max"))
        lower, upper = ([] if end is None else [(end, False)] for end in ends)
        for word in p.opts + p.secondary_opts if is_flag else [p.metavar]:
            yield f"{name} {word}{default}"
            if lower or upper:
                yield f"{name} {word} takes a number in {interval(lower, upper)}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", inner)


def keys(place, options):
    yield needs(f"{place}*", [key for key, about in describe(options).items() if about["required"]])
    for key, about in describe(options).items():
        default = "" if about["default"] is None else f" = {inline_toml(about['default'])}"
        yield f"{place}{key}{default}"
        yield from (f"{place}{key} may be {choice}" for choice in about["choices"] or ())
        field = options.model_fields[key]
        if allowed := bounds(field.annotation, field.metadata):
            yield f"{place}{key} takes {allowed}"
        for inner in (field.annotation, *getattr(field.annotation, "__args__", ())):
            if inspect.isclass(inner) and issubclass(inner, Options):
                yield from keys(f"{place}{key}.", inner)


def recipe_keys():
    yield from keys("", TopLevel)
    yield from (f"env.{alias} means env.{key}" for alias, key in ENV_ALIASES.items())
    for table, core in CORE.items():
        yield from keys(f"{table}.", core)
        for kind, options in kinds_of(table).items():
            yield f"{table} {kind}"
            yield from keys(f"{table} {kind}: ", options)


def surface():
    metrics = {name for entry in registry.installed() for name in glossary_of(entry.plugin)}
    parts = {
        "python": python_names(),
        "hook": (name for name in vars(Hooks) if not name.startswith("_")),
        "command": flags("qtool", typer.main.get_command(app)),
        "key": recipe_keys(),
        "recipe": shipped_recipes(),
        "metric": {*glossary.CORE, *metrics},
    }
    return {f"{label} {line}" for label, lines in parts.items() for line in lines}


def recorded(*, of_json=False):
    lines = SNAPSHOT.read_text("utf-8").splitlines()
    return {line for line in lines if line.startswith("json ") == of_json}


def record(lines):
    """Add lines to surface.txt. None is ever removed."""
    every = recorded() | recorded(of_json=True) | lines
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(every)), "utf-8")


if __name__ == "__main__":
    record(surface())
