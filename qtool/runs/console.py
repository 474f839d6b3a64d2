"""The console for all output: it shows any text as text, and outlives a closed pipe."""

import errno
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any

import rich.console
from rich.segment import Segment
from rich.text import Text

from qtool.errors import CONTROLS, printable

_PIPE_IS_CLOSED = (errno.EPIPE, errno.ECONNRESET, errno.EINVAL)  # the last is Windows's


class Console(rich.console.Console):
    """Escapes control characters, and reads no markup, since text can come from anyone's files."""

    def __init__(self, *, markup: bool = False, **settings: Any) -> None:
        super().__init__(markup=markup, emoji=markup, highlight=False, **settings)

    def say(self, *parts: str | tuple[str, str]) -> None:
        """Print one line. A part is a text, or a text and its style."""
        styled = ((part, "") if isinstance(part, str) else part for part in parts)
        # Escaped here, as `Text` would drop a carriage return without a sign.
        line = Text.assemble(*((printable(text), style) for text, style in styled))
        self.print(line, soft_wrap=True)

    def render_str(self, text: str, **settings: Any) -> Text:
        return super().render_str(printable(text), **settings)

    def render(self, renderable: Any, options: Any = None) -> Iterable[Segment]:
        if isinstance(renderable, Text) and CONTROLS.search(plain := renderable.plain):
            spans, renderable = renderable.spans, renderable.blank_copy(printable(plain))
            for start, end, style in spans:
                renderable.stylize(style, *(len(printable(plain[:i])) for i in (start, end)))
        return super().render(renderable, options)

    @property
    def file(self) -> Any:
        return GuardedStream(super().file)

    @file.setter
    def file(self, stream: IO[str]) -> None:
        self._file = stream


class GuardedStream:
    """An output stream that discards what it is given once its pipe or terminal is gone."""

    def __init__(self, stream: IO[Any], on_closed_pipe: Callable[[], None] = lambda: None) -> None:
        self._stream, self._on_closed_pipe = stream, on_closed_pipe

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def buffer(self) -> "GuardedStream":
        return GuardedStream(self.__getattr__("buffer"), self._on_closed_pipe)

    def write(self, text: Any) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def writelines(self, lines: Iterable[Any]) -> None:
        self._attempt(self._stream.writelines, lines)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, method: Callable[..., Any], *arguments: Any) -> None:
        try:
            method(*arguments)
        except OSError as error:
            if error.errno not in (*_PIPE_IS_CLOSED, errno.EIO):
                raise
            # What is still buffered would otherwise fail again, at the latest when Python exits.
            with Path(os.devnull).open("wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if error.errno in _PIPE_IS_CLOSED:
                self._on_closed_pipe()
