"""The process at the other end of a `WorkerPool`."""

import os
import pickle
import random
import signal
import sys
import threading
import time
import warnings
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from qtool.blame import describe
from qtool.errors import QtoolError, QtoolWarning, RunError
from qtool.experience.records import Array, State
from qtool.plugin.environment import Environment, EnvironmentSetup
from qtool.recipe.reader import read_for_evaluation
from qtool.recipe.sources import Source
from qtool.training.seeds import get_globals, seed_globals, set_globals

CLOSING_SECONDS = 2.0
"""How long an environment gets to close by itself."""
_PLAIN = (int, float, str, np.generic, np.ndarray)


class _Host:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def call(self, method: str, *arguments: Any) -> Any:
        if method == "create":
            return self._create(*arguments)
        if method == "reset":
            seed_globals(arguments[0][0])
        if method == "get_state":
            return {"environment": self._environment.get_state(), "globals": get_globals()}
        if method == "set_state":
            self._environment.set_state(arguments[0]["environment"])
            return set_globals(arguments[0]["globals"])
        result = getattr(self._environment, method)(*arguments)
        if method == "step":  # an `info` may hold things that cannot be sent
            infos = [{k: v for k, v in i.items() if isinstance(v, _PLAIN)} for i in result.infos]
            return replace(result, infos=infos)
        return result

    def _create(self, table: dict[str, Any], copies: Array, parents_globals: State) -> Any:
        choice, _ = read_for_evaluation(Source("[env]", Path(), {"env": table}), [])
        set_globals(parents_globals)  # so the first copies are built as they are in one process
        if copies[0]:
            seed_globals(random.getrandbits(31) + int(copies[0]))
        self._environment: Environment = choice.create(EnvironmentSetup(count=len(copies)))
        self._stack.enter_context(closing(self._environment))
        made = self._environment
        return made.spaces, made.max_episode_steps, made.grid_shape


def _end_with_the_parent() -> None:
    """Even in the middle of a step that never ends."""
    if parent := psutil.Process().parent():
        with suppress(psutil.Error):
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
    time.sleep(CLOSING_SECONDS)
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(1)


def serve() -> None:
    """Answer calls until the parent closes the pipe, or dies."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent needs this process to save
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to a simulator's process
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the environment prints must not get among the answers
    with suppress(EOFError, BrokenPipeError), answers, ExitStack() as stack:
        host = _Host(stack)
        while True:
            call = pickle.load(sys.stdin.buffer)
            result, error = None, None
            with warnings.catch_warnings(record=True) as caught:
                try:
                    result = host.call(*call)
                except (Exception, SystemExit) as raised:
                    if os.environ.get("QTOOL_TRACEBACK"):
                        raise
                    error = raised if isinstance(raised, QtoolError) else RunError(describe(raised))
            ours = [(str(w.message), QtoolWarning) for w in caught if w.category is QtoolWarning]
            pickle.dump((result, error, ours), answers)
            answers.flush()
