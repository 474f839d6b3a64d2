"""Checks that the tables of a recipe, each valid alone, also work together."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from qtool.errors import InputError, suggest, warn
from qtool.plugin import registry
from qtool.recipe.config import MergedConfig
from qtool.recipe.kinds import TABLES, without_our_name
from qtool.recipe.recipe import Recipe


def reconcile(recipe: Recipe, config: MergedConfig) -> Recipe:
    """Refuse tables that conflict, and apply the settings that one table implies for another."""
    _check_core_keys(recipe, config)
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


def check_features(recipe: Recipe, label: str, required: Mapping[str, Collection[str]]) -> None:
    """Refuse a recipe whose plugins lack the features, by table, that `label` requires."""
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
                f"`{without_our_name(kind.name)}` does not list in its supported_features. {fix}."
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
