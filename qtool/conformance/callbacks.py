"""The conformance checks of a callback, which runs in short, real runs on CartPole."""

import csv
from pathlib import Path
from tempfile import TemporaryDirectory

from qtool.conformance.check import expect
from qtool.conformance.harness import PluginUnderTest
from qtool.plugin.callback import Callback
from qtool.training import launch

_CHANGES = {
    "network.hidden": [8],
    "train": {"steps": 900, "checkpoint_every_steps": 450, "report_every_steps": 90},
    "eval": {"every_steps": 90, "episodes": 3},
}


class _Killed(BaseException):
    """Ends a run as SIGKILL would: nothing more is saved."""


class _KillAfterASave(Callback):
    def on_save(self) -> None:
        raise _Killed


def events(subject: PluginUnderTest) -> None:
    for message in launch.unknown_events(subject.plugin):
        expect(False, message.rstrip("."), "Rename it")


def resume(subject: PluginUnderTest) -> None:
    recipe = subject.recipe(_CHANGES)
    with TemporaryDirectory() as scratch:
        whole, resumed = Path(scratch, "whole"), Path(scratch, "resumed")
        launch.train(recipe, whole, None)
        try:
            launch.train(recipe, resumed, None, [_KillAfterASave()])
        except _Killed:
            launch.resume(launch.read_run(resumed, []), resumed, None)
        expect(
            _reports(whole) == _reports(resumed),
            "After a resume, progress.csv differs from that of an uninterrupted run",
            "Give all that changes in `get_state`, put it back in `set_state`, and do not reset "
            "it in `on_start`, which is called afterwards",
        )


def _reports(folder: Path) -> list[dict[str, str]]:
    with (folder / "progress.csv").open(encoding="utf-8") as file:
        return [row | {"seconds": ""} for row in csv.DictReader(file)]


CHECKS = (events, resume)
