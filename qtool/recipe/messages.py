"""Rewords pydantic's validation errors so that they give the key and the fix."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from pydantic_core import ErrorDetails, ValidationError

from qtool.errors import nearest, suggest
from qtool.plugin import Options, registry
from qtool.plugin.options import overridden_bounds
from qtool.recipe.declarations import CORE
from qtool.recipe.inline import brief_toml
from qtool.recipe.kinds import TABLES
from qtool.recipe.sources import Key, dotted
from qtool.recipe.tables import ENV_ALIASES, TopLevel

_REQUIREMENTS = {
    "greater_than": "must be above {gt:,}",
    "greater_than_equal": "must be at least {ge:,}",
    "less_than": "must be below {lt:,}",
    "less_than_equal": "must be at most {le:,}",
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "must be a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "must be a number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "must be true or false"),
    **dict.fromkeys(("list_type", "tuple_type"), "must be a list, in [square brackets]"),
    "int_parsing_size": "is too large",
    "dict_type": "must be a table, such as {{ key = 1 }}",
    "string_type": 'must be text, in "quotes"',
}


def unknown_key(key: Key, known: Iterable[str]) -> str:
    """Word the message for an unknown key, with the nearest known key or the right table."""
    name, known = str(key[-1]), [*known, *(ENV_ALIASES if key[:-1] == ("env",) else ())]
    places = _places_for(name, besides=key[0] if len(key) > 1 else "")
    is_variant = name.lower().replace("-", "_") in known
    if places and not is_variant and len(key) <= 2:
        advice = f"It belongs {' or '.join(places)}."
        if match := nearest(name, known):
            advice += f" Or did you mean `{match}`?"
    else:
        advice = suggest(name, known)
    return f"unknown key `{dotted(key)}`. {advice}"


def _places_for(name: str, besides: str | int) -> list[str]:
    """List the places in a recipe where a key of this name would be valid."""
    key = ENV_ALIASES.get(name, name)
    places = [f"in [{n}]" for n, core in CORE.items() if key in core.model_fields and n != besides]
    if besides and name in (*TopLevel.model_fields, "extends"):
        places.append("at the top of the recipe file, before any table")
    return places + [
        f'in [{TABLES[entry.category]}] with kind = "{entry.kind}"'
        if entry.category != "callbacks"
        else f"in [callbacks.{entry.name}]"
        for entry in registry.installed()
        if name in entry.options.model_fields
    ]


def chief_problem(error: ValidationError) -> ErrorDetails:
    """Pick the error to report: an unknown key if any, as a typo often causes the others."""
    return min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")


def explain(table: Key, model: type[Options], problem: ErrorDetails) -> str:
    """Word the message for one validation error of a table."""
    key, value = (*table, *problem["loc"]), problem["input"]
    context: Mapping[str, Any] = problem.get("ctx", {})
    owner = _owner(model, problem["loc"])
    if problem["type"] == "extra_forbidden":
        return unknown_key(key, owner.model_fields)
    name = str(key[-1]) if key else ""
    field = owner.model_fields.get(name) or owner.model_fields.get(ENV_ALIASES.get(name, ""))
    if problem["type"] == "missing":
        help_text = " ".join((field.description or "").split()) if field else ""
        return f"{dotted(key)} is missing." + (f" Add it: {help_text}" if help_text else "")
    if problem["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        fault = f"is not known. {suggest(str(value), choices) if choices else problem['msg']}"
    elif problem["type"] == "value_error":
        fault = f"{context['error']}."
    elif problem["type"] in _REQUIREMENTS:
        bounds = {**context, **(overridden_bounds(field) if field else {})}
        whole = {kind: int(v) if v == int(v) else v for kind, v in bounds.items()}
        fault = f"{_REQUIREMENTS[problem['type']].format(**whole)}."
    else:
        fault = f"is wrong: {problem['msg'].replace('Input', 'it')}."
    if not problem["loc"]:
        return f"[{dotted(key)}] {fault}"
    return f"{dotted(key)} = {brief_toml(value)} {fault}"


def _owner(model: type[Options], location: Key) -> type[Options]:
    """Find the nested `Options` class that declares the key at a location."""
    for part in location[:-1]:
        if field := model.model_fields.get(str(part)):
            for candidate in (field.annotation, *get_args(field.annotation)):
                if isinstance(candidate, type) and issubclass(candidate, Options):
                    model = candidate
    return model
