"""The conformance checks of a callback, which runs in short, real runs on CartPole."""

import csv
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from qtool.conformance.check import Failure, are_equal, expect
from qtool.conformance.harness import PluginUnderTest
from qtool.errors import InputError
from qtool.plugin.callback import Callback
from qtool.runs.result import Run
from qtool.training import launch
from qtool.training.session import Session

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


class _Inspector(Callback):
    """Notes the attributes that the tested callback has at the end of the run."""

    run: Session

    def on_end(self, result: Run) -> None:
        tested = next(iter(self.run.user_callbacks.values()))
        self.attributes = {name: v for name, v in vars(tested).items() if name != "run"}


def events(subject: PluginUnderTest) -> None:
    for message in launch.unknown_events(subject.plugin):
        expect(False, message.rstrip("."), "Rename it")


def resume(subject: PluginUnderTest) -> None:
    recipe, first, second, last = subject.recipe(_CHANGES), _Inspector(), _Inspector(), _Inspector()
    with TemporaryDirectory() as scratch:
        whole, again, resumed = (Path(scratch, name) for name in ("whole", "again", "resumed"))
        try:
            launch.train(recipe, whole, None, [first])
        except InputError as error:
            fix = 'The kit uses CartPole, unless you set `examples = ({"env.id": "file.py:Env"},)`'
            raise Failure(f"{error}\nFix: {fix}.") from error
        launch.train(recipe, again, None, [second])
        with suppress(_Killed):
            launch.train(recipe, resumed, None, [_KillAfterASave()])
        launch.resume(launch.read_run(resumed, []), resumed, None, [last])
        differing = ["progress.csv"] * (_reports(whole) != _reports(resumed))
    for name, value in first.attributes.items():
        repeats = are_equal(value, second.attributes.get(name))  # unlike a time or an open file
        if repeats and not are_equal(value, last.attributes.get(name)):
            differing.append(f"`self.{name}`")
    expect(
        not differing,
        f"A resumed run differs from an uninterrupted one in {', '.join(differing)}",
        "Give all that changes in `get_state`, put it back in `set_state`, and do not reset it "
        "in `on_start`, which is called afterwards",
    )


def _reports(folder: Path) -> list[dict[str, str]]:
    with (folder / "progress.csv").open(encoding="utf-8") as file:
        return [row | {"seconds": ""} for row in csv.DictReader(file)]


CHECKS = (events, resume)
