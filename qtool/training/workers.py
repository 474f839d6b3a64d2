"""Stepping the copies of a slow environment in several processes."""

import pickle
import subprocess
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

import numpy as np

from qtool.errors import RunError
from qtool.experience.records import Array, Progress, State, Steps, View
from qtool.plugin.environment import Environment, EnvironmentSetup
from qtool.recipe.recipe import Choice
from qtool.recipe.tables import EnvTable
from qtool.training.seeds import get_globals
from qtool.training.worker import CLOSING_SECONDS

# Not multiprocessing, whose children would run the user's script again. The path comes first,
# because it says where qtool and the user's modules are.
_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from qtool.training.worker import serve; serve()"
)


class _Worker:
    """A process with an environment of some of the copies. It ends when its input closes."""

    def __init__(self, copies: Array) -> None:
        self.copies = copies
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must not end a simulator before the run is saved
        )
        self.send(*sys.path)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def send(self, *message: Any) -> None:
        with suppress(OSError):  # `receive` says that it has ended
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> tuple[Any, Exception | None]:
        try:
            result, error, caught = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            return None, RunError(
                f"A worker process of the environment ended with status {self._process.wait()}. "
                "It may have crashed or run out of memory. To see why, train with env.workers = 0."
            )
        for message, category in caught:
            warnings.warn(message, category, stacklevel=1)
        return result, error

    def close(self) -> None:
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                pipe.close()

    def wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        self._process.kill()
        self._process.wait()


class WorkerPool(Environment):
    """Any environment plugin, with its copies shared out. They keep their seeds and their order."""

    def __init__(self, choice: Choice[EnvTable], setup: EnvironmentSetup) -> None:
        super().__init__(choice.options, setup)
        shares = np.array_split(np.arange(setup.count), min(choice.core.workers, setup.count))
        self._workers = [_Worker(copies) for copies in shares]
        self._table, self._globals = choice.to_table(), get_globals()
        self._is_waiting = False
        try:
            self.spaces, self.max_episode_steps, self.grid_shape = self._create(self._workers)[0]
        except BaseException:
            self.close()
            raise

    def _create(self, workers: list[_Worker]) -> list[Any]:
        return self._ask("create", {w: (self._table, w.copies, self._globals) for w in workers})

    def reset(self, seeds: Sequence[int]) -> None:
        for index, worker in enumerate(self._workers):
            if worker.has_ended:  # replaced, so that the run that it broke off can still be saved
                worker.close()
                self._workers[index] = _Worker(worker.copies)
                self._create([self._workers[index]])
        self._ask("reset", {w: ([seeds[copy] for copy in w.copies],) for w in self._workers})

    def observe(self, copies: Array) -> View:
        wanted = {w: (np.flatnonzero(np.isin(w.copies, copies)),) for w in self._workers}
        wanted = {worker: own for worker, own in wanted.items() if own[0].size}
        views = self._ask("observe", wanted)
        self._rows = dict(zip(wanted, [len(view.copies) for view in views], strict=True))
        return self._join(views)

    def step(self, actions: Array) -> Steps:
        parts = np.split(actions, np.cumsum(list(self._rows.values()))[:-1])
        return self._join(self._ask("step", dict(zip(self._rows, zip(parts), strict=True))))

    def metrics(self, progress: Progress) -> dict[str, float]:
        figures = self._ask("metrics", dict.fromkeys(self._workers, (progress,)))
        return {name: float(np.mean([own[name] for own in figures])) for name in figures[0]}

    def get_state(self) -> State:
        return {"workers": self._ask("get_state", dict.fromkeys(self._workers, ()))}

    def set_state(self, state: State) -> None:
        self._ask("set_state", dict(zip(self._workers, zip(state["workers"]), strict=True)))

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        for worker in self._workers:
            worker.wait(0 if self._is_waiting else CLOSING_SECONDS)

    def _ask(self, method: str, arguments: dict[_Worker, tuple[Any, ...]]) -> list[Any]:
        self._is_waiting = True
        for worker, own in arguments.items():
            worker.send(method, *own)
        answers = [worker.receive() for worker in arguments]
        self._is_waiting = False
        for _, error in answers:
            if error:
                raise error
        return [result for result, _ in answers]

    def _join(self, records: list[Any]) -> Any:
        pairs = zip(self._rows, records, strict=True)
        return _concatenate([replace(r, copies=worker.copies[r.copies]) for worker, r in pairs])


def _concatenate(parts: list[Any]) -> Any:
    match first := parts[0]:
        case None:
            return None
        case np.ndarray():
            return np.concatenate(parts)
        case list():
            return [item for part in parts for item in part]
        case dict():
            return {key: _concatenate([part[key] for part in parts]) for key in first}
    names = [field.name for field in fields(first)]
    return type(first)(**{n: _concatenate([getattr(part, n) for part in parts]) for n in names})
