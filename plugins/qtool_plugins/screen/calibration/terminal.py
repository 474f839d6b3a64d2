"""Calibration's questions in a terminal."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from qtool.plugin import InputError
from qtool_plugins.screen.calibration.proposal import QUESTIONS, Proposal, files_of
from qtool_plugins.screen.commands.previewing import in_a_row, outlined, with_rulers
from qtool_plugins.screen.vision import Vision


def pick(console: Console, question: str, choices: Sequence[str]) -> int | None:
    """Return the number of a choice from 0, or None if the input has ended."""
    for number, choice in enumerate(choices, 1):
        console.print(Text(f"{number:3}  {choice}"), soft_wrap=True)
    while (answer := _ask(console, f"{question} Type its number")) is not None:
        if answer in map(str, range(1, len(choices) + 1)):
            return int(answer) - 1
        console.print(f"Type a number from 1 to {len(choices)}.", style="red")
    return None


def show(console: Console, proposal: Proposal) -> None:
    """Print the answers, and save a picture of them."""
    table = Table.grid(padding=(0, 2))
    for style in ("dim", "bold", "cyan", ""):
        table.add_column(style=style, overflow="fold")
    for number, name in enumerate((question.name for question in QUESTIONS), 1):
        cells = str(number), name, proposal.answer_to(name), proposal.notes.get(name, "")
        table.add_row(*map(Text, cells))
    console.print(table)
    frames, (*_, path) = (proposal.frame_in_play, proposal.frame_at_an_end), files_of(proposal.path)
    images, vision = [frame.image for frame in frames], Vision(proposal.options)
    in_a_row([with_rulers(outlined(image, vision.places_in(image))) for image in images]).save(path)
    line = Text.assemble((str(path), "cyan"), " shows these places in play and at a game's end.")
    console.print(line, soft_wrap=True)


def review(console: Console, proposal: Proposal) -> None:
    """Take changes until the user accepts the answers, or the input ends."""
    names = {str(number): question for number, question in enumerate(QUESTIONS, 1)}
    names |= {question.name: question for question in QUESTIONS}
    while choice := _ask(console, "Press Enter to try this, or type a line's number to change it"):
        if not (question := names.get(choice.lower())):
            console.print(f"Type a number from 1 to {len(QUESTIONS)}.", style="red")
            continue
        while answer := _ask(console, f"{question.name.capitalize()} ({question.hint})"):
            try:
                proposal.answer(question.name, answer)
            except InputError as error:
                console.print(
                    Text(f"{error} Enter keeps the answer as it is.", "red"), soft_wrap=True
                )
            else:
                show(console, proposal)
                break


def _ask(console: Console, question: str) -> str | None:
    console.print(Text.assemble((question, "bold"), ": "), end="", soft_wrap=True)
    try:
        return console.input().strip()
    except EOFError:
        console.print()
        return None
