"""Saying what is wrong with a finished run's result, why, and what to try."""

import math
from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from qtool.recipe.inline import inline_toml
from qtool.runs.formatting import number
from qtool.runs.result import Diagnosis, Run
from qtool.training.aliasing import ALIASING, Aliasing, find_aliasing, remedy
from qtool.training.curve import Curve
from qtool.training.trainer import recent_slots

if TYPE_CHECKING:
    from qtool.training.session import Session

_LIMITS = ("steps", "episodes", "max_minutes")
_VALUES_SAMPLED, _LEAST_SHARE_BEYOND = 256, 0.25
_MOSTLY_CHANCE = 0.8
_A_GUESS = Aliasing(history=24, needs_memory=True)


def diagnose(session: "Session", result: Run) -> list[Diagnosis]:
    """Return a verdict on the evaluations, followed by the causes that the run's data show."""
    curve, goal = session.evaluation.curve, session.loop.environment.solved_return
    is_over = result.stop_reason in (*_LIMITS, "plateau") and result.updates
    if not (is_over and curve.points and curve.random and result.solved_at_step is None):
        return []
    if goal is not None and result.best_return is not None and result.best_return >= goal:
        return []
    is_random, causes = not curve.beats_random, list(_causes(session, result, curve))
    if is_random:
        message = "The agent is not clearly better than random play."
        if causes:
            return [Diagnosis("random", message), *causes]
        message += " The run's data show no cause, so it may need more steps."
        return [Diagnosis("random", message, _longer(session, result))]
    if curve.has_collapsed:
        message = (
            f"The return collapsed from {number(curve.highest.mean)} at step "
            f"{curve.highest.step:,} to {number(curve.points[-1].mean)}, so use best.keras and "
            "not last.keras. Too high a learning rate is the usual cause."
        )
        return [Diagnosis("collapsed", message, [] if causes else _slower(session)), *causes]
    if result.stop_reason in _LIMITS and curve.is_rising:
        message = f"The return was still rising when train.{result.stop_reason} ended the run."
        return [Diagnosis("rising", message, _longer(session, result)), *causes]
    return causes


def _causes(session: "Session", result: Run, curve: Curve) -> Iterator[Diagnosis]:
    if session.loop.is_offline or not result.steps:  # they are all found in the agent's own steps
        return
    is_random = not curve.beats_random
    if is_random and (found := _no_reward(session)):
        yield found
        return
    if (is_random or curve.has_collapsed) and (found := _values_beyond_the_rewards(session)):
        yield found
    if session.loop.environment.opponent_description:  # a game has its own test of this
        return
    aliasing = find_aliasing(session.loop.trainer.replay.ring)
    recipe = session.recipe
    if fix := remedy(recipe, aliasing):
        yield Diagnosis("aliasing", f"{ALIASING} {fix[0]}", _with("train", fix[1]))
    elif found := _loop(session, result):
        yield found
    elif is_random and aliasing.unexplained > _MOSTLY_CHANCE and (fix := remedy(recipe, _A_GUESS)):
        yield Diagnosis(
            "aliasing",
            "The observations do not tell states apart, or the rewards are a matter of chance: "
            "equal observations and actions gave rewards as different as any others. Add to the "
            "observation what the reward depends on, or let the agent remember.",
            _with("train", fix[1]),
        )


def _no_reward(session: "Session") -> Diagnosis | None:
    ring, exploration = session.loop.trainer.replay.ring, session.recipe.exploration
    rewards = ring.rewards[ring.is_step]
    if not rewards.size or np.ptp(rewards) or (rewards[0] and ring.terminal[ring.is_step].any()):
        return None
    seen = "the same reward, and no episode terminated" if rewards[0] else "a reward of 0"
    settings: dict[str, object] = {"exploration.share": 0.7}
    if exploration.kind.name != "novelty":
        settings = {"exploration.kind": "novelty", "exploration.share": 0.3}
    return Diagnosis(
        "no_reward",
        f"No reward was seen to learn from: all {len(rewards):,} steps in the replay buffer had "
        f"{seen}. Check that the goal can be reached within the time limit, reward progress "
        "towards it, or explore more.",
        _with("train", settings),
    )


def _values_beyond_the_rewards(session: "Session") -> Diagnosis | None:
    recipe, ring = session.recipe, session.loop.trainer.replay.ring
    slots, gamma = recent_slots(ring), recipe.agent.core.gamma
    if not slots.size or getattr(recipe.agent.options, "munchausen", None):  # it adds an entropy
        return None
    last, others = (ring.rewards[ring.is_step & (ring.terminal == end)] for end in (True, False))

    def furthest(sign: int) -> float:
        at_the_end, on_the_way = (float((sign * r).max(initial=0)) for r in (last, others))
        horizon = 1 / (1 - gamma) if gamma < 1 else math.inf
        return sign * (at_the_end + (on_the_way and on_the_way * horizon))

    low, high = furthest(-1) or 0.0, furthest(1)
    if ring.signs is not None:  # what one player gains, the other loses
        low, high = min(low, -high), max(high, -low)
    seen = ring.observations(slots[:: len(slots) // _VALUES_SAMPLED + 1])
    values = session.loop.setup.spaces.actions.best_value(session.loop.learner.q(seen), seen.masks)
    slack = max(abs(bound) for bound in (low, high, 0) if math.isfinite(bound)) / 2
    beyond = values[(values < low - slack) | (values > high + slack)]
    if not slack or len(beyond) < _LEAST_SHARE_BEYOND * len(values):
        return None
    return Diagnosis(
        "values",
        f"Q-values reach {number(max(beyond, key=abs))}, but the rewards allow only {number(low)} "
        f"to {number(high)}. They have diverged, or the rewards are too small for the network.",
        _slower(session, {"network.normalize_values": True, "agent.gamma": min(gamma, 0.99)}),
    )


def _loop(session: "Session", result: Run) -> Diagnosis | None:
    looping, exploring = session.evaluation.share_in_a_loop, result.mean_return
    recent = [point.mean for point in session.evaluation.curve.points[-3:]]
    if looping < 0.5 or exploring is None or exploring <= max(recent):
        return None
    return Diagnosis(
        "loop",
        f"The greedy policy repeats the same observations until the time limit, in {looping:.0%} "
        f"of its episodes. It scores {number(fmean(recent))}, and {number(exploring)} while it "
        "explores. A cost for each step helps it to learn better, and so does env.mask_no_ops if "
        "some actions change nothing. Until then, some random actions get it out.",
        ["eval", "--epsilon", "0.1"],
    )


def _slower(session: "Session", settings: dict[str, object] | None = None) -> list[str]:
    rate = session.loop.trainer.learning_rate.at(session.progress)
    lower = float(f"{rate / 4:.1e}") or 1e-4
    return _with("train", {"optimizer.learning_rate": lower, **(settings or {})})


def _longer(session: "Session", result: Run) -> list[str]:
    if session.recipe.eval.patience_steps and result.stop_reason in ("plateau", "max_minutes"):
        return ["resume"]
    limit = getattr(session.recipe.train, result.stop_reason)
    return _with("resume", {f"train.{result.stop_reason}": 2 * limit})


def _with(command: str, settings: dict[str, object]) -> list[str]:
    texts = (f"{k}={v if isinstance(v, str) else inline_toml(v)}" for k, v in settings.items())
    return [command, *(word for text in texts for word in ("--set", text))]
