"""Builds a JSON Schema of recipes, for editors. It leaves the harder checks to qtool."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from qtool.plugin.options import (
    KEEP_THE_TYPE,
    PERCENT,
    TIGHTEST,
    Options,
    overridden_bounds,
    resolve_share,
)
from qtool.recipe.declarations import CORE, kinds_of
from qtool.recipe.kinds import SLOTS, without_our_name
from qtool.recipe.sources import shipped_recipes
from qtool.recipe.tables import ENV_ALIASES, TopLevel

Schema = dict[str, Any]

_KEYWORDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


class _AsWritten(GenerateJsonSchema):
    """Describes values as a recipe writes them, not as they are after validation."""

    def generate_inner(self, schema: Any) -> Schema:
        return _with_keywords(super().generate_inner(schema))

    def model_schema(self, schema: Any) -> Schema:
        described = super().model_schema(schema)
        for name, field in schema["cls"].model_fields.items():
            if (bounds := overridden_bounds(field)) and (own := described["properties"].get(name)):
                described["properties"][name] = _with_keywords(own | bounds)
        return described

    def nullable_schema(self, schema: Any) -> Schema:
        return {"anyOf": [self.generate_inner(schema["schema"]), {"const": False}]}

    def default_schema(self, schema: Any) -> Schema:
        described = super().default_schema(schema)
        return {k: value for k, value in described.items() if (k, value) != ("default", None)}

    def tuple_schema(self, schema: Any) -> Schema:
        described = super().tuple_schema(schema)
        return {"items" if key == "prefixItems" else key: value for key, value in described.items()}

    def function_before_schema(self, schema: Any) -> Schema:
        described, function = super().function_before_schema(schema), schema["function"]["function"]
        if function is resolve_share:
            return {"anyOf": [described, {"type": "string", "pattern": f"^{PERCENT}$"}]}
        return described if function.__name__ in KEEP_THE_TYPE else _of_any_type(described)

    def field_is_required(self, field: Any, total: bool) -> bool:
        return False  # the recipe that this one extends may have it

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _with_keywords(schema: Schema) -> Schema:
    """Translate the bounds that have pydantic's names, such as "le", which editors would ignore."""
    unit = "Length" if schema.get("type") == "string" else "Items"
    keywords = _KEYWORDS | {"min_length": f"min{unit}", "max_length": f"max{unit}"}
    for name, keyword in keywords.items():
        if (bound := schema.pop(name, None)) is not None:
            schema[keyword] = TIGHTEST[name](bound, schema.get(keyword, bound))
    return schema


def _of_any_type(schema: Schema) -> Schema:
    """Allow any type, as a validator reads short forms such as a number for a schedule."""
    if "anyOf" in schema:
        return schema | {"anyOf": list(map(_of_any_type, schema["anyOf"]))}
    return {key: value for key, value in schema.items() if key != "type"}


def recipe_schema() -> Schema:
    plugins = (model for table in _WITH_KINDS for model in kinds_of(table).values())
    models: dict[type[Options], Any] = dict.fromkeys([TopLevel, Options, *CORE.values(), *plugins])
    for model in models:
        model.model_rebuild()
    references, definitions = _AsWritten().generate_definitions(
        [(model, "validation", model.__pydantic_core_schema__) for model in models]
    )
    keys = {
        model: definitions[references[model, "validation"]["$ref"].rpartition("/")[2]]["properties"]
        for model in models
    }
    env = keys[CORE["env"]]
    keys[CORE["env"]] = env | {alias: env[name] for alias, name in ENV_ALIASES.items()}
    by_default = {t: _with_options(keys[s.core], keys[s.pick().options]) for t, s in SLOTS.items()}
    extends = {"type": "string", "examples": list(shipped_recipes())}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A qtool recipe",
        "type": "object",
        "additionalProperties": False,
        "properties": {
            **keys[TopLevel],
            "extends": {"description": "The recipe to start from.", "anyOf": [extends, _OFF]},
            **{table: _table(table, keys) for table in CORE},
            "callbacks": _callbacks(keys),
            "tune": {"description": "What `qtool tune` searches.", "type": "object"},
        },
        "if": {"required": ["extends"]},
        "else": {"properties": {t: {"if": _WITHOUT_A_KIND, "then": by_default[t]} for t in SLOTS}},
        "$defs": definitions,
    }


_WITH_KINDS = (*SLOTS, "callbacks")
_OFF = {"const": False}
_WITHOUT_A_KIND = {"not": {"required": ["kind"]}}


def _table(table: str, keys: dict[type[Options], Schema]) -> Schema:
    core, kinds = keys[CORE.get(table, Options)], kinds_of(table)
    if table not in _WITH_KINDS:
        return {"type": "object", "properties": core, "additionalProperties": False}
    options = {name for model in kinds.values() for name in keys[model]}
    kind = {
        "description": 'The plugin, or your own "file.py:Name".',
        "type": "string",
        "anyOf": [*({"const": name} for name in kinds), {"pattern": _other_kinds(table)}],
    }
    rules: list[Schema] = [
        {"if": {"required": ["kind"], "properties": {"kind": {"const": name}}}}
        | {"then": _with_options(core, keys[model])}
        for name, model in kinds.items()
    ]
    if table in SLOTS:
        kind["default"] = without_our_name(SLOTS[table].default)
        any_kinds = {"propertyNames": {"enum": sorted({*core, *options})}}
        rules.append({"if": _WITHOUT_A_KIND, "then": any_kinds})
    return {
        "type": "object",
        # If a plugin declares a key that qtool declares too, the plugin's declaration counts.
        "properties": {"kind": kind} | {k: v for k, v in core.items() if k not in options},
        "allOf": rules or [{}],
    }


def _callbacks(keys: dict[type[Options], Schema]) -> Schema:
    table = _table("callbacks", keys)
    named_by_kind = {
        name: {"anyOf": [table | {"if": _WITHOUT_A_KIND, "then": _with_options({}, keys[m])}, _OFF]}
        for name, m in kinds_of("callbacks").items()
    }
    tables = {"properties": named_by_kind, "additionalProperties": {"anyOf": [table, _OFF]}}
    description = "One table, [callbacks.NAME], for each callback. false turns one off."
    return {"description": description, "anyOf": [{"type": "object", **tables}, _OFF]}


def _other_kinds(table: str) -> str:
    """Return a pattern for "file.py:Name", "package:name" and optimizers in any letter case."""
    names = kinds_of(table) if table == "optimizer" else ()
    spellings = ("_?".join(f"[{c}{c.upper()}]" for c in name) for name in names)
    return "|".join([":", *(f"^{spelling}$" for spelling in spellings)])


def _with_options(core: Schema, options: Schema) -> Schema:
    return {"properties": options, "propertyNames": {"enum": sorted({"kind", *core, *options})}}
