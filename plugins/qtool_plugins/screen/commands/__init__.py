"""`qtool screen`. Each command imports its code only when it runs, to keep `--help` quick."""

from os.path import expanduser
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Set up a desktop game.", no_args_is_help=True)

Recipe = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A TOML file of a screen game, or `dino`.")
]
Set = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting.")
]
NewRecipe = Annotated[Path, typer.Argument(metavar="FILE", help="The recipe to write.")]
NewFolder = Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="The folder to make.")]
Seconds = Annotated[float, typer.Option(min=0.1, max=3600, metavar="S", help="How long to watch.")]
Random = Annotated[
    bool | None,
    typer.Option(
        "--random/--hands-off",
        help="Play at random, or press nothing. Default: at random only on a private display.",
        show_default=False,
    ),
]
Visible = Annotated[bool, typer.Option("--visible", help="Use the desktop, even on Linux.")]


@app.command()
def doctor(
    context: typer.Context,
    visible: Visible = False,
    browser: Annotated[str | None, typer.Option(metavar="PATH", help="The browser to try.")] = None,
) -> None:
    """Check that this machine can capture a game's screen and press its keys."""
    from qtool_plugins.screen.commands.checkup import check_up

    with context.obj.running() as console:
        check_up(console, visible=visible, browser=browser)


@app.command()
def calibrate(
    context: typer.Context,
    recipe: NewRecipe = Path("game.toml"),
    launch: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Start the game with this command."),
    ] = None,
    window: Annotated[
        str | None,
        typer.Option(metavar="TITLE", help="The title of the game's window. Default: you pick it."),
    ] = None,
    random: Annotated[
        bool, typer.Option("--random", help="Do not wait for you to play: only qtool plays.")
    ] = False,
    typed: Annotated[
        bool, typer.Option("--typed", help="Ask in the terminal, even if a window can be opened.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Accept what is proposed.")] = False,
    visible: Visible = False,
    monitor: Annotated[int, typer.Option(min=1, metavar="N", help="The monitor to use.")] = 1,
    display_size: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="WIDTH HEIGHT", help="A private display's size. Default: 1280 720."),
    ] = None,
    seconds: Annotated[
        float,
        typer.Option(
            min=0.1,
            max=3600,
            metavar="S",
            help="qtool's own play takes about six times this. Raise it if a game is slow to end.",
        ),
    ] = 15,
) -> None:
    """Watch a game being played, propose its recipe, and try it."""
    from qtool_plugins.screen.calibration.command import Flags, calibrate_game

    with context.obj.running() as console:
        flags = Flags(
            launch=launch,
            window=window,
            visible=visible,
            monitor=monitor,
            display_size=display_size,
            seconds=seconds,
            at_random=random,
            typed=typed,
            yes=yes,
        )
        calibrate_game(console, path := Path(expanduser(recipe)), flags)
        console.print(f"Wrote {path}. Next:", style="bold", markup=False, soft_wrap=True)
        for name in ("screen preview", "train"):
            line = context.obj.command_line(name, path)
            console.print(f"  {line}", style="cyan", markup=False, soft_wrap=True)


@app.command()
def preview(
    context: typer.Context,
    recipe: Recipe,
    set_: Set = None,
    seconds: Seconds = 15,
    random: Random = None,
    frames: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Read frames that `record` saved here.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option("-o", "--out", metavar="FILE", help="Save the last view as PNG.")
    ] = None,
) -> None:
    """Show what the agent sees, and what is read as the game's end and its score."""
    from qtool_plugins.screen.commands.previewing import game_of, recorded, show, watched

    with context.obj.running() as console:
        game = game_of(context.obj, recipe, set_)
        seen = recorded(game, frames) if frames else watched(game, console, seconds, random)
        show(console, game.options, seen, out and Path(expanduser(out)))


@app.command()
def record(
    context: typer.Context,
    recipe: Recipe,
    out: NewFolder = Path("frames"),
    set_: Set = None,
    seconds: Seconds = 15,
    random: Random = None,
) -> None:
    """Save a game's frames as PNG, to tune a recipe on with `preview --frames`."""
    from qtool_plugins.screen.commands.previewing import game_of, save, watched

    with context.obj.running() as console:
        game = game_of(context.obj, recipe, set_)
        count = save(game.options, watched(game, console, seconds, random), Path(expanduser(out)))
        console.print(f"Saved {count:,} frames in {out}.", markup=False, soft_wrap=True)
