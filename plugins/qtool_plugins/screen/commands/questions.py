"""Asking in the terminal until the answer is right."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from PIL import Image
from pydantic import ValidationError
from rich.console import Console
from rich.text import Text

from qtool.plugin import InputError, RunError
from qtool_plugins.screen.game import Lost

Answer = TypeVar("Answer")


class Questions:
    def __init__(self, console: Console, scratch: Path) -> None:
        self._console, self._scratch = console, scratch

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(text, style), soft_wrap=True)

    def show(self, picture: Image.Image, name: str) -> None:
        picture.save(path := self._scratch / f"{name}.png")
        self._console.print(Text.assemble("Open ", (str(path), "cyan")), soft_wrap=True)

    def ask(self, question: str, accept: Callable[[str], Answer], default: str = "") -> Answer:
        """`accept` refuses an answer by raising."""
        while True:
            prompt = Text.assemble((question, "bold"), f" [{default}]" * bool(default), ": ")
            self._console.print(prompt, end="", soft_wrap=True)
            try:
                answer = self._console.input().strip() or default
            except EOFError:
                raise InputError(
                    "The input ended before the last question. Nothing was written."
                ) from None
            try:
                return accept(answer)
            except Lost:
                raise
            except ValidationError as error:
                problem = error.errors()[0]
                key = ".".join(part for part in problem["loc"] if isinstance(part, str))
                self.say(f"{key or 'It'}: {problem['msg'].removeprefix('Value error, ')}", "red")
            except (ValueError, InputError, RunError) as error:
                self.say(str(error), "red")


def numbers(answer: str, *counts: int) -> list[int]:
    words = re.findall(r"[^\s,\[\]()]+", answer)
    if len(words) not in counts or not all(re.fullmatch(r"[0-9]{1,5}", word) for word in words):
        raise ValueError(f"Give {' or '.join(map(str, counts))} whole numbers.")
    return list(map(int, words))


def moves(answer: str) -> list[str]:
    """Commas part them, but for one between a click's numbers."""
    answer = re.sub(r"(click\s+\d+)\s*,", r"\1 ", answer)
    parts = [" ".join(part.strip("\"' ").split()) for part in answer.strip("[]").split(",")]
    return [] if answer.lower() == "none" else list(filter(None, parts))


def yes(answer: str) -> bool:
    if answer.lower() not in ("y", "yes", "n", "no"):
        raise ValueError("Answer yes or no.")
    return answer.lower().startswith("y")
