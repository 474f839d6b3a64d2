"""Creating a recipe's parallel environments, in this process or in worker processes."""

import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from qtool.errors import (
    InputError,
    MissingPackage,
    QtoolError,
    QtoolWarning,
    RunError,
    describe_error,
    warn,
)
from qtool.experience.records import concatenate
from qtool.plugin import Array, Environment, EnvironmentSetup, Progress, State, Steps, View
from qtool.recipe.reader import read_for_evaluation
from qtool.recipe.recipe import Choice
from qtool.recipe.sources import Source
from qtool.recipe.tables import EnvTable
from qtool.seeds import get_globals, seed_globals, set_globals
from qtool.signals import APART_FROM_THE_TERMINAL, CAUGHT_ONCE

_SECONDS_TO_CLOSE = 2.0
_SENDABLE = (int, float, str, np.generic, np.ndarray)
# Not multiprocessing, whose children would run the user's script again. sys.path is sent first,
# because it says where qtool and the user's modules are.
_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    f"from {__name__} import serve; serve({{parent}})"
)


def make_environment(
    choice: Choice[EnvTable], render_mode: str | None = None, purpose: str = "training"
) -> Environment:
    setup = EnvironmentSetup(count=choice.core.count, render_mode=render_mode, purpose=purpose)
    try:
        uses_workers = choice.core.workers and not (render_mode or purpose == "play")
        return WorkerPool(choice, setup) if uses_workers else choice.create(setup)
    except InputError as error:
        key = "env.id" if "id" in choice.kind.options.model_fields else "[env]"
        kind = MissingPackage if isinstance(error, MissingPackage) else InputError
        raise kind(f"{choice.origin}: {key}: {error}") from error


class WorkerPool(Environment):
    """Spreads the parallel environments over processes. They keep their seeds and their order."""

    def __init__(self, choice: Choice[EnvTable], setup: EnvironmentSetup) -> None:
        super().__init__(choice.options, setup)
        shares = np.array_split(np.arange(setup.count), min(choice.core.workers, setup.count))
        self._workers = [_Worker(copies) for copies in shares]
        self._table, self._globals = choice.to_table(), get_globals()
        self._attributes: dict[str, Any] = {}
        self._is_waiting = False
        try:
            vars(self).update(self._create(self._workers)[0])
        except BaseException:
            self.close()
            raise

    def _create(self, workers: list["_Worker"]) -> list[Any]:
        shared = self._table, self._globals, self.setup.purpose
        return self._call("create", {worker: (worker.copies, *shared) for worker in workers})

    def reset(self, seeds: Sequence[int]) -> None:
        for index, worker in enumerate(self._workers):
            if worker.has_ended:  # replace it, so that the run can still be saved after its crash
                worker.close()
                self._workers[index] = worker = _Worker(worker.copies)
                self._create([worker])
                if self._attributes:
                    self._call("set_attributes", {worker: (self._attributes,)})
        self._call("reset", {w: ([seeds[copy] for copy in w.copies],) for w in self._workers})

    def observe(self, copies: Array) -> View:
        wanted = {w: (np.flatnonzero(np.isin(w.copies, copies)),) for w in self._workers}
        wanted = {worker: own for worker, own in wanted.items() if own[0].size}
        views = self._call("observe", wanted)
        self._rows = dict(zip(wanted, [len(view.copies) for view in views], strict=True))
        return self._join(views)

    def step(self, actions: Array) -> Steps:
        parts = np.split(actions, np.cumsum(list(self._rows.values()))[:-1])
        return self._join(self._call("step", dict(zip(self._rows, zip(parts), strict=True))))

    def set_attributes(self, attributes: Mapping[str, Any]) -> None:
        self._call("set_attributes", dict.fromkeys(self._workers, (attributes,)))
        self._attributes |= attributes

    def metrics(self, progress: Progress) -> dict[str, float]:
        metrics = self._call("metrics", dict.fromkeys(self._workers, (progress,)))
        return {name: float(np.mean([own[name] for own in metrics])) for name in metrics[0]}

    def get_state(self) -> State:
        workers = self._call("get_state", dict.fromkeys(self._workers, ()))
        return {"workers": workers, "attributes": self._attributes}

    def set_state(self, state: State) -> None:
        self._call("set_state", dict(zip(self._workers, zip(state["workers"]), strict=True)))
        self._attributes = dict(state.get("attributes", {}))

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        for worker in self._workers:
            worker.wait(0 if self._is_waiting else _SECONDS_TO_CLOSE)

    def _call(self, method: str, arguments: dict["_Worker", tuple[Any, ...]]) -> list[Any]:
        """Call a method in these workers at once, and return their results."""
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
        return concatenate([replace(r, copies=worker.copies[r.copies]) for worker, r in pairs])


class _Worker:
    """A process that holds some of the environments. It ends when its input closes."""

    def __init__(self, copies: Array) -> None:
        self.copies = copies
        self._process: Any = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM.format(parent=os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            **APART_FROM_THE_TERMINAL,  # Ctrl-C must not end a simulator before the run is saved
        )
        self.send(*sys.path)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def send(self, *message: Any) -> None:
        with suppress(OSError):  # `receive` reports that it has ended
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> tuple[Any, Exception | None]:
        try:
            result, error, messages = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            return None, RunError(
                f"A worker process of the environment ended with status {self._process.wait()}. "
                "It may have crashed or run out of memory. To see why, train with env.workers = 0."
            )
        for message in messages:
            warn(message)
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


def serve(parent: int) -> None:
    """Run a worker process: answer calls until the parent closes the pipe or dies."""
    for number in CAUGHT_ONCE:  # the parent needs this process in order to save
        signal.signal(number, lambda *_: None)  # a simulator's process would inherit SIG_IGN
    threading.Thread(target=_exit_with_the_parent, args=[parent], daemon=True).start()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the environment prints must not get among the answers
    with suppress(EOFError, BrokenPipeError), answers, ExitStack() as stack:
        environment: Any = None
        while True:
            method, *arguments = pickle.load(sys.stdin.buffer)
            result, error = None, None
            with warnings.catch_warnings(record=True) as caught:
                try:
                    if method == "create":
                        environment = stack.enter_context(closing(_create(*arguments)))
                    result = _answer(environment, method, arguments)
                except (Exception, SystemExit) as raised:
                    if os.environ.get("QTOOL_TRACEBACK"):
                        raise
                    is_ours = isinstance(raised, QtoolError)
                    error = raised if is_ours else RunError(describe_error(raised))
            messages = [str(w.message) for w in caught if w.category is QtoolWarning]
            pickle.dump((result, error, messages), answers)
            answers.flush()


def _create(
    copies: Array, table: dict[str, Any], parents_globals: State, purpose: str
) -> Environment:
    choice, _ = read_for_evaluation(Source("[env]", Path(), {"env": table}), [])
    set_globals(parents_globals)  # so the first environments are built as without workers
    if copies[0]:
        seed_globals(random.getrandbits(31) + int(copies[0]))
    return choice.create(EnvironmentSetup(count=len(copies), purpose=purpose))


def _answer(environment: Environment, method: str, arguments: list[Any]) -> Any:
    match method:
        case "create":
            names = "spaces", "max_episode_steps", "grid_shape", "opponent_description"
            return {name: getattr(environment, name) for name in names}
        case "reset":
            seed_globals(arguments[0][0])
        case "get_state":
            return {"environment": environment.get_state(), "globals": get_globals()}
        case "set_state":
            environment.set_state(arguments[0]["environment"])
            return set_globals(arguments[0]["globals"])
        case "step":
            steps = environment.step(*arguments)
            infos = [{k: v for k, v in i.items() if isinstance(v, _SENDABLE)} for i in steps.infos]
            return replace(steps, infos=infos)
    return getattr(environment, method)(*arguments)


def _exit_with_the_parent(pid: int) -> None:
    """End this process and its children when the parent dies, even in the middle of a step.

    It is named, because in a virtual environment on Windows a launcher stands between the two.
    """
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    time.sleep(_SECONDS_TO_CLOSE)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(1)
