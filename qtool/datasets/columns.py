"""Finding the role of each of a table's columns."""

import re
from collections.abc import Mapping

import numpy as np

from qtool.datasets.tables import Table
from qtool.errors import InputError, suggest, warn

ROLES = {
    "observation": r"(observations?|obs|states?)(_.*|\d+)?|[os]_?\d*",
    "next_observation": r"(next|new)_?(observations?|obs|states?|[os]$)(_.*|\d+)?|s_prime.*",
    "action": r"(actions?|act|a)(_?\d+)?",
    "reward": r"rewards?|rew|r",
    "terminated": r"(is_)?(terminated|terminals?|terminations?)",
    "truncated": r"(is_)?(truncated|truncations?|time_?outs?)",
    "done": r"(is_)?dones?",
    "episode": r"(episodes?|ep|trajectory|traj)(_?(id|idx|index|number|no))?|env_?(id|idx|index)",
    "step": r"(time_?)?step(_?(id|idx|index|number|no))?|t",
    "mask": r"(action_)?masks?(_?\d+)?",
}
"""What the usual names of each role's columns look like, in lower case and with underscores."""
_OF_SEVERAL_COLUMNS = ("observation", "next_observation", "action", "mask", "episode")
_ROW_LABELS = re.compile(r"unnamed_\d+|index|id|row|seed|timestamp|date|datetime")


def plain(name: str) -> str:
    """Spell a name in lower case and with underscores."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name.replace("'", "_prime"))
    return re.sub(r"[\W_]+", "_", spaced.lower()).strip("_")


def role_of(name: str) -> str | None:
    return next((role for role in ROLES if re.fullmatch(ROLES[role], plain(name))), None)


def columns_by_role(table: Table, named: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Guess the columns of each role that is not `named`. The role "unused" has the others."""
    for role in named.keys() - ROLES.keys():
        raise InputError(f"--column: there is no role `{role}`. {suggest(role, ROLES)}")
    for name in (name for own in named.values() for name in own if name not in table.names):
        raise InputError(f"{table.path} has no column `{name}`. {suggest(name, table.names)}")
    free = [name for name in table.names if not any(name in own for own in named.values())]
    by_plain = {plain(name): name for name in free}

    def next_of(name: str) -> str | None:
        own = plain(name)
        first, _, rest = own.partition("_")
        forms = (f"next_{own}", f"{own}_next", f"new_{own}", f"{own}_prime", f"{first}_next_{rest}")
        return next((by_plain[form] for form in forms if form in by_plain), None)

    later = {next_of(name) for name in table.names}
    unnamed = [name for name in free if name not in later or role_of(name) != "observation"]
    found = {r: _in_order([n for n in unnamed if role_of(n) == r]) for r in ROLES} | dict(named)
    if "step" not in named:
        spelt_out = [name for name in found["step"] if plain(name) != "t"]
        found["step"] = spelt_out or [name for name in found["step"] if _may_be_time(table, name)]
    taken = {name for own in found.values() for name in own} | later
    others = [name for name in free if name not in taken and role_of(name) not in named]
    others = [name for name in others if not _ROW_LABELS.fullmatch(plain(name))]
    if not found["observation"]:
        found["observation"] = list(filter(next_of, others)) or [
            name for name in others if not (table.is_text(name) and _are_all_different(table, name))
        ]
    following = list(map(next_of, found["observation"]))
    if "next_observation" not in named and not found["next_observation"] and all(following):
        found["next_observation"] = list(map(str, following))
    for role in (role for role in ("action", "observation") if not found[role]):
        raise InputError(
            f"{table.path} has no column for the {role}, among {', '.join(table.names)[:300]}. "
            f"Name it with --column {role}=NAME."
        )
    for role in (r for r in ROLES if len(found[r]) > 1 and r not in _OF_SEVERAL_COLUMNS):
        raise InputError(
            f"{table.path} has several columns for `{role}`: {', '.join(found[role])}. "
            f"Choose one with --column {role}=NAME."
        )
    found["unused"] = [n for n in table.names if not any(n in own for own in found.values())]
    if "observation" not in named:
        left_out = [n for n in others if n in found["unused"] and not table.is_text(n)]
        if left_out:
            warn(
                f"The observation is {', '.join(found['observation'])[:200]}, without "
                f"{', '.join(left_out)[:200]}. To choose, add --column observation=NAME,NAME."
            )
    return {role: names for role, names in found.items() if names}


def _may_be_time(table: Table, name: str) -> bool:
    """A `T` is as often a temperature, so it must count from 0 or 1."""
    if table.dates(name) is not None:
        return True
    return not table.is_text(name) and np.nanmin(table.numbers(name)) in (0, 1)


def _are_all_different(table: Table, name: str) -> bool:
    return len(set(map(str, table.labels(name)))) > len(table) / 2


def _in_order(names: list[str]) -> list[str]:
    """Sort names that differ only in their numbers, so that obs_10 follows obs_9."""
    if len({re.sub(r"\d+", "", name) for name in names}) > 1:
        return names
    return sorted(names, key=lambda name: list(map(int, re.findall(r"\d{1,9}", name))))
