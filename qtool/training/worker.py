"""The process at the other end of a `WorkerPool`."""

import os
import pickle
import signal
import sys
import warnings
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qtool.blame import describe
from qtool.errors import QtoolError, QtoolWarning, RunError
from qtool.plugin.environment import Environment, EnvironmentSetup
from qtool.recipe.reader import read_for_evaluation
from qtool.recipe.sources import Source
from qtool.training.seeds import seed_globals

_PLAIN = (int, float, str, np.generic, np.ndarray)


class _Host:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack

    def call(self, method: str, *arguments: Any) -> Any:
        if method == "create":
            return self._create(*arguments)
        if method == "reset":
            seed_globals(arguments[0][0])
        result = getattr(self._environment, method)(*arguments)
        if method == "step":  # an `info` may hold things that cannot be sent
            infos = [{k: v for k, v in i.items() if isinstance(v, _PLAIN)} for i in result.infos]
            return replace(result, infos=infos)
        return result

    def _create(self, table: dict[str, Any], count: int) -> Any:
        choice, _ = read_for_evaluation(Source("[env]", Path(), {"env": table}), [])
        seed_globals(0)
        self._environment: Environment = choice.create(EnvironmentSetup(count=count))
        self._stack.enter_context(closing(self._environment))
        return self._environment.spaces, self._environment.max_episode_steps


def serve() -> None:
    """Answer calls until the parent closes the pipe, or dies."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the parent needs this process to save
        signal.signal(number, signal.SIG_IGN)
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
                except Exception as raised:
                    if os.environ.get("QTOOL_TRACEBACK"):
                        raise
                    error = raised if isinstance(raised, QtoolError) else RunError(describe(raised))
            ours = [(str(w.message), QtoolWarning) for w in caught if w.category is QtoolWarning]
            pickle.dump((result, error, ours), answers)
            answers.flush()
