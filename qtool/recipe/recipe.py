"""A validated recipe, and the keys in which it differs from another."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import tomli_w

from qtool.backend import Backend
from qtool.errors import InputError
from qtool.plugin import Callback, Options, Plan
from qtool.plugin.options import describe, to_table
from qtool.plugin.references import names_a_file
from qtool.recipe import tables
from qtool.recipe.kinds import SLOTS, Kind, without_our_name
from qtool.recipe.sources import Key, value_at

Core = TypeVar("Core", bound=Options)


@dataclass(frozen=True, kw_only=True)
class Choice(Generic[Core]):
    """A validated table that picks a plugin: its `kind` and its keys."""

    kind: Kind
    core: Core
    """The keys that qtool declares for this table, whatever its `kind`."""
    options: Options
    """The keys that the plugin declares."""
    origin: str = field(default="", compare=False)
    """The sources that wrote the table. Later error messages begin with this."""

    def create(self, setup: Any) -> Any:
        return self.kind.plugin(self.options, setup)

    def with_core(self, **changes: Any) -> Self:
        return replace(self, core=self.core.model_copy(update=changes))

    def to_table(self) -> dict[str, Any]:
        own = self.kind.options.model_fields
        core = {key: value for key, value in to_table(self.core).items() if key not in own}
        return {"kind": self.kind.name, **to_table(self.options), **core}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str = field(compare=False)
    seed: int
    backend: Backend | None
    env: Choice[tables.EnvTable]
    network: Choice[tables.NetworkTable]
    replay: Choice[tables.ReplayTable]
    exploration: Choice[Options]
    agent: Choice[tables.AgentTable]
    optimizer: Choice[tables.OptimizerTable]
    train: tables.TrainTable
    eval: tables.EvalTable
    eval_env: Choice[tables.EnvTable]
    """[env], with the overrides in [eval.env]."""
    callbacks: dict[str, Choice[Options]]
    """The callbacks that are turned on, by name, in the order written."""
    tune: dict[str, Any]

    @property
    def plugins(self) -> dict[str, Choice[Any]]:
        """The environment, network, replay buffer, exploration and agent, by table."""
        return {name: getattr(self, name) for name, slot in SLOTS.items() if slot.category}

    @property
    def has_an_environment(self) -> bool:
        """False for an offline run that has only its dataset."""
        is_unnamed = (
            getattr(self.env.options, "id", None) == "" and self.env.kind == SLOTS["env"].pick()
        )
        return not (self.train.offline and is_unnamed)

    @property
    def plan(self) -> Plan:
        has_memory = bool(self.network.core.memory)
        return Plan(
            count=self.env.core.count,
            history=self.env.core.history,
            gamma=self.agent.core.gamma,
            capacity=self.replay.core.capacity,
            batch_size=self.train.batch_size,
            warmup_steps=self.train.warmup_steps,
            every_steps=self.train.every_steps,
            updates=self.train.updates,
            batches_hold=self.replay.kind.plugin.gives,
            sequence_steps=self.replay.core.sequence_steps * has_memory,
            burn_in_steps=self.replay.core.burn_in_steps * has_memory,
        )

    def make_callbacks(self) -> dict[str, Callback]:
        """Construct the recipe's callbacks, by name."""
        callbacks = {}
        for name, choice in self.callbacks.items():
            cls, keywords = choice.kind.plugin, choice.options.model_dump(exclude_unset=True)
            arguments, keywords = ((choice.options,), {}) if cls.Options else ((), keywords)
            try:
                _check_the_constructor(cls, arguments, keywords)
                callbacks[name] = cls(*arguments, **keywords)
            except InputError as error:
                raise type(error)(f"{choice.origin}: callbacks.{name}: {error}") from error
        return callbacks

    def to_tables(self) -> dict[str, Any]:
        """Return every setting, with percentages converted to steps and paths made absolute."""
        eval_env = self.eval_env.to_table()
        callbacks = {name: choice.to_table() for name, choice in self.callbacks.items()}
        return {
            "seed": self.seed,
            **({"backend": self.backend} if self.backend else {}),
            **{name: getattr(self, name).to_table() for name in SLOTS},
            "train": to_table(self.train),
            "eval": to_table(self.eval) | {"env": {key: eval_env[key] for key in self.eval.env}},
            **({"callbacks": callbacks} if callbacks else {}),
            **({"tune": self.tune} if self.tune else {}),
        }

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_tables())


Identity = Callable[[str], str]
"""Reduces a "file.py:Name" to the part that is compared."""


def _name_only(reference: str) -> str:
    """Compare only the name, so that the file may move or be renamed."""
    return reference.rpartition(":")[2]


def _check_the_constructor(cls: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    try:
        inspect.signature(cls).bind(*arguments, **keywords)
    except TypeError as error:
        raise InputError(
            f"qtool cannot construct {cls.__name__}: {error}. With an `Options` class, write "
            "`__init__(self, options)`. Without one, name no argument `kind`."
        ) from error


def differences(old: dict[str, Any], new: dict[str, Any], identity: Identity = str) -> list[str]:
    """List the dotted keys whose values differ. A missing key counts as false."""
    found = []
    for key in {**old, **new}:
        before, after = old.get(key, False), new.get(key, False)
        if isinstance(before, dict) and isinstance(after, dict):
            found += [f"{key}.{inner}" for inner in differences(before, after, identity)]
        elif _comparable(before, identity) != _comparable(after, identity):
            found.append(key)
    return found


def changes_since(
    stored: dict[str, Any], recipe: Recipe, identity: Identity = _name_only
) -> list[str]:
    """List the keys that differ from a stored recipe, except new keys at their defaults."""
    choices: dict[Key, Choice[Any]] = {(name,): getattr(recipe, name) for name in SLOTS}
    choices |= {("callbacks", name): choice for name, choice in recipe.callbacks.items()}
    declared: dict[Key, list[Options]] = {("train",): [recipe.train], ("eval",): [recipe.eval]}
    declared |= {key: [choice.core, choice.options] for key, choice in choices.items()}
    old, new = ({"callbacks": {}, **deepcopy(side)} for side in (stored, recipe.to_tables()))
    for key, parts in declared.items():
        defaults = {k: about["default"] for p in parts for k, about in describe(type(p)).items()}
        if isinstance(table := value_at(old, key), dict):
            table |= {k: v for k, v in value_at(new, key).items() if v == defaults.get(k)} | table
    return differences(old, new, identity)


def _comparable(value: Any, identity: Identity) -> Any:
    if isinstance(value, dict):
        return {key: _comparable(item, identity) for key, item in value.items()}
    if isinstance(value, list):
        return [_comparable(item, identity) for item in value]
    return identity(value) if names_a_file(value) else without_our_name(value)
