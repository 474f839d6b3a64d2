"""Reads and validates a recipe: each table alone, and then the tables against each other."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic import ValidationError

from qtool.backend import if_keras_is_imported
from qtool.errors import InputError, suggest, warn
from qtool.experience.recurrence import MEMORY
from qtool.plugin import registry
from qtool.plugin.options import DEFAULT_RUN_STEPS, Options, ValidationContext
from qtool.plugin.references import names_a_file
from qtool.recipe.config import MergedConfig
from qtool.recipe.kinds import SLOTS, TABLES, slot_at, without_our_name
from qtool.recipe.messages import chief_problem, explain, unknown_key
from qtool.recipe.recipe import Choice, Recipe
from qtool.recipe.relocation import relocate_source, warn_of_those_in
from qtool.recipe.sources import Key, Source, locate, read_files, value_at
from qtool.recipe.tables import EnvTable, EvalTable, Limits, TopLevel, TrainTable

Model = TypeVar("Model", bound=Options)
OFFLINE = "offline"
"""The feature of an agent that does not rely on trying out the actions that it overrates."""
_CHANGEABLE_IN_EVAL = {"eval": ["cap_steps"], "network": ["kind"], "agent": ["kind"]}


def read_recipe(recipe: str | Path, overrides: Sequence[Source] = ()) -> Recipe:
    """Read the recipe at a path, or the shipped one of that name, and apply the overrides."""
    path = locate(recipe)
    return read_sources(path.stem, read_files(path), overrides)


def read_sources(name: str, files: Sequence[Source], overrides: Sequence[Source] = ()) -> Recipe:
    files, warnings = zip(*map(relocate_source, files), strict=True)
    sources = [*files, *overrides]
    backends = [source.tables["backend"] for source in sources if "backend" in source.tables]
    with if_keras_is_imported(backends[-1] if backends else None):  # by a plugin or a user's file
        config = MergedConfig(sources, main=files[-1])
        is_offline = value_at(config.tables, "train.offline") is True
        if is_offline and not config.table(("env",)).keys() & {"id", "kind"}:
            config = config.with_sources([replace(files[-1], tables={"env": {"id": ""}})])
        for of_a_file in warnings:
            warn_of_those_in(config.tables, of_a_file)
        result = _Reader(config).recipe(name)
    if config.dropped:
        warn(
            f"A new `kind` drops the old one's options: {', '.join(config.dropped)}. "
            "Set again any that the new one has too."
        )
    return result


def read_tables(name: str, tables: dict[str, Any]) -> Recipe:
    """Read a recipe back from the result of `Recipe.to_tables`."""
    return read_sources(name, [Source(name, Path(), tables)])


def read_for_evaluation(
    stored: Source, overrides: Sequence[Source]
) -> tuple[Choice[EnvTable], EvalTable]:
    """Read only [env] and [eval], so that no other plugin or callback is imported or needed."""
    config = MergedConfig([stored], main=stored)
    if _Reader(config).validate(("eval",), EvalTable).env:
        config = config.with_eval_env()
    reader = _Reader(config.with_sources(overrides))
    return reader.choice(("env",)), reader.validate(("eval",), EvalTable)


def read_env(config: MergedConfig) -> Choice[EnvTable]:
    return _Reader(config).choice(("env",))


def read_with_consent(
    stored: Source, changes: Source, consent: Callable[[list[str]], None]
) -> tuple[Choice[EnvTable], EvalTable]:
    """Read an untrusted checkpoint's [env] and [eval]. Ask `consent` about any code they run."""
    for name, table in changes.tables.items():
        is_allowed = isinstance(table, dict) and list(table) == _CHANGEABLE_IN_EVAL.get(name)
        if name != "env" and not is_allowed:
            raise InputError(
                f"{changes.label}: `{name}` has no effect on a trained agent. "
                "Only the keys of env, and eval.cap_steps, can be changed."
            )
    typed_kind = value_at(changes.tables, "env.kind")
    kind = value_at(stored.tables, "eval.env.kind") or value_at(stored.tables, "env.kind")
    if names_a_file(kind) and typed_kind is None:
        consent([f"import and run {kind}"])
    choice, settings = read_for_evaluation(stored, [changes])
    risks = choice.kind.plugin.risks(choice.options)  # those from `changes` need no consent
    with suppress(InputError):  # if the stored table is invalid alone, ask about every risk
        only_the_kind = replace(changes, tables={"env": {"kind": typed_kind}} if typed_kind else {})
        as_stored, _ = read_for_evaluation(stored, [only_the_kind])
        risks = [risk for risk in risks if risk in as_stored.kind.plugin.risks(as_stored.options)]
    if risks:
        consent(risks)
    return choice, settings


class _Reader:
    def __init__(self, config: MergedConfig, limits: Limits | None = None) -> None:
        self._config = config
        self._limits, self._count = limits or Limits(), 1

    def recipe(self, name: str) -> Recipe:
        config = self._config
        tables = [*SLOTS, "train", "eval", "callbacks", "tune"]
        self._refuse_unknown((), [*TopLevel.model_fields, "extends", *tables])
        if "extends" in config.tables:
            raise config.error(("extends",), "`extends` can only be written in a recipe file.")
        top = self.validate((), TopLevel, set(TopLevel.model_fields))
        self._limits = self.validate(("train",), Limits, set(Limits.model_fields))
        choices = {table: self.choice((table,)) for table in SLOTS}
        eval_env, self._count = choices["env"], choices["env"].core.count
        if self.validate(("eval",), EvalTable).env:
            config.resolve_aliases(("eval", "env"), config.with_eval_env().kind(("env",)))
            eval_env = _Reader(config.with_eval_env(), self._limits).choice(("env",))
        config.resolve_aliases(("tune",), choices["env"].kind)
        recipe = Recipe(
            name=name,
            seed=top.seed,
            backend=top.backend,
            train=self.validate(("train",), TrainTable),
            eval=self.validate(("eval",), EvalTable),
            eval_env=eval_env,
            callbacks=self._callbacks(),
            tune=config.table(("tune",)),
            **choices,
        )
        return _reconcile(recipe, config)

    def choice(self, key: Key) -> Choice[Any]:
        """Validate a table that has a `kind`."""
        config = self._config
        core, kind = slot_at(key).core, config.kind(key)
        config.resolve_aliases(key, kind)
        # A key that both declare goes to the plugin, so that a new key of qtool's breaks no plugin.
        option_keys = set(kind.options.model_fields)
        core_keys = set(core.model_fields) - option_keys
        self._refuse_unknown(key, ["kind", *core_keys, *option_keys])
        writers = {config.source_of((*key, name)).label: None for name in config.table(key)}
        choice: Choice[Any] = Choice(
            kind=kind,
            core=self.validate(key, core, core_keys),
            options=self.validate(key, kind.options, option_keys),
            origin=" and ".join(writers) or config.source_of(key).label,
        )
        most = kind.plugin.most_copies(choice.options) if key == ("env",) else None
        if most is None or choice.core.count <= most:
            return choice
        warn(f"env.count is lowered to {most}, the most that `{kind.name}` can run in parallel.")
        return choice.with_core(count=most)

    def validate(self, table: Key, model: type[Model], only: set[str] | None = None) -> Model:
        """Validate the table at a key, or `only` some keys of it."""
        config = self._config
        values = {k: v for k, v in config.table(table).items() if only is None or k in only}
        context = ValidationContext(
            run_steps=self._limits.steps or DEFAULT_RUN_STEPS,
            has_step_limit=bool(self._limits.steps),
            run_episodes=self._limits.episodes,
            env_count=self._count,
            folder_of=lambda text: config.folder_of(table, text),
        )
        try:
            return model.model_validate(values, context=context)
        except ValidationError as error:
            problem = chief_problem(error)
            key = (*table, *problem["loc"])
            problem["loc"] = config.as_written(key)[len(table) :]
            raise config.error(key, explain(table, model, problem)) from None

    def _callbacks(self) -> dict[str, Choice[Any]]:
        tables = self._config.tables.get("callbacks") or {}
        if not isinstance(tables, dict) or any(
            "." in name or not (isinstance(table, dict) or table is False)
            for name, table in tables.items()
        ):
            raise self._config.error(
                ("callbacks",),
                "each callback needs its own table with a name of your choice, [callbacks.NAME], "
                'that has its options and kind = "file.py:Name". With --set, write '
                "callbacks.NAME.kind=file.py:Name, or callbacks.NAME=false to turn one off.",
            )
        known = self._config.tables_written_in(("callbacks",))
        for name in sorted(tables.keys() - known):
            warn(f"callbacks.{name} = false turns off no callback. {suggest(name, known)}")
        return {n: self.choice(("callbacks", n)) for n in tables if tables[n] is not False}

    def _refuse_unknown(self, table: Key, known: list[str]) -> None:
        for name in self._config.table(table):
            if name not in known:
                raise self._config.error((*table, name), unknown_key((*table, name), known))


def _reconcile(recipe: Recipe, config: MergedConfig) -> Recipe:
    """Refuse tables that conflict, and apply the settings that one table implies for another."""
    _check_core_keys(recipe, config)
    if recipe.network.core.memory:
        label = f"{config.source_of(('network', 'memory')).label}: network.memory"
        needed = {table: [MEMORY] for table in ("replay", "agent")}
        check_features(recipe, label, needed, ", or set network.memory = false")
    _check_the_demonstrations(recipe, config)
    if recipe.env.kind.plugin.is_real_time:
        _check_for_real_time(recipe, config)
    callbacks = {f"callbacks.{name}": choice for name, choice in recipe.callbacks.items()}
    for table, choice in (recipe.plugins | callbacks).items():
        label = f"{choice.origin}: {table}.kind = `{choice.kind.name}`"
        check_features(recipe, label, choice.kind.plugin.required_features)
        for reason in choice.kind.plugin.conflicts(choice.options, recipe.plan):
            raise InputError(f"{choice.origin}: {reason}")
    if recipe.plan.batches_hold == "targets":
        return _without_a_target_network(recipe, config)
    # An inherited interval was meant for hard syncs. With soft ones the target would hardly move.
    is_new = config.overrides(("train", "target_tau"), ("train", "target_sync_updates"))
    return _with_sync(recipe, 1) if recipe.train.target_tau < 1 and is_new else recipe


def check_features(
    recipe: Recipe, label: str, required: Mapping[str, Collection[str]], or_else: str = ""
) -> None:
    """Refuse a recipe whose plugins lack the features, by table, that `label` requires.

    `or_else` is a further fix, to append to the message's own.
    """
    for table, features in required.items():
        if table not in recipe.plugins:
            fix = suggest(table, recipe.plugins)
            raise InputError(f"{label} has the unknown table `{table}` in required_features. {fix}")
        kind = recipe.plugins[table].kind
        needed = {features} if isinstance(features, str) else set(features)
        if missing := sorted(needed - set(kind.plugin.supported_features)):
            entries = (e for e in registry.installed() if TABLES[e.category] == table)
            able = [f'"{e.kind}"' for e in entries if needed <= set(e.plugin.supported_features)]
            fix = f"Set {table}.kind to {' or '.join(able)}" if able else "Install one that does"
            raise InputError(
                f"{label} needs support for `{'` and `'.join(missing)}`, which {table}.kind = "
                f"`{without_our_name(kind.name)}` does not list in its supported_features. "
                f"{fix}{or_else}."
            )


def _check_core_keys(recipe: Recipe, config: MergedConfig) -> None:
    replay, agent, count = recipe.replay.kind, recipe.agent.kind, recipe.env.core.count
    if replay.plugin.gives not in agent.plugin.accepts:
        raise config.error(
            ("replay", "kind"),
            f"replay.kind = `{replay.name}` gives {replay.plugin.gives}, but agent.kind = "
            f"`{agent.name}` learns from {' or '.join(agent.plugin.accepts)}. Change either.",
        )
    if recipe.replay.core.capacity < count:
        message = f"replay.capacity must hold a step of each environment: at least {count}."
        raise config.error(("replay", "capacity"), message)
    if recipe.eval_env.core.history != recipe.env.core.history:
        message = "eval.env.history cannot differ from env.history, which the network is built for."
        raise config.error(("eval", "env", "history"), message)


def _check_the_demonstrations(recipe: Recipe, config: MergedConfig) -> None:
    train, replay = recipe.train, recipe.replay.kind

    def refuse(key: str, message: str) -> NoReturn:
        raise config.error(("train", key), message)

    if train.demonstrations and recipe.network.core.memory and replay.plugin.gives == "targets":
        refuse(
            "demonstrations",
            f"With network.memory, train.demonstrations cannot join the batches of replay.kind = "
            f'`{replay.name}`. Set replay.kind = "uniform".',
        )
    if not train.offline:
        return
    if not train.demonstrations:
        refuse("offline", "train.offline needs data. Set train.demonstrations to a dataset.")
    label = f"{config.source_of(('train', 'offline')).label}: train.offline"
    check_features(recipe, label, {"agent": [OFFLINE]})
    if replay != SLOTS["replay"].pick():
        refuse("offline", 'train.offline samples uniformly. Set replay.kind = "uniform".')
    if not (train.steps or train.max_minutes):
        refuse(
            "offline", "train.offline plays no episodes. Set train.steps to a number of updates."
        )
    if train.imitation:
        refuse("imitation", "train.imitation is for learning online. Set it to false.")


def _check_for_real_time(recipe: Recipe, config: MergedConfig) -> None:
    reason = f"env.kind = `{recipe.env.kind.name}` plays in real time"
    if recipe.env.core.workers or recipe.eval_env.core.workers:
        message = f"{reason}, so its environments already run in parallel. Set env.workers = 0."
        raise config.error(("env", "workers"), message)
    if recipe.eval.stop_at is not None:
        raise config.error(
            ("eval", "stop_at"),
            f"eval.stop_at cannot stop the run: {reason}, and is evaluated only after training. "
            "Set it to false.",
        )


def _without_a_target_network(recipe: Recipe, config: MergedConfig) -> Recipe:
    reason = f"replay.kind = `{recipe.replay.kind.name}` computes its targets itself"
    if recipe.train.target_tau < 1:
        message = f"train.target_tau has no target network to move, as {reason}. Set it to 1."
        raise config.error(("train", "target_tau"), message)
    if recipe.train.target_sync_updates and "target_sync_updates" in config.table(("train",)):
        warn(f"There is no target network, as {reason}. Set train.target_sync_updates = 0.")
    return _with_sync(recipe, 0)


def _with_sync(recipe: Recipe, updates: int) -> Recipe:
    return replace(recipe, train=recipe.train.model_copy(update={"target_sync_updates": updates}))
