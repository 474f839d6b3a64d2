"""The steps of `qtool screen calibrate`, in order."""

import os
import queue
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from rich.console import Console
from rich.text import Text

from qtool.plugin import EnvironmentSetup, InputError, Progress, RunError, warn
from qtool_plugins.screen import desktop
from qtool_plugins.screen.calibration import learning, terminal
from qtool_plugins.screen.calibration.exploring import ExploringJob, Findings
from qtool_plugins.screen.calibration.proposal import Proposal, Table, files_of
from qtool_plugins.screen.calibration.showing import NOBODY_SECONDS, ShowingJob, Shown
from qtool_plugins.screen.environment import Screen
from qtool_plugins.screen.game import Game
from qtool_plugins.screen.options import LONGEST_SIDE, ScreenOptions, split_command
from qtool_plugins.screen.player import PlayerHandle
from qtool_plugins.screen.scores import require_ocr
from qtool_plugins.screen.windows import GameWindow

_GAMES_TRIED = 3
_WHICH_WINDOW = "Which window is the game's?"


@dataclass(frozen=True, kw_only=True)
class Flags:
    launch: str | None
    window: str | None
    visible: bool
    monitor: int
    display_size: tuple[int, int] | None
    seconds: float
    at_random: bool
    typed: bool
    yes: bool


def calibrate_game(console: Console, path: Path, flags: Flags) -> None:
    _check_is_free(path)
    table = _table_from(flags)
    _game_of(table | {"window": table.get("window", False)}).check()
    dialogs = None if flags.typed or flags.yes else _load_the_dialogs()
    if "window" not in table:
        table |= _pick_the_window(console, dialogs, flags)
    can_read = _can_read()
    shown = Shown() if flags.at_random or not _has_a_desktop() else _watch(console, table)
    game = _game_of(table)
    if game.options.is_visible:
        console.print(
            "qtool now plays by itself. Give the game the focus, and keep your hands off."
        )
    job = ExploringJob(game=game, shown=shown, seconds=flags.seconds, can_read=can_read)
    found: Findings = _run(console, job)
    if "launch" not in table and found.recording.titles:
        table["window"] = _common_title(table["window"], found.recording.titles)
    proposal = Proposal(table, found, path)
    if "launch" in table and path.resolve().parent != Path.cwd():
        proposal.written_folder = Path(
            os.path.relpath(Path.cwd(), path.resolve().parent)
        ).as_posix()
    console.print("Reading the recording.")
    proposal.propose(shown, can_read=can_read)
    _check_is_free(path)
    proposal.write()
    try:
        _review_and_try(console, proposal, dialogs, flags)
    except KeyboardInterrupt:
        console.print(Text(f"\n{path} has your answers so far."), soft_wrap=True)
        raise


def _review_and_try(console: Console, proposal: Proposal, dialogs: Any, flags: Flags) -> None:
    failed = None
    while True:
        terminal.show(console, proposal)
        if dialogs:
            console.print("Check the answers in the window that has opened.")
            before = proposal.options
            dialogs.review(proposal)
            if proposal.options != before:
                terminal.show(console, proposal)
        elif not flags.yes:
            terminal.review(console, proposal)
        if failed and failed[0] == proposal.options:
            raise RunError(f"{proposal.path} is written, but does not work yet. {failed[1]}")
        try:
            proposal.count = _try(console, proposal.options, 3 * flags.seconds)
            break
        except (InputError, RunError) as error:
            failed = proposal.options, error
            if flags.yes:
                raise RunError(
                    f"{proposal.path} is written, but does not work yet. {error}"
                ) from None
            console.print(Text(f"{error}\nChange an answer, or confirm to give up.", "red"))
    proposal.write()


def _try(console: Console, options: ScreenOptions, seconds: float) -> int:
    """Play the recipe at random and print what it read. Return how many games fit in parallel."""
    if options.seconds_of("after") and not options.score:
        raise RunError(
            "The agent would have nothing to learn from, as there is no score and no game is lost. "
            "Mark the score, or what shows when a game is over."
        )
    console.print("Trying the recipe, with random actions.")
    lengths: list[int] = []
    rng, length, score, memory = np.random.default_rng(), 0, None, 0
    first_step: tuple[float, float] | None = None  # its time, and the processor time until then
    with closing(Screen(options, EnvironmentSetup())) as environment:
        deadline = time.perf_counter() + max(seconds, options.seconds_of("after") or 0) + 10
        while len(lengths) < _GAMES_TRIED and (time.perf_counter() < deadline or not first_step):
            view = environment.observe(np.arange(1))
            steps = environment.step(environment.spaces.actions.random(rng, len(view.copies), None))
            for row, info in enumerate(steps.infos):
                length = 1 if steps.first[row] else length + 1
                score = info.get("score")
                if not first_step:
                    used, memory = _use_by_the_game()
                    first_step = time.perf_counter(), used
                if steps.episode_over[row]:
                    lengths.append(length)
                    console.print(f"  Game {len(lengths)} ended after {_summary(length, score)}.")
                    length = 0
        assert first_step is not None
        used, memory_at_the_end = _use_by_the_game()
        cores = (used - first_step[1]) / (time.perf_counter() - first_step[0])
    if environment.metrics(Progress())["game_crashes"]:
        raise RunError("The game hung or crashed. Check how a game starts, ends and restarts.")
    if length:
        console.print(f"  A game was still on after {_summary(length, score)}.")
    if not lengths:
        warn("No game ended in this trial, so env.game_over and env.restart are untried.")
    if lengths and max(lengths) < 3:
        raise RunError("Every game ended at once. Check how a game starts, ends and restarts.")
    if options.score and score is None:
        raise RunError("No score was read. Mark it again, or answer none.")
    count = learning.games_that_fit(cores, max(memory, memory_at_the_end))
    if not options.is_visible:
        console.print(f"  A game takes {cores:.0%} of a core, so training plays {count} at a time.")
    return count


def _use_by_the_game() -> tuple[float, int]:
    """Return the processor seconds so far and the bytes of a game, its player and its display."""
    seconds, memory = 0.0, 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])  # with those of the launches that have ended
            memory += process.memory_info().rss
    return seconds, memory


def _summary(steps: int, score: float | None) -> str:
    return f"{steps:,} step{'s' * (steps != 1)}" + f", with a score of {score}" * (
        score is not None
    )


def _check_is_free(path: Path) -> None:
    for file in files_of(path):
        if os.path.lexists(file):
            raise InputError(f"{file} exists, and is never overwritten. Name another recipe.")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise InputError(f"{path.parent} is no folder that can be written to. Name another.")


def _table_from(flags: Flags) -> Table:
    """Turn the command's flags into the beginning of an [env] table."""
    table: Table = {"actions": ["nothing", "nothing"], "game_over": "still"}
    table |= {"visible": True} if flags.visible else {}
    table |= {"monitor": flags.monitor} if flags.monitor > 1 else {}
    if flags.display_size:
        if not all(1 <= side <= LONGEST_SIDE for side in flags.display_size):
            raise InputError(f"--display-size needs two numbers from 1 to {LONGEST_SIDE:,}.")
        table["display_size"] = list(flags.display_size)
    try:
        if flags.launch and split_command(flags.launch):
            table |= {"launch": flags.launch, "window": True}
    except ValueError as error:
        raise InputError(f"--launch {error}.") from None
    if flags.window and not (flags.window.strip("* ") or "launch" in table):
        raise InputError("--window needs some of the title of the game's window.")
    return table | ({"window": flags.window} if flags.window else {})


def _game_of(table: Table) -> Game:
    return Game(ScreenOptions.model_validate(table))


def _has_a_desktop() -> bool:
    """Whether there is a desktop whose screen and keys qtool may read."""
    with suppress(InputError):
        desktop.check_desktop()
        desktop.ScreenCapture().close()
        return True
    return False


def _load_the_dialogs() -> Any:
    """Return the module that asks in a window, or None if the answers have to be typed."""
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        return None
    if not find_spec("_tkinter"):
        warn("This Python has no Tk (sudo apt install python3-tk), so the answers are typed.")
        return None
    from qtool_plugins.screen.calibration import dialogs

    if error := dialogs.why_no_window_opens():
        warn(f"No window can be opened ({error}), so the answers are typed.")
        return None
    return dialogs


def _can_read() -> bool:
    try:
        require_ocr("Reading the score, and words such as GAME OVER,")
    except InputError as error:
        warn(f"{error}\nCalibration goes on without, so the agent can only learn to survive.")
        return False
    return True


def _pick_the_window(console: Console, dialogs: Any, flags: Flags) -> Table:
    titles = [window.title for window in GameWindow().candidates() if window.title.strip("* ")]
    choices = [*dict.fromkeys(titles), f"None of them: it fills monitor {flags.monitor}"]
    if flags.yes:
        picked = None
    elif dialogs:
        picked = dialogs.pick(_WHICH_WINDOW, choices)
    else:
        picked = terminal.pick(console, _WHICH_WINDOW, choices)
    if picked is None:
        raise InputError("No game was picked. Give its title with --window, or use --launch.")
    return {"window": choices[picked]} if picked < len(choices) - 1 else {}


def _watch(console: Console, table: Table) -> Shown:
    (game := _game_of(table)).move_to_the_desktop()
    game.is_watched = True
    console.print(
        "Play a round or two, and then switch back to this window. "
        f"If nobody plays for {NOBODY_SECONDS} seconds, qtool goes on alone."
    )
    shown: Shown = _run(console, ShowingJob(game))
    console.print(Text(f"You played with: {', '.join(shown.controls) or 'nothing'}."))
    return shown if shown.controls else Shown()


def _run(console: Console, job: ShowingJob | ExploringJob) -> Any:
    """Run a job in a player's process, which has its own display and cleans up after any stop."""
    messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
    player = PlayerHandle(0, job, messages)
    try:
        while True:
            with suppress(queue.Empty):  # on Windows, Ctrl-C ends only a wait with a timeout
                if isinstance(message := messages.get(timeout=1)[1], Exception):
                    raise message
                if not isinstance(message, str):
                    return message
                console.print(Text(message, "dim"), soft_wrap=True)
    finally:
        player.stop()
        player.wait()


def _common_title(picked: str, titles: list[str]) -> str:
    """Keep the part of a title that stays, as when it shows the score."""
    if len({picked, *titles}) == 1 or "*" in picked:
        return picked
    start = os.path.commonprefix([picked, *titles]).rstrip("0123456789")  # noqa: RUF071
    return f"{start}*" if len(start.strip()) > 2 else picked
