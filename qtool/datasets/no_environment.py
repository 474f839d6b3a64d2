"""What a run has for an environment when it learns from a dataset alone."""

from collections.abc import Sequence

import numpy as np

from qtool.datasets.files import Dataset
from qtool.errors import InputError
from qtool.experience.spaces import MASK_KEY
from qtool.plugin import Array, Environment, EnvironmentSetup, Observations, Spaces, Steps, View
from qtool.recipe.recipe import Choice
from qtool.recipe.tables import EnvTable


class NoEnvironment(Environment):
    """Has a dataset's spaces, and tells whether it has masks. It cannot be stepped."""

    def __init__(self, dataset: Dataset, choice: Choice[EnvTable]) -> None:
        super().__init__(choice.options, EnvironmentSetup())
        self.spaces = spaces_of(dataset, choice)
        first = next(dataset.episodes(), None)
        has_masks = self.spaces.mask_in_observation or bool(first and MASK_KEY in first.infos)
        self.is_masked = has_masks and getattr(choice.options, "action_mask", True)

    def reset(self, seeds: Sequence[int]) -> None:
        pass

    def observe(self, copies: Array) -> View:
        """Return a view of no environments."""
        masks = np.zeros((0, self.spaces.actions.count), bool) if self.is_masked else None
        seen = Observations(frames={}, masks=masks)
        return View(copies=copies[:0], observations=seen, first=np.zeros(0, bool))

    def step(self, actions: Array) -> Steps:
        raise NotImplementedError("A dataset cannot be played.")


def spaces_of(dataset: Dataset, choice: Choice[EnvTable]) -> Spaces:
    """Convert a dataset's own spaces, with the bins that [env] asks for."""
    keys = {key: getattr(choice.options, key, None) for key in ("bins", "action_range", "factored")}
    try:
        return Spaces.from_gymnasium(dataset.observation_space, dataset.action_space, **keys)
    except InputError as error:
        raise InputError(f"{dataset.path}: {error}") from error
