"""Saving a run's checkpoints and its state."""

from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from qtool.experience.records import State
from qtool.experience.spaces import spaces_to_json
from qtool.recipe.recipe import Recipe
from qtool.runs import checkpoint
from qtool.runs.folder import RunFolder
from qtool.runs.state_store import StateStore
from qtool.runs.value_map import write_map
from qtool.training.loop import Loop


class Saver:
    """Weights that are not finite are refused, so the last good files stay."""

    def __init__(self, recipe: Recipe, loop: Loop, folder: RunFolder) -> None:
        self._recipe, self._loop, self._folder = recipe, loop, folder

    @cached_property
    def _description(self) -> checkpoint.Description:
        recipe, env = self._recipe, self._recipe.eval_env
        providers = {table: choice.kind.provider for table, choice in recipe.plugins.items()}
        versions = {name: version(name) for name in set(providers.values()) if name}
        return checkpoint.Description(
            recipe=recipe.to_tables(),
            spaces=self._loop.environment.spaces,
            history=recipe.env.core.history,
            steps=0,
            providers={
                table: {"name": name, "version": versions[name]}
                for table, name in providers.items()
                if name
            },
            preprocessing=list(env.kind.plugin.preprocessing(env.options)),
        )

    def save_best(self) -> None:
        self._save(self._folder.best, self._loop.progress.steps)
        self._map_the_best()

    def save_last(self, steps: int, *, is_best: bool, is_numbered: bool = False) -> None:
        self._save(self._folder.last, steps)
        if is_numbered and (keep := self._recipe.train.keep_checkpoints):
            self._folder.keep_last(steps, keep=keep)
        if is_best:
            self._folder.make_last_the_best()
            self._map_the_best()

    def _map_the_best(self) -> None:
        loop = self._loop
        if not loop.exploration.setup.masked:  # which actions a state allows is not known
            write_map(self._folder.map, loop.learner.q, loop.environment, loop.env_settings.history)
        loop.learning.stopwatch.lap("saving")

    def save_state(self, session: State) -> None:
        """With the recipe and the spaces, which `resume` holds the next part of the run to."""
        spaces = spaces_to_json(self._loop.environment.spaces)
        state = {"recipe": self._recipe.to_tables(), "spaces": spaces, "session": session}
        StateStore(self._folder.state).save(state)
        self._loop.learning.stopwatch.lap("saving")

    def _save(self, path: Path, steps: int) -> None:
        description = replace(self._description, steps=steps)
        checkpoint.save(self._loop.learner.q_model(), description, path)
        self._loop.learning.stopwatch.lap("saving")
