"""The commands that open a checkpoint: `qtool eval`, `qtool play` and `qtool export`."""

import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from qtool.backend import BACKENDS
from qtool.cli import flags
from qtool.cli.consent import for_a_checkpoint
from qtool.cli.output import Output, command
from qtool.errors import InputError, suggest, warn
from qtool.experience.records import Score
from qtool.export.exporting import export_checkpoint
from qtool.runs.checkpoint import locate
from qtool.runs.formatting import games_won, number
from qtool.runs.playing import play_against
from qtool.runs.scoring import score_checkpoint

_SCREENS = {"DISPLAY", "WAYLAND_DISPLAY"}


def evaluate(
    checkpoint: flags.Checkpoint,
    episodes: Annotated[
        int | None,
        flags.count("Episodes to play. Default: 100; 20 in real time; 3 if rendered."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="The seed of the episodes.")] = 0,
    epsilon: Annotated[
        float, typer.Option(metavar="E", help="The probability of a random action.")
    ] = 0.0,
    set_: Annotated[flags.Texts, flags.setting("Change the environment.", "env.KEY=VALUE")] = None,
    render: Annotated[bool, typer.Option("--render", help="Watch the agent play.")] = False,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record a video, as `.mp4` or `.gif`.")
    ] = None,
    trust: flags.Trust = False,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Evaluate a trained agent, watch it, or record a video of it."""
    with command(as_json=as_json) as output:
        if not 0 <= epsilon <= 1:
            raise InputError(f"--epsilon {epsilon} must be from 0 to 1.")
        if render and video:
            raise InputError("An environment renders either to the screen or to a video. Pick one.")
        if render and sys.platform == "linux" and not os.environ.keys() & _SCREENS:
            warn("There is no display. Try --video FILE.")
        path = locate(checkpoint)
        with progress_bar(output.console) as show_progress:
            score = score_checkpoint(
                path,
                episodes=episodes or (3 if render or video else None),
                seed=seed,
                epsilon=epsilon,
                changes=flags.assignments(set_),
                backend=backend,
                consent=for_a_checkpoint("Evaluating", path, trust=trust),
                render=render,
                video=flags.expand_home(video),
                show_progress=show_progress,
            )
        _print_score(output, path, score)
        if video:
            output.say(f"The video is {video}")
        summary = {name: getattr(score, name) for name in ("episodes", "mean", "std", "interval")}
        output.json(summary | asdict(score))


@contextmanager
def progress_bar(console: Console) -> Iterator[Callable[[int, int], None]]:
    """Yield a function that updates a bar. The bar appears at its first call, after any prompt."""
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


def _print_score(output: Output, path: Path, score: Score) -> None:
    played = "1 episode" if score.episodes == 1 else f"{score.episodes:,} episodes"
    output.say((f"{path}, {played}", "bold"))
    if score.games:
        output.say(games_won(score.games))
    table = Table.grid(Column(style="dim"), Column(justify="right", style="bold"), padding=(0, 2))
    ends = score.interval
    error = f"95% confidence interval {number(ends[0])} to {number(ends[1])}" if ends else ""
    spread = f"returns from {number(min(score.returns))} to {number(max(score.returns))}"
    table.add_row("mean return", number(score.mean), error)
    table.add_row("standard deviation", number(score.std), spread)
    if score.success_rate is not None:
        table.add_row("success rate", f"{score.success_rate:.0%}")
    table.add_row("mean length", number(fmean(score.lengths)))
    key = "eval.cap_steps" if score.capped else "env.max_episode_steps"
    limit = f"episodes, at {key} = {score.step_limit:,}" if score.cut_off else "episodes"
    table.add_row("cut off", f"{score.cut_off:,}", limit)
    for key, mean in score.info.items():
        table.add_row(Text(f"info: {key}"), number(mean))
    output.console.print(table)


def play(
    checkpoint: flags.Checkpoint,
    second: Annotated[bool, typer.Option("--second", help="Let the agent move first.")] = False,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="The seed of a game of chance.")
    ] = None,
    set_: Annotated[flags.Texts, flags.setting("Change the game.", "env.KEY=VALUE")] = None,
    trust: flags.Trust = False,
    backend: flags.Backend = None,
) -> None:
    """Play a game of two players against a trained agent, in the terminal."""
    with command(as_json=False) as output:

        def show(position: str) -> None:
            for line in ["", *position.splitlines(), ""]:
                output.say(line)

        def ask(position: str, legal: list[int]) -> int:
            show(position)
            moves = {str(move): move for move in legal}
            while True:
                try:
                    answer = input(f"Your move ({', '.join(moves)}, or q to quit): ").strip()
                except EOFError:
                    answer = "q"
                if answer in moves:
                    return moves[answer]
                if answer.lower() in ("q", "quit"):
                    output.say("The game is left unfinished.")
                    raise typer.Exit
                output.say(f"`{answer[:20]}` is not a legal move.")

        path = locate(checkpoint)
        position, total = play_against(
            path,
            moves_first=not second,
            seed=secrets.randbits(31) if seed is None else seed,
            changes=flags.assignments(set_),
            backend=backend,
            consent=for_a_checkpoint("Playing", path, trust=trust),
            ask=ask,
            tell=lambda action: output.say(f"The agent plays {action}."),
        )
        show(position)
        result = "You win" if total > 0 else "The agent wins" if total < 0 else "It is a draw"
        margin = f" by {number(abs(total))}" * (abs(total) not in (0, 1))
        output.say((f"{result}{margin}.", "bold"))


def export(
    checkpoint: flags.Checkpoint,
    out: Annotated[Path, flags.path("Write this file.", "FILE.onnx", "-o", "--out")],
    policy: Annotated[
        bool, typer.Option("--policy", help="Add an action mask input and a greedy action output.")
    ] = False,
    set_: Annotated[
        flags.Texts, flags.setting("Give the new path of your layers' file.", "network.kind=FILE")
    ] = None,
    trust: flags.Trust = False,
    backend: Annotated[
        str | None,
        typer.Option(metavar="|".join(BACKENDS), help="Ignored: export uses TensorFlow."),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Write a trained agent as ONNX, for programs without Keras."""
    with command(as_json=as_json) as output:
        if backend and backend not in BACKENDS:
            raise InputError(f"qtool has no backend `{backend}`. {suggest(backend, BACKENDS)}")
        moved = flags.assignments(set_).tables
        for name, table in moved.items():
            is_only_a_kind = isinstance(table, dict) and list(table) == ["kind"]
            if name not in ("network", "agent") or not is_only_a_kind:
                raise InputError("--set takes only network.kind and agent.kind here.")
        path = locate(checkpoint)
        consent = for_a_checkpoint("Exporting", path, trust=trust)
        exported = export_checkpoint(path, out, policy=policy, consent=consent, moved=moved)
        output.say((f"Wrote {out}", "bold"))
        for label, ports in (("Input", exported["inputs"]), ("Output", exported["outputs"])):
            for port in ports:
                shape = ", ".join(map(str, port["shape"]))
                output.row(label, f"{port['name']}: {port['dtype']} [{shape}]", 9)
        output.row("Checked", f"onnxruntime is within {exported['difference']:.1g} of Keras", 9)
        output.json({"out": str(out), **exported})
