"""The recipes that an experiment compares."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import prod

from qtool.backend import choose_backend
from qtool.errors import InputError
from qtool.recipe.reader import read_recipe
from qtool.recipe.recipe import Recipe
from qtool.recipe.sources import Source, from_overrides, locate, parse_assignment

MAX_ARMS = 1000


def read_arms(
    recipes: Sequence[str], overrides: Sequence[Source], vary: Sequence[str]
) -> list[Recipe]:
    """Each recipe with each combination of the varied values, named for what it is."""
    choices = [_choices(text) for text in vary]
    if (count := len(recipes) * prod(map(len, choices))) > MAX_ARMS:
        raise InputError(f"That makes {count:,} recipes, and the limit is {MAX_ARMS:,}. Vary less.")
    if len({values[0].partition("=")[0] for values in choices}) < len(choices):
        raise InputError("--vary has a key twice. Give all its values in one: --vary KEY=A,B,C.")
    stems = [locate(recipe).stem for recipe in recipes]
    arms: list[Recipe] = []
    for recipe, stem in zip(recipes, stems, strict=True):
        for assignments in product(*choices):
            varied = from_overrides(dict(map(parse_assignment, assignments)), "--vary")
            arm = read_recipe(recipe, [*overrides, varied])
            name = " ".join([stem if stems.count(stem) == 1 else recipe, *assignments])
            if any(name == other.name for other in arms):
                raise InputError(f"`{name}` is there twice. Name each recipe and each value once.")
            arms.append(replace(arm, name=name, backend=choose_backend(arm.backend)))
    return arms


def _choices(text: str) -> list[str]:
    """KEY=A,B as KEY=A and KEY=B. A comma within brackets or quotes belongs to its value."""
    key, _, listed = (part.strip() for part in text.partition("="))
    values, depth = [""], 0
    for token in re.findall(r"""\"[^"]*"|'[^']*'|.""", listed):
        depth += (token in "[{") - (token in "]}")
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    if not (key and all(value.strip() for value in values)):
        raise InputError(f"--vary {text}: write KEY=A,B, as in --vary replay.n_step=1,3.")
    if key == "seed":
        raise InputError("--vary seed: every recipe gets several seeds already, by --seeds.")
    return [f"{key}={value.strip()}" for value in values]
