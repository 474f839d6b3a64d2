"""The commands that open a checkpoint: `qtool eval` and `qtool export`."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from os.path import expanduser
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from qtool.backend import BACKENDS
from qtool.cli import flags
from qtool.cli.output import command
from qtool.errors import InputError, QtoolWarning, suggest
from qtool.export.exporting import export_checkpoint
from qtool.runs.checkpoint import locate
from qtool.runs.formatting import number
from qtool.runs.loading import Consent
from qtool.runs.scoring import score_checkpoint
from qtool.training.evaluation import Score

_SCREENS = {"DISPLAY", "WAYLAND_DISPLAY"}


def evaluate(
    checkpoint: flags.Checkpoint,
    episodes: Annotated[
        int | None,
        typer.Option(
            min=1, max=1_000_000, metavar="N", help="Default: 100; 20 in real time; 3 to watch."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Decides the episodes.")] = 0,
    epsilon: Annotated[
        float, typer.Option(metavar="E", help="The probability of a random action.")
    ] = 0.0,
    set_: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="env.KEY=VALUE",
            help="Change the environment's settings.",
            autocompletion=flags.complete_assignment,
        ),
    ] = None,
    render: Annotated[bool, typer.Option("--render", help="Watch it play.")] = False,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Film it, as `.mp4` or `.gif`.")
    ] = None,
    trust: flags.Trust = False,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Score, watch or film a trained agent."""
    with command(as_json=as_json) as output:
        if not 0 <= epsilon <= 1:
            raise InputError(f"--epsilon {epsilon} must be from 0 to 1.")
        if render and video:
            raise InputError("An environment draws either on the screen or for a video. Pick one.")
        if render and sys.platform == "linux" and not os.environ.keys() & _SCREENS:
            warnings.warn("There is no display. Try --video FILE.", QtoolWarning, stacklevel=1)
        path = locate(checkpoint)
        with _progress_bar(output.console) as show_progress:
            score = score_checkpoint(
                path,
                episodes=episodes or (3 if render or video else None),
                seed=seed,
                epsilon=epsilon,
                changes=flags.assignments(set_),
                backend=backend,
                consent=_ask_for_consent("Evaluating", path, trust=trust),
                render=render,
                video=video and Path(expanduser(video)),
                show_progress=show_progress,
            )
        _print_score(output.console, path, score)
        if video:
            output.console.print(Text(f"The video is {video}"), soft_wrap=True)
        summary = {name: getattr(score, name) for name in ("episodes", "mean", "std", "interval")}
        output.json(summary | asdict(score))


@contextmanager
def _progress_bar(console: Console) -> Iterator[Callable[[int, int], None]]:
    """It appears at the first call, when no question is left to ask."""
    columns = "episodes", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("")

    def show(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        bar.start()

    try:
        yield show
    finally:
        if console.is_terminal:
            bar.stop()


def _print_score(console: Console, path: Path, score: Score) -> None:
    played = "1 episode" if score.episodes == 1 else f"{score.episodes:,} episodes"
    console.print(Text(f"{path}, {played}", style="bold"), soft_wrap=True)
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim")
    table.add_column(justify="right", style="bold")
    table.add_column()
    ends = score.interval
    error = f"95% confidence interval {number(ends[0])} to {number(ends[1])}" if ends else ""
    spread = f"returns from {number(min(score.returns))} to {number(max(score.returns))}"
    table.add_row("mean return", number(score.mean), error)
    table.add_row("deviation", number(score.std), spread)
    table.add_row("success rate", f"{score.success_rate:.0%}")
    table.add_row("mean length", number(fmean(score.lengths)))
    for key, mean in score.info.items():
        table.add_row(Text(f"info: {key}"), number(mean))
    console.print(table)


def export(
    checkpoint: flags.Checkpoint,
    out: Annotated[Path, typer.Option("-o", "--out", metavar="FILE.onnx", help="What to write.")],
    policy: Annotated[
        bool, typer.Option("--policy", help="Also take a mask, and give the best legal action.")
    ] = False,
    set_: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="network.kind=FILE", help="Where a file with your own layers is now."
        ),
    ] = None,
    trust: flags.Trust = False,
    backend: Annotated[
        str | None,
        typer.Option(
            metavar="tensorflow|jax", help="Changes nothing: TensorFlow converts any checkpoint."
        ),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Write a trained agent as ONNX, for programs without Keras."""
    with command(as_json=as_json) as output:
        if backend and backend not in BACKENDS:
            raise InputError(f"qtool has no backend `{backend}`. {suggest(backend, BACKENDS)}")
        moved = flags.assignments(set_).tables
        for name, table in moved.items():
            if name not in ("network", "agent") or not (
                isinstance(table, dict) and list(table) == ["kind"]
            ):
                raise InputError("--set takes only network.kind and agent.kind here.")
        path, out = locate(checkpoint), Path(expanduser(out))
        consent = _ask_for_consent("Exporting", path, trust=trust)
        exported = export_checkpoint(path, out, policy=policy, consent=consent, moved=moved)
        rows = [
            (label, "{name}: {dtype} [{0}]".format(", ".join(map(str, port["shape"])), **port))
            for label, ports in (("Input", exported.inputs), ("Output", exported.outputs))
            for port in ports
        ]
        rows.append(("Checked", f"onnxruntime is within {exported.difference:.1g} of Keras"))
        output.console.print(Text(f"Wrote {out}", "bold"), soft_wrap=True)
        for label, text in rows:
            output.console.print(Text.assemble((f"{label:9}", "dim"), text), soft_wrap=True)
        output.json({"out": str(out), **asdict(exported)})


def _ask_for_consent(doing: str, path: Path, *, trust: bool) -> Consent:
    def ask(risks: list[str]) -> None:
        shown = ("".join(c if c.isprintable() else "?" for c in risk) for risk in risks)
        notice = f"{doing} {path} would {' and '.join(shown)}."
        if not (sys.stdin and sys.stdin.isatty()):
            raise InputError(f"{notice} If you trust the checkpoint, add --trust.")
        if not typer.confirm(f"{notice} Go on?", err=True):
            raise InputError("Nothing was run.")

    return (lambda risks: None) if trust else ask
