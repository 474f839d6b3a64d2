"""Whether tables that are each right also fit together."""

import warnings
from dataclasses import replace

from qtool.errors import InputError, QtoolWarning
from qtool.recipe.draft import Draft
from qtool.recipe.recipe import Recipe


def reconcile(recipe: Recipe, draft: Draft) -> Recipe:
    """Refuse a combination that has no meaning, and settle what one table implies for another."""
    _check_the_core(recipe, draft)
    if recipe.env.kind.plugin.is_real_time:
        _check_for_real_time(recipe, draft)
    for choice in recipe.plugins.values():
        for reason in choice.kind.plugin.conflicts(choice.options, recipe.plan):
            raise InputError(f"{choice.origin}: {reason}")
    if recipe.plan.batches_hold == "targets":
        return _without_a_target(recipe, draft)
    # An inherited interval was meant for whole copies. Small moves at it would freeze the target.
    is_new = draft.overrules(("train", "target_tau"), ("train", "target_sync_updates"))
    return _with_sync(recipe, 1) if recipe.train.target_tau < 1 and is_new else recipe


def _check_the_core(recipe: Recipe, draft: Draft) -> None:
    replay, agent = recipe.replay.kind, recipe.agent.kind
    if replay.plugin.gives not in agent.plugin.accepts:
        raise draft.error(
            ("replay", "kind"),
            f"replay.kind = `{replay.name}` gives {replay.plugin.gives}, but agent.kind = "
            f"`{agent.name}` learns from {' or '.join(agent.plugin.accepts)}. Change either.",
        )
    if recipe.replay.core.capacity < recipe.env.core.count:
        raise draft.error(
            ("replay", "capacity"),
            f"replay.capacity must hold a step of each copy: at least {recipe.env.core.count}.",
        )
    if recipe.eval_env.core.history != recipe.env.core.history:
        raise draft.error(
            ("eval", "env", "history"),
            "eval.env.history cannot differ from env.history, which the network is built for.",
        )


def _check_for_real_time(recipe: Recipe, draft: Draft) -> None:
    reason = f"env.kind = `{recipe.env.kind.name}` plays in real time"
    if recipe.env.core.workers or recipe.eval_env.core.workers:
        raise draft.error(
            ("env", "workers"),
            f"{reason}, so its copies already play at once. Set env.workers = 0.",
        )
    if recipe.eval.stop_at is not None:
        raise draft.error(
            ("eval", "stop_at"),
            f"eval.stop_at cannot stop the run: {reason}, and is evaluated only after training. "
            "Set it to false.",
        )


def _without_a_target(recipe: Recipe, draft: Draft) -> Recipe:
    train = recipe.train
    reason = f"replay.kind = `{recipe.replay.kind.name}` computes its targets itself"
    if train.target_tau < 1:
        raise draft.error(
            ("train", "target_tau"),
            f"train.target_tau has no target network to move, as {reason}. Set it to 1.",
        )
    if train.target_sync_updates and "target_sync_updates" in draft.table("train"):
        warnings.warn(
            f"There is no target network, as {reason}. Set train.target_sync_updates = 0.",
            QtoolWarning,
            stacklevel=1,
        )
    return _with_sync(recipe, 0)


def _with_sync(recipe: Recipe, updates: int) -> Recipe:
    return replace(recipe, train=recipe.train.model_copy(update={"target_sync_updates": updates}))
