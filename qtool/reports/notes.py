"""The sentences that say what a report's numbers are of."""

from collections.abc import Iterator, Sequence
from pathlib import PureWindowsPath
from statistics import fmean
from typing import Any

from qtool.experiments.statistics import environment_of
from qtool.plugin.references import names_a_file
from qtool.recipe.sources import value_at
from qtool.reports.logs import Group
from qtool.runs.formatting import number

_SHAPING = ("env.reward_clip", "env.action_cost", "env.learning_reward", "agent.munchausen")
_MOST_NAMED = 10


def environments(groups: Sequence[Group]) -> list[str]:
    """Name each environment, with the return of random play."""
    alike: dict[str, list[Group]] = {}
    for group in groups:
        env = group.tables["env"]
        trained, scored = _name(env), _name(env | group.tables["eval"].get("env", {}))
        name = trained if trained == scored else f"{trained}, evaluated in {scored}"
        alike.setdefault(name or "none", []).append(group)
    return [
        f"Environment: {name}{f' (for {_names(these)})' * (len(alike) > 1)}. {_baseline(these)}"
        for name, these in alike.items()
    ]


def _name(env: dict[str, Any]) -> str:
    name = environment_of(env)
    return PureWindowsPath(name).name if names_a_file(name) else name  # it reads both separators


def _names(groups: Sequence[Group]) -> str:
    more = f" and {len(groups) - _MOST_NAMED:,} more" if groups[_MOST_NAMED:] else ""
    return ", ".join(group.name for group in groups[:_MOST_NAMED]) + more


def _baseline(groups: Sequence[Group]) -> str:
    """Give the return of random play: as a range, if the recipes set up the environment unalike."""
    known = [group for group in groups if group.random_return is not None]
    if not (returns := [group.random_return or 0.0 for group in known]):
        return "Random play was not scored."
    setups = [(group.tables["env"], group.tables["eval"].get("env")) for group in known]
    is_one = all(setup == setups[0] for setup in setups)
    ends = [fmean(returns)] if is_one else [min(returns), max(returns)]
    return f"Random play scores {' to '.join(dict.fromkeys(map(number, ends)))}."


def stale_scores(groups: Sequence[Group]) -> Iterator[str]:
    for group in groups:
        command = "tune" if group.is_of_a_study else "experiment"
        if seeds := ", ".join(map(str, sorted(group.stale_seeds))):
            yield (
                f"{group.name}: seed {seeds} has changed since it was scored, so its score is left "
                f"out. Repeat `qtool {command}` to score it."
            )


def diagnoses(groups: Sequence[Group]) -> Iterator[str]:
    """Yield each diagnosis once for a recipe, in the words of the first seed that has it."""
    for group in [group for group in groups if not group.is_of_a_study]:
        for name in dict.fromkeys(name for run in group.runs for name in run.advice):
            first, *others = (run for run in group.runs if name in run.advice)
            alike = f" (and {len(others)} more of {len(group.runs)})" * bool(others)
            yield f"{group.name}, seed {first.seed}{alike}: {first.advice[name]}"


def shaping_keys(tables: dict[str, Any]) -> list[str]:
    """Return the keys that change the rewards for learning by more than a factor."""
    return [key for key in _SHAPING if value_at(tables, key)]


def units_of_values(groups: Sequence[Group]) -> str:
    units = "Values are discounted sums of rewards in the environment's units"
    if any(group.tables["env"].get("reward_scale", 1) != 1 for group in groups):
        units += ": the network's outputs divided by env.reward_scale"
    keys = dict.fromkeys(key for group in groups for key in shaping_keys(group.tables))
    shaped = (
        f" The rewards are shaped by {', '.join(keys)}, so the values do not predict the return."
    )
    return f"{units}.{shaped * bool(keys)} They include any bonus that a plugin adds for learning."
