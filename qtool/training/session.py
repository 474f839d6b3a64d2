"""The session, which advances the training loop, and calls the callbacks between two steps."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console

from qtool import seeds
from qtool.acting.evaluation import Evaluator
from qtool.errors import InputError, warn
from qtool.experience.episodes import NO_EPISODES, Episodes
from qtool.plugin import Callback, Episode, State
from qtool.plugin.base import overrides
from qtool.recipe.recipe import Recipe
from qtool.runs import checkpoint
from qtool.runs.folder import RunFolder
from qtool.runs.result import Run, run_to_json
from qtool.runs.state_store import check_can_store
from qtool.runs.trained import LiveAgent, TrainedAgent
from qtool.signals import StopRequest
from qtool.training.callbacks.display import Display
from qtool.training.callbacks.evaluation import BestPolicy, EvalCallback
from qtool.training.callbacks.held_out import HeldOut
from qtool.training.callbacks.limits import Limits
from qtool.training.callbacks.reporting import Reporter, RunLogger
from qtool.training.callbacks.saving import Saver
from qtool.training.diagnosis import diagnose
from qtool.training.loop import Loop
from qtool.training.timing import next_multiple


class _Due(NamedTuple):
    """When a callback's `on_interval` is next called: as soon as the run reaches any of these."""

    steps: float
    episodes: float
    seconds: float


class _Interrupted(Exception):
    """Leaves training or an evaluation, after a signal or an exception in a user's callback."""


class Session:
    """One run, from its first step or its saved state to its result. It is each callback's `run`.

    Users' callbacks may rely only on the members that `RunContext` declares.
    """

    def __init__(
        self,
        recipe: Recipe,
        loop: Loop,
        evaluator: Evaluator | None,
        folder: RunFolder,
        console: Console | None,
        user_callbacks: Mapping[str, Callback],
    ) -> None:
        self.recipe, self.loop, self.folder = recipe, loop, folder
        self.progress, self.run_dir = loop.progress, folder.path
        self.user_callbacks = dict(user_callbacks)
        self.reporter, self.logger = Reporter(recipe), RunLogger(folder)
        self.saver, self.evaluation = Saver(recipe.train), EvalCallback(recipe.eval, evaluator)
        self.held_out = None
        if (data := loop.trainer.demonstrations) and len(data.held_out):
            self.held_out = HeldOut(data, recipe.eval.every_steps)
        # They are called in this order. So a report has a user's metrics of the same step, and
        # a save comes before an evaluation, which may take long.
        self._callbacks: dict[str, Callback] = {
            **self.user_callbacks,
            **({"qtool/held_out": self.held_out} if self.held_out else {}),
            "qtool/reporter": self.reporter,
            "qtool/logger": self.logger,
            "qtool/display": Display(console),
            "qtool/saver": self.saver,
            "qtool/limits": Limits(),
            "qtool/evaluation": self.evaluation,
        }
        for callback in self._callbacks.values():
            callback.run = self
        self._listeners = [
            n for n, c in user_callbacks.items() if overrides(c, Callback, "on_episode")
        ]
        self.ending: dict[str, Any] = {}
        """The `stop_reason` and the `seconds` of training, once it has ended."""
        self._due: dict[str, _Due] = {}
        self._user_states: State = {}
        """The last good state of each user's callback, also of one that this resume lacks."""
        self._signal = StopRequest()
        self._user_error: BaseException | None = None

    def run(self) -> Run:
        """Train until a callback or a signal ends it, then save and return the result."""
        with self._signal, ExitStack() as closing:
            for name in self._callbacks:
                closing.callback(self._call, name, "close")
            try:
                with suppress(_Interrupted):
                    self._start()
                    self._train()
                    self.emit("on_training_end")
                self._raise_a_users_error()
            except (Exception, SystemExit) as error:  # games call sys.exit when they are closed
                self.saver.save_after(error)
                raise
            result = self._finish()
        self._raise_a_users_error()
        return result

    def _start(self) -> None:
        self.emit("on_start")
        self._leave_if_interrupted()
        self._take_user_states()  # so that a fault shows now, and not minutes into the run
        self._leave_if_interrupted()
        for name, callback in self.user_callbacks.items():
            _check_intervals(name, callback)
        self._due = {name: self._next_due(name) for name in self._callbacks} | self._due
        self._call_due(self._callbacks)  # those that an interruption had cut short

    def _train(self) -> None:
        self._leave_if_interrupted()
        if not self.ending:
            self._follow(self.loop.learn_offline())
        if self.progress.updates and not (self.progress.steps or self.ending):  # just pretrained
            self.reporter.on_interval()
            self.evaluation.on_interval()
            self._leave_if_interrupted()
        if not self.ending:
            with self.loop.running():
                self._follow(self.loop.run())

    def _follow(self, steps: Iterator[Episodes]) -> None:
        """Advance the loop, and call the callbacks, until it or training ends."""
        progress, stopwatch, signal = self.progress, self.loop.stopwatch, self._signal
        step, _, second = due = self._earliest_due()
        for episodes in steps:
            if episodes is not NO_EPISODES:
                self._announce(episodes)
            elif progress.steps < step and stopwatch.elapsed < second and not signal.reason:
                continue
            if self._has_reached(due):
                self._call_due(self._callbacks)
                self.saver.announce_saves()
                step, _, second = due = self._earliest_due()
            stopwatch.lap("reporting")
            self._leave_if_interrupted()
            if self.ending:
                return

    def _announce(self, episodes: Episodes) -> None:
        """Only users' callbacks get the episodes one by one, as there may be thousands."""
        for episode in episodes if self._listeners else ():
            for name in self._listeners:
                self._call(name, "on_episode", episode)
        self.reporter.add_episodes(episodes)
        self.evaluation.note_an_ending()

    def _finish(self) -> Run:
        self.saver.save()  # before the last report, which a longer run would not have made
        self.reporter.on_interval()
        self.logger.flush()
        best, latest, steps = self.evaluation.best, self.evaluation.latest, self.progress.steps
        # After a kill, best.keras can be from a later step than the state that was resumed.
        best_step = checkpoint.read_description(self.folder.best).steps
        best = best if best.step == best_step else BestPolicy()
        latest = latest if latest and latest.step == steps else None
        data = self.loop.trainer.demonstrations
        result = Run(
            run_dir=self.run_dir,
            steps=steps,
            episodes=self.progress.episodes,
            updates=self.progress.updates,
            seconds=self.ending.get("seconds", self.loop.stopwatch.elapsed),
            stop_reason=self._signal.reason or self.ending["stop_reason"],
            timings=dict(self.loop.stopwatch.seconds),
            mean_return=self.reporter.recent.metrics().get("mean_return"),
            best_step=best_step,
            best_return=best.mean,
            best_episodes=best.episodes,
            best_cut_off=best.cut_off,
            best_games=best.games,
            final_return=latest and latest.mean,
            final_episodes=latest and latest.episodes,
            final_cut_off=latest and latest.cut_off,
            random_return=self.evaluation.random_return,
            demonstrations=asdict(data.summary) if data else None,
            held_out=self.held_out.result() if self.held_out else None,
            backend=str(self.recipe.backend),
            device=self.loop.learner.gpu or "CPU",
            diagnosis=[],
            **self.reporter.milestones,
        )
        result = replace(result, diagnosis=diagnose(self, result))
        stored = run_to_json(result)
        del stored["run_dir"]  # the folder may be moved
        self.folder.write_manifest({"versions": checkpoint.versions(), "result": stored})
        self._raise_a_users_error()
        self.emit("on_end", result)
        return result

    # Calling the callbacks

    def emit(self, event: str, *arguments: Any) -> None:
        """Call this method of every callback."""
        for name in self._callbacks:
            self._call(name, event, *arguments)

    def _call(self, name: str, method: str, *arguments: Any) -> None:
        function = getattr(self._callbacks[name], method)
        if name in self.user_callbacks:
            with self.holding_errors():
                function(*map(_own_copy, arguments))
        else:
            function(*arguments)

    @contextmanager
    def holding_errors(self) -> Iterator[None]:
        """Hold an exception from a user's callback until the other callbacks have been called.

        The logs and the state then agree, so the run can be saved where it is.
        """
        try:
            yield
        except (Exception, SystemExit) as error:
            self._user_error = self._user_error or error

    def _call_due(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._due and self._has_reached(self._due[name]):
                error = self._user_error
                self._call(name, "on_interval")
                if self._user_error is error or name not in self.user_callbacks:
                    self._due[name] = self._next_due(name)

    def _next_due(self, name: str) -> _Due:
        callback = self._callbacks[name]
        return _Due(
            next_multiple(callback.every_steps, self.progress.steps),
            next_multiple(callback.every_episodes, self.progress.episodes),
            self.loop.stopwatch.elapsed + (callback.every_seconds or math.inf),
        )

    def _earliest_due(self) -> _Due:
        return _Due(*map(min, zip(*self._due.values(), strict=True)))

    def _has_reached(self, due: _Due) -> bool:
        return (
            self.progress.steps >= due.steps
            or self.progress.episodes >= due.episodes
            or self.loop.stopwatch.elapsed >= due.seconds
        )

    def stay_responsive(self) -> None:
        """Between the steps of an evaluation: heed a signal, and keep logs and display current."""
        self._leave_if_interrupted()
        self.loop.stopwatch.lap("evaluation")
        self._call_due(["qtool/logger", "qtool/display"])

    def _leave_if_interrupted(self) -> None:
        if self._signal.reason or self._user_error:
            raise _Interrupted

    def _raise_a_users_error(self) -> None:
        if self._user_error:
            raise self._user_error

    # What callbacks can do

    def settings(self) -> dict[str, Any]:
        return self.recipe.to_tables()

    def agent(self) -> TrainedAgent:
        return LiveAgent(self.loop.setup, self.loop.learner.q, self.settings()["env"])

    def set_env_attributes(self, **attributes: Any) -> None:
        if "set_attributes" not in (kind := self.recipe.env.kind).plugin.supported_features:
            raise InputError(
                f"A callback called `set_env_attributes`, which env.kind = `{kind.name}` does not "
                "support. Remove the call, or use a Gymnasium environment."
            )
        self.loop.environment.set_attributes(attributes)

    def stop(self) -> None:
        self.end_training("callback")

    def end_training(self, reason: str) -> None:
        self.ending = self.ending or {"stop_reason": reason, "seconds": self.loop.stopwatch.elapsed}

    # Saving and resuming

    def get_state(self) -> State:
        """Return all state but the trainer's, which the saver adds on the trainer's thread."""
        self._take_user_states()
        own = {n: c.get_state() for n, c in self._callbacks.items() if n not in self.user_callbacks}
        steps, episodes = self.progress.steps, self.progress.episodes
        return {
            "loop": self.loop.get_state(),
            "callbacks": self._user_states | own,
            "due": [n for n, d in self._due.items() if steps >= d.steps or episodes >= d.episodes],
            "timings": self.loop.stopwatch.get_state(),
            "globals": seeds.get_globals(),
            "ending": dict(self.ending),
        }

    def _take_user_states(self) -> None:
        for name, callback in self.user_callbacks.items():
            with self.holding_errors():
                check_can_store(state := callback.get_state(), owner=f"The callback {name}")
                self._user_states[name] = deepcopy(state)

    def set_state(self, state: State) -> None:
        self.loop.set_state(state["loop"])
        self.loop.trainer.set_state(state["trainer"])
        self.loop.stopwatch.set_state(state["timings"])
        self.ending = dict(state["ending"])
        self._due = {name: _Due(0, 0, 0) for name in state["due"] if name in self._callbacks}
        for name, saved in state["callbacks"].items():
            if name in self.user_callbacks:
                self._user_states[name] = deepcopy(saved)
            if name in self._callbacks:
                self._callbacks[name].set_state(saved)
            elif ":" not in name:  # it came from Python, so the recipe cannot bring it back
                self._user_states[name] = saved
                warn(
                    f"The run was given the callback {name} from Python, and now goes on without "
                    "it. To keep it, pass it again: qtool.resume(..., callbacks=[...])."
                )
        seeds.set_globals(state["globals"])  # last, as an environment may draw while it is restored


def _own_copy(argument: Any) -> Any:
    """Copy an event's argument, so that changing it cannot spoil the logs."""
    if isinstance(argument, Episode):  # its `info` may hold objects that cannot be copied
        return replace(argument, info=dict(argument.info))
    return deepcopy(argument)


def _check_intervals(name: str, callback: Callback) -> None:
    intervals = {f"every_{unit}": getattr(callback, f"every_{unit}") or 0 for unit in _Due._fields}
    for key, value in intervals.items():
        if not isinstance(value, int | float | np.number) or value < 0:
            raise InputError(f"The callback {name} has {key} = {value!r}. Give a number above 0.")
    if type(callback).on_interval is not Callback.on_interval and not any(intervals.values()):
        warn(f"`on_interval` of {name} is never called. Set its {' or '.join(intervals)}.")
