"""A plugin under test, with one of its examples, in recipes of the kit's own."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any
from unittest import SkipTest

from qtool.conformance import task
from qtool.conformance.check import Failure, expect
from qtool.errors import InputError, MissingPackage
from qtool.experience.records import Progress
from qtool.plugin import registry
from qtool.plugin.options import describe
from qtool.recipe.kinds import SLOTS
from qtool.recipe.reader import read_sources, read_tables
from qtool.recipe.recipe import Recipe
from qtool.recipe.sources import from_overrides
from qtool.runs import glossary

STEPS = 2400
_BASE = {
    "agent.gamma": task.GAMMA,
    "replay.capacity": 300,
    "train": {"steps": STEPS, "warmup_steps": 60, "batch_size": 16, "every_steps": 24},
    "train.target_sync_updates": 10,
    "eval.every_steps": 0,
}


@dataclass(frozen=True, kw_only=True)
class Subject:
    table: str
    kind: str
    plugin: Any
    example: Mapping[str, Any]
    backend: str | None

    def recipe(self, changes: Mapping[str, Any] | None = None) -> Recipe:
        """The other plugins are the defaults, where those go with this one."""
        env = {"count": 3} if self.table == "env" else task.env_table("number", masked=False)
        layers: list[Mapping[str, Any]] = [
            _BASE | ({"backend": self.backend} if self.backend else {}),
            {"env": env},
            {self.table: {"kind": self.kind}, **self._partner()},
            changes or {},
            {key if "." in key else f"{self.table}.{key}": v for key, v in self.example.items()},
        ]
        return read_sources("kit", [from_overrides(layer, "the kit's recipe") for layer in layers])

    def _partner(self) -> dict[str, str]:
        if self.table not in ("replay", "agent"):
            return {}
        table = "agent" if self.table == "replay" else "replay"
        others = [e for e in registry.installed() if e.category == SLOTS[table].category]
        for other in [registry.find(str(SLOTS[table].category), SLOTS[table].default), *others]:
            parts = {self.table: self.plugin, table: other.plugin}
            if parts["replay"].gives in parts["agent"].accepts:
                return {f"{table}.kind": other.stored_kind}
        raise SkipTest(f"No installed {table} goes with it.")


def options(subject: Subject) -> None:
    try:
        recipe = subject.recipe()
    except MissingPackage:
        raise
    except InputError as error:
        fix = 'Set its `examples` to options that it takes, or to keys such as "env.count"'
        raise Failure(f"{error}\nFix: {fix}.") from error
    kind = getattr(recipe, subject.table).kind
    if kind.provider:  # a user's own file is in no listing
        expect(subject.plugin.__doc__, "It has no docstring", "Write one: that is its help")
        for name, about in describe(kind.options).items():
            expect(about["help"], f"`{name}` has no help", "Put a docstring under the field")
    try:
        again = read_tables(recipe.name, tomllib.loads(recipe.to_toml()))
        is_back = again.to_tables() == recipe.to_tables()
    except InputError:
        is_back = False
    expect(
        is_back,
        "Its options change when a run stores them and reads them again",
        "Let each validator take its own result, and leave that as it is",
    )


def expect_metrics(plugin: Any, progress: Progress) -> None:
    for name, value in plugin.metrics(progress).items():
        expect(
            isinstance(name, str) and isinstance(value, Real),
            f"Its metric {name!r} is a {type(value).__name__}",
            "Give a dict from names to plain numbers",
        )
        expect(name not in glossary.CORE, f"The run has a metric `{name}` already", "Rename it")
