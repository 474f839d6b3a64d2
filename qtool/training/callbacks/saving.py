"""The callback that saves checkpoints and the state for resuming."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING

from qtool import seeds
from qtool.errors import Diverged, warn
from qtool.experience.spaces import spaces_to_json
from qtool.plugin import Callback, State
from qtool.recipe.tables import TrainTable
from qtool.runs import checkpoint
from qtool.runs.atomic import WriteError
from qtool.runs.logs import ReplacedCsv
from qtool.runs.state_store import StateStore
from qtool.training.callbacks.evaluation import BestPolicy
from qtool.training.callbacks.values import write_map
from qtool.training.timing import next_multiple

if TYPE_CHECKING:
    from qtool.training.session import Session


class Saver(Callback):
    """Saves the run periodically. Weights that are not finite are refused, so good files stay."""

    run: "Session"

    def __init__(self, train: TrainTable) -> None:
        self.every_steps = train.checkpoint_every_steps
        self.every_episodes = train.checkpoint_every_episodes
        self.every_seconds = 60 * (train.checkpoint_every_minutes or 0)
        self._saved_step = 0
        self._store: StateStore | None = None
        self._unannounced: list[int] = []
        """The steps of the finished saves for which `on_save` has not been called yet."""

    def on_start(self) -> None:
        self._previous = copy(self.run.progress)

    def on_interval(self) -> None:
        before, now = self._previous, self.run.progress
        if now != before:  # else the run has just been resumed from this very save
            self._previous = copy(now)
            self.save(
                is_numbered=now.steps >= next_multiple(self.every_steps, before.steps)
                or now.episodes >= next_multiple(self.every_episodes, before.episodes)
            )

    def on_training_end(self) -> None:
        if self.run.loop.environment.is_real_time:  # its final evaluation takes minutes
            self.save()

    def save(self, *, is_numbered: bool = False) -> None:
        """Save last.keras and the state."""
        loop = self.run.loop
        self.run.logger.flush()  # which cannot fail, and gives a killed run the rows of its state
        self._in_the_folder(self._check_the_best)
        state = self.run.get_state()
        if loop.runner.mode == "background":  # the run goes on while the state is written
            state = deepcopy(state)
        loop.runner.submit(self._in_the_folder, lambda: self._write(state, is_numbered))
        loop.stopwatch.lap("saving")
        self.announce_saves()

    def announce_saves(self) -> None:
        """Call `on_save` on this thread, even for a save that was written in the background."""
        while self._unannounced:
            self._unannounced.pop()
            self.run.emit("on_save")

    def save_best(self) -> None:
        run = self.run
        self._in_the_folder(lambda: self.save_weights(run.folder.best, run.progress.steps))
        self._map_the_values()
        self.run.loop.stopwatch.lap("saving")

    def save_after(self, error: BaseException) -> None:
        """Save what an exception has left intact, and note on it where `resume` continues."""
        run, steps = self.run, self.run.progress.steps
        with suppress(Exception):
            if not isinstance(error, Diverged):
                self._rescue_the_weights(error)
        with suppress(Exception):
            run.logger.flush()
            restart = seeds.integers(run.recipe.seed, "restart", run.loop.setup.count, steps)
            if not isinstance(error, WriteError | Diverged) and run.loop.recover(restart):
                self.save()
        error.add_note(
            f"The run stopped after step {steps:,}. "
            f"`qtool resume` continues {run.run_dir} from step {self._saved_step:,}."
        )

    def _rescue_the_weights(self, error: BaseException) -> None:
        """Save last.keras: in the run folder, or else in the system's temporary folder."""
        steps = self.run.progress.steps
        try:
            self._in_the_folder(lambda: self._save_last(steps))
        except WriteError:
            self.save_weights(path := Path(mkdtemp(prefix="qtool-"), "last.keras"), steps)
            error.add_note(f"The latest weights are in {path}, for `eval` or `train --init-from`.")

    def _in_the_folder(self, job: Callable[[], None]) -> None:
        """Run a job that uses the run folder, and repeat it if the folder moved meanwhile."""
        folder = self.run.folder
        folder.follow()
        try:
            job()
        except WriteError:
            if not folder.follow():
                raise
            job()
        finally:
            self.run.run_dir = folder.path

    def _check_the_best(self) -> None:
        run = self.run
        if run.evaluation.best.step is not None and not run.folder.best.exists():
            run.evaluation.best = BestPolicy()
            warn(f"{run.folder.best} was deleted, so the choice of the best begins again.")

    def _write(self, state: State, is_numbered: bool) -> None:
        """Runs as a job of the runner, when the trainer has seen exactly the steps in `state`."""
        run, steps = self.run, state["loop"]["progress"]["steps"]
        self._save_last(steps)
        if is_numbered and (keep := run.recipe.train.keep_checkpoints):
            run.folder.keep_last(steps, keep=keep)
        if self._store is None or self._store.folder != run.folder.state:
            self._store = StateStore(run.folder.state)
        self._store.save(
            {
                "recipe": run.recipe.to_tables(),
                "origin": str(run.folder.origin),
                "spaces": spaces_to_json(run.loop.setup.spaces),
                "session": state | {"trainer": run.loop.trainer.get_state()},
            }
        )
        self._saved_step = steps
        if not run.folder.recipe.exists():  # it was deleted, perhaps with the whole folder
            run.folder.write_recipe(run.recipe.to_toml())
            run.folder.write_manifest({"versions": checkpoint.versions()})
        run.logger.sync()
        self._map.flush()
        self._unannounced.append(steps)

    def _save_last(self, steps: int) -> None:
        self.save_weights(self.run.folder.last, steps)
        if self.run.evaluation.best.step is None:
            self.run.folder.make_last_the_best()
            self._map_the_values()

    def save_weights(self, path: Path, steps: int) -> None:
        description = replace(self._description, steps=steps)
        checkpoint.save(self.run.loop.learner.q_model(), description, path, self.run.folder.origin)

    def _map_the_values(self) -> None:
        loop = self.run.loop
        # Of a state that has not been seen, the legal actions and the hidden state are unknown.
        if not (loop.setup.masked or loop.setup.memory):
            write_map(self._map, loop.learner.q, loop.environment, loop.setup.history)

    @cached_property
    def _map(self) -> ReplacedCsv:
        return ReplacedCsv(self.run.folder.map)

    @cached_property
    def _description(self) -> checkpoint.Description:
        recipe, env = self.run.recipe, self.run.recipe.eval_env
        providers = {table: choice.kind.provider for table, choice in recipe.plugins.items()}
        versions = {name: version(name) for name in set(providers.values()) if name}
        preprocessing = list(env.kind.plugin.preprocessing(env.options))
        if recipe.env.core.mask_no_ops:
            preprocessing.append("masking the actions taken since the observation last changed")
        return checkpoint.Description(
            recipe=recipe.to_tables(),
            spaces=self.run.loop.setup.spaces,
            history=recipe.env.core.history,
            steps=0,
            providers={
                table: {"name": name, "version": versions[name]}
                for table, name in providers.items()
                if name
            },
            preprocessing=preprocessing,
            masked=self.run.loop.setup.masked,
            memory=self.run.loop.setup.memory,
        )

    def set_state(self, state: State) -> None:
        self._saved_step = self.run.progress.steps
