"""Whether a recipe's parts suit its environment, found out before Keras is imported."""

from collections.abc import Iterator

from qtool.errors import InputError
from qtool.experience.spaces import Spaces
from qtool.plugin.base import Setup
from qtool.recipe.kinds import SLOTS, without_our_name
from qtool.recipe.recipe import Recipe
from qtool.training.memory import check_that_the_replay_fits

_USUAL = without_our_name(SLOTS["network"].default)


def check_that_the_parts_fit(recipe: Recipe, setup: Setup) -> None:
    check_that_the_network_fits(recipe, setup.spaces)
    check_that_the_replay_fits(recipe, setup)


def check_that_the_network_fits(recipe: Recipe, spaces: Spaces) -> None:
    for reason in _misfits(recipe, spaces):
        raise InputError(f"{recipe.network.origin}: {reason}")


def _misfits(recipe: Recipe, spaces: Spaces) -> Iterator[str]:
    kind, core = recipe.network.kind, recipe.network.core
    if kind.plugin.needs_a_picture and not core.convolve:
        yield f"network.kind = `{kind.name}` would get no picture. Set network.convolve = true."
    if all(leaf.picture_axis is None for leaf in spaces.leaves):
        lack = f"and there is none in {spaces.describe()}"
        if kind.plugin.needs_a_picture:
            yield (
                f"network.kind = `{kind.name}` is for pictures, {lack}. "
                f'Set network.kind = "{_USUAL}", or give it a larger picture.'
            )
        if core.center_pictures or core.picture_gain != 1:
            yield (
                f"network.center_pictures and network.picture_gain are for pictures, {lack}. "
                "Set them to false and 1."
            )
    yield from kind.plugin.misfits(recipe.network.options, spaces)
