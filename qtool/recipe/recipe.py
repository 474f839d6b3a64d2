"""A whole recipe, validated."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import tomli_w

from qtool.backend import Backend
from qtool.plugin.base import Plan
from qtool.plugin.options import Options, to_table
from qtool.recipe import tables
from qtool.recipe.kinds import SLOTS, Kind

Core = TypeVar("Core", bound=Options)


@dataclass(frozen=True, kw_only=True)
class Choice(Generic[Core]):
    """A table that picks a plugin."""

    kind: Kind
    core: Core
    """The keys that the core owns."""
    options: Options
    """The keys that the plugin owns."""
    origin: str = field(default="", compare=False)
    """Where it was written, for a message about what the plugin then finds wrong."""

    def create(self, setup: Any) -> Any:
        return self.kind.plugin(self.options, setup)

    def with_core(self, **changes: Any) -> Self:
        return replace(self, core=self.core.model_copy(update=changes))

    def to_table(self) -> dict[str, Any]:
        core = to_table(self.core)
        for key in self.kind.options.model_fields:
            core.pop(key, None)
        return {"kind": self.kind.name, **to_table(self.options), **core}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str = field(compare=False)
    seed: int
    backend: Backend | None
    env: Choice[tables.EnvTable]
    network: Choice[tables.NetworkTable]
    replay: Choice[tables.ReplayTable]
    exploration: Choice[tables.ExplorationTable]
    agent: Choice[tables.AgentTable]
    optimizer: Choice[tables.OptimizerTable]
    train: tables.TrainTable
    eval: tables.EvalTable
    eval_env: Choice[tables.EnvTable]
    """[env] with [eval.env] laid over it."""
    tune: dict[str, Any]

    @property
    def plugins(self) -> dict[str, Choice[Any]]:
        """By table."""
        return {name: getattr(self, name) for name, slot in SLOTS.items() if slot.category}

    @property
    def plan(self) -> Plan:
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
        )

    def to_tables(self) -> dict[str, Any]:
        """Every setting, with shares as steps and paths made absolute."""
        eval_env = self.eval_env.to_table()
        return {
            "seed": self.seed,
            **({"backend": self.backend} if self.backend else {}),
            **{name: getattr(self, name).to_table() for name in SLOTS},
            "train": to_table(self.train),
            "eval": to_table(self.eval) | {"env": {key: eval_env[key] for key in self.eval.env}},
            **({"tune": self.tune} if self.tune else {}),
        }

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_tables())
