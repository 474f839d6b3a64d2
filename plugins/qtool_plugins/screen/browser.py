"""Chromium or Chrome, with a profile of its own and no network."""

import json
import os
import queue
import shutil
import sys
import threading
from itertools import count
from os.path import expanduser
from pathlib import Path
from typing import Any, BinaryIO

from qtool.plugin import InputError
from qtool_plugins.screen import processes
from qtool_plugins.screen.game import Lost

_NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable", "chrome")
_USUAL_PLACES = (
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
    "/Applications/Chromium.app/Contents/MacOS/Chromium",
    "/opt/google/chrome/chrome",
    *(
        rf"{os.environ[root]}\{maker}\Application\chrome.exe"
        for root in ("PROGRAMFILES", "PROGRAMFILES(X86)", "LOCALAPPDATA")
        for maker in (r"Google\Chrome", "Chromium")
        if root in os.environ
    ),
)
_FLAGS = (
    "--remote-debugging-pipe --force-device-scale-factor=1 --force-color-profile=srgb --mute-audio "
    "--no-first-run --no-default-browser-check --password-store=basic --use-mock-keychain "
    "--disable-background-networking --disable-component-update --disable-sync --disable-quic "
    "--disable-extensions --disable-breakpad --no-proxy-server --disable-gpu --test-type "
    "--disable-features=MediaRouter,Translate --ozone-platform=x11 --disable-dev-shm-usage"
)
_FIRST_ANSWER_SECONDS = 30


def find_browser(setting: str | None) -> str:
    for name in [setting] if setting else [*_NAMES, *_USUAL_PLACES]:
        if program := shutil.which(expanduser(name)):
            return program
    raise InputError(
        (f"There is no browser {setting}. " if setting else "No Chromium or Chrome was found. ")
        + "Install one (sudo apt install chromium), or give its path as env.browser."
    )


class Browser:
    """One page, steered over the DevTools pipe, which opens no port."""

    def __init__(self, program: str, scratch: Path, flags: list[str]) -> None:
        self._log = scratch / "browser.log"
        words = [program, *_FLAGS.split(), f"--user-data-dir={scratch / 'profile'}", *flags]
        words += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * processes.is_root()]
        its_input, commands = os.pipe()
        answers, its_output = os.pipe()
        with self._log.open("wb") as log:
            self.process = _start_with_pipes(words, its_input, its_output, log)
        os.close(its_input)
        os.close(its_output)
        self._commands = os.fdopen(commands, "wb", buffering=0)
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._numbers, self._session = count(1), {}  # type: ignore[var-annotated]
        self._has_crashed = False
        self.answer_seconds = _FIRST_ANSWER_SECONDS
        threading.Thread(
            target=self._listen, args=[os.fdopen(answers, "rb", 0)], daemon=True
        ).start()

    def attach(self) -> bool:
        """False if it has no page yet."""
        for target in self.call("Target.getTargets")["targetInfos"]:
            if target["type"] == "page":
                found = self.call(
                    "Target.attachToTarget", targetId=target["targetId"], flatten=True
                )
                self._session = {"sessionId": found["sessionId"]}
                self.call("Inspector.enable")
                return True
        return False

    def call(self, method: str, **parameters: Any) -> dict[str, Any]:
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": parameters, **self._session}
        try:
            self._commands.write(json.dumps(message).encode() + b"\0")
            while answer := self._answers.get(timeout=self.answer_seconds):
                if answer["id"] == number:
                    return answer.get("result", {})
        except (OSError, queue.Empty):
            pass
        raise self._loss()

    def check_that_it_runs(self) -> None:
        if self._has_crashed:
            raise self._loss()

    def _loss(self) -> Lost:
        if self._session:
            return Lost("The browser has crashed, was closed or does not answer.")
        return Lost(
            "The browser did not start. Name a Chromium or Chrome that does, as env.browser."
            + processes.last_words(self._log)
        )

    def evaluate(self, expression: str) -> Any:
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return answer.get("result", {}).get("value")

    def close(self) -> None:
        processes.end(self.process)
        self._commands.close()

    def _listen(self, pipe: BinaryIO) -> None:
        rest = b""
        with pipe:
            while received := pipe.read(65536):
                *messages, rest = (rest + received).split(b"\0")
                for message in map(json.loads, messages):
                    if "id" in message:
                        self._answers.put(message)
                    elif message["method"] in ("Inspector.targetCrashed", "Inspector.detached"):
                        self._note_the_crash()
        self._note_the_crash()

    def _note_the_crash(self) -> None:
        self._has_crashed = True
        self._answers.put(None)


def _start_with_pipes(words: list[str], its_input: int, its_output: int, log: BinaryIO) -> Any:
    if sys.platform == "win32":
        import msvcrt

        handles = [msvcrt.get_osfhandle(pipe) for pipe in (its_input, its_output)]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        flag = f"--remote-debugging-io-pipes={handles[0]},{handles[1]}"
        return processes.start([*words, flag], close_fds=False, stderr=log)

    def as_3_and_4() -> None:
        import fcntl

        out_of_the_way = [fcntl.fcntl(p, fcntl.F_DUPFD_CLOEXEC, 5) for p in (its_input, its_output)]
        for number, pipe in enumerate(out_of_the_way, 3):
            os.dup2(pipe, number)

    return processes.start(words, as_3_and_4, close_fds=False, stderr=log)
