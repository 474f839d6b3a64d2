"""Every declared bound holds, for qtool and in the schema. The cases come from the declarations."""

from pathlib import Path
from types import UnionType
from typing import Annotated, Union, get_args, get_origin

import pytest
from jsonschema import Draft7Validator
from pydantic import Field, NonNegativeInt, ValidationError
from pydantic.fields import FieldInfo

from qtool.plugin import Count, Fraction, Options, StepCount
from qtool.plugin.options import ValidationContext
from qtool.recipe.declarations import CORE, kinds_of
from qtool.recipe.schema import _AsWritten
from qtool.recipe.tables import EnvTable, TopLevel
from qtool_plugins.networks import Widths
from tests.helpers import QUICK

BEYOND = {"gt": 0, "ge": -1, "lt": 0, "le": 1}
RANGE_ERRORS = {"greater_than", "greater_than_equal", "less_than", "less_than_equal"}
RANGE_ERRORS |= {"too_short", "too_long"}
RANGE_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
RANGE_KEYWORDS |= {"minItems", "maxItems"}


class ThirdParty(Options):
    count: Count = Field(default=2, ge=2, le=9)
    optional: Count | None = Field(default=None, ge=2, le=9)
    steps: StepCount = Field(default=2, ge=2, le=9)
    optional_steps: StepCount | None = Field(default=None, gt=2, lt=9)
    nested: Annotated[Annotated[Count, Field(le=99)], Field(ge=2)] = Field(default=2, le=9)
    listed: list[Annotated[Count, Field(ge=2, le=9)]] = Field(default=[2], max_length=3)
    share: Fraction = Field(default=0.5, ge=0.25, le=0.75)
    pydantics: NonNegativeInt = Field(default=2, ge=2)
    widths: Widths = Field(default=[2], max_length=3)


class Inheriting(ThirdParty):
    pass


def breaches(annotation, constraints=()):
    """Yield a value just beyond each bound that is written anywhere in a type, and its place."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        own = [c for e in arguments[1:] for c in (e.metadata if isinstance(e, FieldInfo) else [e])]
        yield from breaches(arguments[0], [*constraints, *own])
    elif origin in (Union, UnionType):
        for argument in arguments:
            yield from breaches(argument, constraints)
    elif annotation in (int, float):
        for name, sign in BEYOND.items():
            for bound in (getattr(c, name) for c in constraints if hasattr(c, name)):
                yield bound + sign * (1 if annotation is int else abs(bound) / 100 or 0.01), ()
    elif origin is list:
        yield from (([value], (0, *place)) for value, place in breaches(arguments[0]))
        item = [1] * len(get_args(arguments[0])) if get_origin(arguments[0]) is tuple else 1
        item = "a" if str in (arguments[0], *get_args(arguments[0])) else item
        for name, sign in (("min_length", -1), ("max_length", 1)):
            for bound in (getattr(c, name) for c in constraints if hasattr(c, name)):
                yield [item] * (bound + sign), ()
    elif origin is tuple:
        for index, argument in enumerate(arguments):
            for value, place in breaches(argument):
                yield [value] * len(arguments), (index, *place)


def declared(*models):
    """Yield the classes of options, and those that are nested in them."""
    for model in models:
        if isinstance(model, type) and issubclass(model, Options):
            model.model_rebuild()
            yield model
            yield from declared(*(field.annotation for field in model.model_fields.values()))
        else:
            yield from declared(*get_args(model))


KINDS = [model for table in (*CORE, "callbacks") for model in kinds_of(table).values()]
MODELS = list(dict.fromkeys(declared(TopLevel, *CORE.values(), *KINDS, ThirdParty, Inheriting)))


def cases(model):
    for name, field in model.model_fields.items():
        yield from ((name, *case) for case in breaches(field.annotation, field.metadata))


def test_the_cases_have_the_bounds_as_written():
    assert {("count", 65_537, ()), ("count", 0, ()), ("history", 257, ())} <= set(cases(EnvTable))
    assert sum(len(list(cases(model))) for model in MODELS) > 300


def test_every_declared_bound_holds():
    accepted = []
    for model in MODELS:
        for name, value, place in cases(model):
            try:
                model.model_validate({name: value}, context=ValidationContext())
                problems = []
            except ValidationError as error:
                problems = [found for found in error.errors() if found["type"] in RANGE_ERRORS]
            if (name, *place) not in [found["loc"] for found in problems]:
                accepted.append((model.__name__, name, value))
    assert accepted == []


def keywords(errors):
    for error in errors:
        yield error.validator
        yield from keywords(error.context)


def test_the_schema_has_every_declared_bound():
    accepted = []
    for model in MODELS:
        validator = Draft7Validator(model.model_json_schema(schema_generator=_AsWritten))
        for name, value, _ in cases(model):
            if RANGE_KEYWORDS.isdisjoint(keywords(validator.iter_errors({name: value}))):
                accepted.append((model.__name__, name, value))
    assert accepted == []


def test_a_percentage_is_bounded_as_its_number_of_steps():
    assert ThirdParty.model_validate(
        {"steps": "9%"}, context=ValidationContext(run_steps=100)
    ).steps
    with pytest.raises(ValidationError, match="less than or equal to 9"):
        ThirdParty.model_validate({"steps": "10%"}, context=ValidationContext(run_steps=100))


@pytest.mark.parametrize(
    ("setting", "fault"),
    [
        ("env.count=100000", "env.count = 100_000 must be at most 65,536"),
        ("env.num_envs=1e16", "must be at most 65,536"),
        ("env.history=1000", "env.history = 1000 must be at most 256"),
        ("train.batch_size=1000000000", "must be at most 65,536"),
        ('agent={ kind = "c51", atoms = 1 }', "agent.atoms = 1 must be at least 2"),
        ('agent={ kind = "c51", atoms = 0 }', "agent.atoms = 0 must be at least 2"),
    ],
)
@pytest.mark.parametrize("command", ["check", "train"])
def test_a_command_names_the_bound(cli, command, setting, fault):
    result = cli(command, QUICK, "--set", setting)
    assert (result.exit_code, fault in result.stderr) == (2, True)
    assert not Path("runs").exists()


def test_a_stored_value_need_only_be_within_the_bounds_that_held_in_every_release():
    context = ValidationContext(stored_keys={"history", "workers"})
    assert EnvTable.model_validate({"history": 300}, context=context).history == 300
    for table in ({"history": 0}, {"workers": 300}, {"count": 70_000}):
        with pytest.raises(ValidationError):
            EnvTable.model_validate(table, context=context)
