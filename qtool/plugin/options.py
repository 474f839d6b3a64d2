"""The base class of option declarations, which both validate and document a table's keys."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
    field_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

DEFAULT_RUN_STEPS = 100_000
PERCENT = r"(\d{1,6}(?:\.\d+)?) ?%"
KEEP_THE_TYPE = ("_read_booleans", "_refuse_boolean")
"""The "before" validators that accept no short form, so the schema keeps the field's type."""
TIGHTEST: dict[str, Callable[..., Any]] = {
    "gt": max,
    "ge": max,
    "min_length": max,
    "lt": min,
    "le": min,
    "max_length": min,
}
"""Each kind of bound, with the function that picks the tightest of several."""


@dataclass(frozen=True, kw_only=True)
class ValidationContext:
    """What validators know about the rest of the recipe. They get it as `info.context`."""

    run_steps: int = DEFAULT_RUN_STEPS
    has_step_limit: bool = True
    run_episodes: int | None = None
    env_count: int = 1
    folder_of: Callable[[str], Path] = lambda text: Path.cwd()
    """Returns the folder of the recipe file that wrote a given string in this table."""
    stored_keys: Collection[str] = ()
    """The keys of this table whose values a run has already used. `overridden_bounds` do not apply
    to them, as earlier releases stored runs that are beyond those."""


class Options(BaseModel):
    """The options of a plugin: typed fields, each with a docstring that is its help.

    TOML has no null, so `false` gives None to a field that allows None.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_default=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _read_booleans(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, bool):
            return value
        annotation = cls.model_fields[info.field_name or ""].annotation
        types = (annotation, *get_args(annotation))
        if not value and NoneType in types and bool not in types:
            return None
        return value if bool in types or Any in types else _refuse_boolean(value)

    @field_validator("*")
    @classmethod
    def _check_overridden_bounds(cls, value: Any, info: ValidationInfo) -> Any:
        bounds = overridden_bounds(cls.model_fields[info.field_name or ""])
        is_stored = info.field_name in (info.context or ValidationContext()).stored_keys
        if bounds and value is not None and not is_stored:
            TypeAdapter(Annotated[Any, Field(**bounds)]).validate_python(value)
        return value

    def _to_table(self) -> dict[str, Any]:
        return {
            name: _to_toml(getattr(self, name))
            for name, field in type(self).model_fields.items()
            # Keep an explicit false: "no time limit" differs from "the environment's own limit".
            if getattr(self, name) is not None
            or field.default is not None
            or name in self.model_fields_set
        }

    def _as_value(self) -> Any:
        """Return these options as a recipe writes them. A subclass may use a short form."""
        return self._to_table()


def overridden_bounds(field: FieldInfo) -> dict[str, Any]:
    """Return the bounds of a field that pydantic replaces with looser ones.

    Of two bounds of one kind it applies the last, which in `Count = Field(le=9)` is `Count`'s.
    """
    bounds = {}
    for name, tightest in TIGHTEST.items():
        declared = [getattr(item, name, None) for item in field.metadata]
        values = [value for value in declared if value is not None]
        if values and tightest(values) != values[-1]:
            bounds[name] = tightest(values)
    return bounds


def to_table(options: Options) -> dict[str, Any]:
    """Return the TOML table that would give exactly these options."""
    return options._to_table()


def describe(options: type[Options]) -> dict[str, dict[str, Any]]:
    """Return each option's help, default and choices, as JSON values."""
    options.model_rebuild()
    described = {}
    for name, field in options.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        is_a_choice = get_origin(field.annotation) is Literal
        described[name] = {
            "help": " ".join((field.description or "").split()),
            "required": field.is_required(),
            "default": None if default is None else _to_toml(default),
            "choices": list(get_args(field.annotation)) if is_a_choice else None,
        }
    return described


def as_written(default: Any) -> Any:
    """Declare a default in the form that a recipe would write, such as "20%"."""
    return Field(default=default)


def _to_toml(value: Any) -> Any:
    if isinstance(value, Options):
        return value._as_value()
    if isinstance(value, list | tuple):
        return [_to_toml(item) for item in value]
    if isinstance(value, dict):
        return {key: _to_toml(item) for key, item in value.items()}
    return False if value is None else to_jsonable_python(value)


def _refuse_boolean(value: Any) -> Any:
    """Refuse true and false, which pydantic would convert to 1 and 0."""
    if isinstance(value, bool):
        raise ValueError("needs a value, not true or false")
    return value


def read_percent(value: Any) -> float | None:
    """Return 20 for "20%", or None if the value is not a percentage."""
    found = isinstance(value, str) and re.fullmatch(PERCENT, value)
    return float(found[1]) if found else None


def resolve_share(value: Any, info: ValidationInfo) -> Any:
    """Convert a percentage of the run, such as "20%", to a number of steps."""
    if (percent := read_percent(value)) is not None:
        steps = (info.context or ValidationContext()).run_steps * percent / 100
        return max(round(steps), 1) if steps else 0
    if isinstance(value, float) and 0 < value <= 1:
        raise ValueError(f'counts steps; write a fraction of the run as "{100 * value:g}%"')
    return value


Count = Annotated[int, Field(ge=1, le=10**15), BeforeValidator(_refuse_boolean)]
"""A whole number that is at least 1."""

Fraction = Annotated[float, Field(ge=0, le=1)]
"""A number from 0 to 1."""

StepCount = Annotated[int, Field(ge=0, le=10**15), BeforeValidator(resolve_share)]
"""A number of steps, or a percentage of `train.steps` such as "20%"."""
