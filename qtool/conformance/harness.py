"""The plugin under test, and the harnesses that run it to see whether it repeats and resumes."""

import tomllib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import SkipTest

import numpy as np

from qtool import seeds
from qtool.acting.actor import Actor, random_policy
from qtool.acting.environments import make_environment
from qtool.acting.rollout import Rollout, count_steps
from qtool.conformance import task
from qtool.conformance.check import Failure, are_equal, expect
from qtool.errors import InputError, MissingPackage
from qtool.plugin import Array, Observations, Progress, QFunction, State, Steps, View, registry
from qtool.plugin.options import describe
from qtool.recipe.kinds import SLOTS
from qtool.recipe.reader import read_sources, read_tables
from qtool.recipe.recipe import Recipe
from qtool.recipe.sources import from_overrides
from qtool.runs import glossary
from qtool.runs.state_store import StateStore
from qtool.training.assembly import create_plugin
from qtool.training.preflight import reset_and_describe

STEPS = 2400
_STEPS = 300
CALLBACK_TABLE = "callbacks.tested"
_BASE = {
    "agent.gamma": task.GAMMA,
    "replay.capacity": 300,
    "train": {"steps": STEPS, "warmup_steps": 60, "batch_size": 16, "every_steps": 24},
    "train.target_sync_updates": 10,
    "eval.every_steps": 0,
}


@dataclass(frozen=True, kw_only=True)
class PluginUnderTest:
    """A plugin, with one of its `examples` of options."""

    table: str
    """As a dotted key: "replay", or "callbacks.tested"."""
    kind: str
    plugin: Any
    example: Mapping[str, Any]
    backend: str | None
    is_trusted: bool = False
    """The kit may play a real-time environment that lists `risks`."""

    def recipe(self, changes: Mapping[str, Any] | None = None) -> Recipe:
        """Build a small recipe around the plugin, with default plugins where those suit it."""
        own = {"env": {"count": 3}, CALLBACK_TABLE: {"id": "CartPole-v1", "count": 3}}
        env = own.get(self.table) or task.env_table("number", masked=False)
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


def options(subject: PluginUnderTest) -> None:
    try:
        recipe = subject.recipe()
    except MissingPackage:
        raise
    except InputError as error:
        fix = 'Set its `examples` to options that it takes, or to keys such as "env.count"'
        raise Failure(f"{error}\nFix: {fix}.") from error
    kind = (recipe.plugins.get(subject.table) or recipe.callbacks["tested"]).kind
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


class Harness(ABC):
    """Runs a plugin, and records what it does."""

    source_of_randomness = "`self.setup.rng`"

    @abstractmethod
    def __init__(self, subject: PluginUnderTest) -> None: ...

    @abstractmethod
    def play(self, steps: int) -> list[Any]:
        """Run for this many steps, and return what the plugin did."""

    @abstractmethod
    def get_state(self) -> State: ...

    @abstractmethod
    def set_state(self, state: State) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @classmethod
    def seeding(cls, subject: PluginUnderTest) -> None:
        with closing(cls(subject)) as first, closing(cls(subject)) as second:
            expect(
                are_equal(first.play(_STEPS), second.play(_STEPS)),
                "It does something else the second time, from the same seed",
                f"Draw all random numbers from {cls.source_of_randomness}, and keep nothing in the "
                "class or the module",
            )

    @classmethod
    def resume(cls, subject: PluginUnderTest) -> None:
        with (
            closing(cls(subject)) as unbroken,
            closing(cls(subject)) as resumed,
            TemporaryDirectory() as folder,
        ):
            for steps in (_STEPS + 1, 7, 11):  # a state may be wrong at some moments only
                unbroken.play(steps)
                (store := StateStore(Path(folder))).save(unbroken.get_state())
                resumed.set_state(store.fill(store.outline(), resumed.get_state()))
                expect(
                    are_equal(unbroken.play(_STEPS // 3), resumed.play(_STEPS // 3)),
                    "After a resume it behaves differently from an uninterrupted run",
                    "Give all that changes in `get_state`, with that of `super()`, and put it "
                    "back in `set_state`",
                )


class NumpyHarness(Harness):
    """Runs a replay or an exploration without Keras. As in real time, environments skip steps."""

    def _build(self, recipe: Recipe, table: str) -> None:
        environment = make_environment(recipe.env)
        self.setup = setup = reset_and_describe(recipe, environment)
        self.plugin, self.progress = create_plugin(recipe, table, setup), Progress()
        self._generators = {"kit": setup.rng, "plugin": self.plugin.setup.rng}
        at_random = random_policy(setup.spaces, setup.rng)

        def policy(view: View, q: QFunction) -> Array:
            is_warming_up = self.progress.steps < setup.warmup_steps
            return at_random(view, q) if is_warming_up else self._act(view)

        actor = Actor(setup.spaces, self._q, policy, count=setup.count, history=setup.history)
        self._rollout = Rollout(environment, actor)

    @abstractmethod
    def _q(self, observations: Observations) -> Array: ...

    @abstractmethod
    def _act(self, view: View) -> Array: ...

    @abstractmethod
    def _see(self, steps: Steps) -> Any:
        """Hand the steps to the plugin, and return what it did with them."""

    def play(self, steps: int) -> list[Any]:
        record, end = [], self.progress.steps + steps
        while self.progress.steps < end:
            is_one_busy = self.setup.count > 1 and self.setup.rng.random() < 0.2
            taken = self._rollout.step(np.arange(int(is_one_busy), self.setup.count))
            record.append(self._see(count_steps(self.progress, *taken)))
        return record

    def get_state(self) -> State:
        return {
            "progress": asdict(self.progress),
            "generators": seeds.get_generators(self._generators),
            "rollout": self._rollout.get_state(),
            "plugin": self.plugin.get_state(),
        }

    def set_state(self, state: State) -> None:
        self.progress = Progress(**state["progress"])
        seeds.set_generators(self._generators, state["generators"])
        self._rollout.set_state(state["rollout"])
        self.plugin.set_state(state["plugin"])

    def close(self) -> None:
        self._rollout.environment.close()
