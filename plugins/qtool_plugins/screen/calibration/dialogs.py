"""Calibration's questions in a window, where a box is dragged on the recording."""

import gc
import tkinter as tk
from collections.abc import Callable, Sequence
from functools import partial, wraps
from tkinter import ttk
from typing import Any, ParamSpec, TypeVar

import numpy as np
from PIL import Image

from qtool.plugin import InputError
from qtool_plugins.screen.calibration.proposal import QUESTIONS, Proposal, Question
from qtool_plugins.screen.vision import Vision

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")
TITLE = "qtool screen calibrate"
_COLORS = {"game over": "#e0106a", "score": "#00a040", "player": "#c07000", "view": "#1080ff"}
_PANEL_WIDTH = 400
_LEAST_DRAG = 4


def _collecting(ask: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """Free a closed window at once, because Tk aborts the process if another thread does it."""

    @wraps(ask)
    def ask_and_collect(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Answer:
        answer = ask(*arguments, **keywords)
        gc.collect()
        return answer

    return ask_and_collect


@_collecting
def why_no_window_opens() -> str | None:
    try:
        tk.Tk().destroy()
    except tk.TclError as error:
        return str(error)
    return None


def _open() -> tk.Tk:
    root = tk.Tk(className="qtool")
    root.title(TITLE)
    root.resizable(width=False, height=False)
    if root.tk.call("tk", "windowingsystem") == "x11":  # whose default theme is from the 1990s
        ttk.Style(root).theme_use("clam")

    def let_signals_through() -> None:  # Python handles Ctrl-C only while it runs Python
        root.after(200, let_signals_through)

    def stop_at_an_error(_: Any, error: BaseException, __: Any) -> None:
        raise SystemExit from error

    root.report_callback_exception = stop_at_an_error
    let_signals_through()
    return root


def _run(root: tk.Tk) -> None:
    root.protocol("WM_DELETE_WINDOW", root.quit)
    try:
        root.mainloop()
    except SystemExit as stop:  # the one exception that Tk lets out of a callback
        raise stop.__cause__ or stop from None
    finally:
        for pending in root.tk.call("after", "info"):
            root.after_cancel(pending)
        root.destroy()


@_collecting
def pick(question: str, choices: Sequence[str]) -> int | None:
    """Return the number of a choice from 0, or None if the window was closed."""
    root, picked = _open(), []

    def take(number: int) -> None:
        picked.append(number)
        root.quit()

    (page := ttk.Frame(root, padding=12)).pack()
    ttk.Label(page, text=question).pack(pady=(0, 8))
    for number, choice in enumerate(choices):
        ttk.Button(page, text=choice[:100], command=partial(take, number)).pack(fill="x", pady=2)
    _run(root)
    return picked[0] if picked else None


@_collecting
def review(proposal: Proposal) -> None:
    """Take changes until the user confirms the answers, or closes the window."""
    _run(ReviewWindow(proposal).root)


class ReviewWindow:
    def __init__(self, proposal: Proposal) -> None:
        self._proposal, self.root = proposal, _open()
        recording = proposal.found.recording
        self._frames = [frame for frame in recording.frames if frame.size == recording.size]
        room = (
            self.root.winfo_screenwidth() - _PANEL_WIDTH - 80,
            self.root.winfo_screenheight() - 200,
        )
        self._zoom = max(min(room[0] / recording.size[0], room[1] / recording.size[1], 2), 0.1)
        self._zoom = int(self._zoom) or self._zoom
        self._marked = tk.StringVar(self.root, "score")
        self._position = tk.IntVar(self.root, self._frames.index(proposal.frame_in_play))
        self._entries: dict[str, ttk.Entry] = {}
        self._notes: dict[str, ttk.Label] = {}
        self._corner = (0, 0)
        (page := ttk.Frame(self.root, name="page", padding=12)).pack()
        self._build_the_picture(ttk.Frame(page, name="left"))
        self._build_the_answers(ttk.Frame(page, name="right"))
        self._refresh()

    def _build_the_picture(self, side: ttk.Frame) -> None:
        side.pack(side="left", anchor="n", padx=(0, 16))
        (marks := ttk.Frame(side, name="marks")).pack(anchor="w", pady=(0, 6))
        ttk.Label(marks, text="Drag a box to mark:").pack(side="left")
        for name, color in _COLORS.items():
            ttk.Style(self.root).configure(style := f"{color[1:]}.TRadiobutton", foreground=color)
            choice: Any = {"text": name, "value": name, "variable": self._marked, "style": style}
            button = ttk.Radiobutton(marks, name=name, command=self._go_to_the_mark, **choice)
            button.pack(side="left", padx=6)
        width, height = (max(round(length * self._zoom), 1) for length in self._frames[0].size)
        self._size = width, height
        self._canvas = canvas = tk.Canvas(side, name="picture", highlightthickness=0)
        canvas.configure(width=width, height=height, cursor="crosshair")
        canvas.pack()
        canvas.bind("<ButtonPress-1>", self._begin_a_drag)
        canvas.bind("<B1-Motion>", self._drag)
        canvas.bind("<ButtonRelease-1>", self._end_a_drag)
        slider = ttk.Scale(side, name="slider", to=len(self._frames) - 1, variable=self._position)
        slider.configure(command=lambda _: self._draw())
        slider.pack(fill="x", pady=6)
        self._caption = ttk.Label(side)
        self._caption.pack(anchor="w")

    def _build_the_answers(self, side: ttk.Frame) -> None:
        side.pack(side="left", fill="y")
        side.columnconfigure(1, minsize=_PANEL_WIDTH - 90)
        for row, question in enumerate(QUESTIONS):
            name = question.name
            label = ttk.Label(
                side, text=name, foreground=_COLORS.get(name, ""), font="TkHeadingFont"
            )
            label.grid(row=2 * row, column=0, sticky="w", padx=(0, 8))
            self._entries[name] = entry = ttk.Entry(side, name=name)
            entry.grid(row=2 * row, column=1, sticky="ew")
            for event in ("<Return>", "<FocusOut>"):
                entry.bind(event, partial(self._take_typed, question))
            self._notes[name] = ttk.Label(
                side, name=f"note on {name}", wraplength=_PANEL_WIDTH - 90
            )
            self._notes[name].grid(row=2 * row + 1, column=1, sticky="w", pady=(1, 7))
        button = ttk.Button(side, name="confirm", text="Try this recipe", command=self._confirm)
        button.grid(row=2 * len(QUESTIONS), column=1, sticky="se")
        side.rowconfigure(2 * len(QUESTIONS), weight=1)

    def _refresh(self, only: str | None = None) -> None:
        """Show the proposal's answers, without wiping a refused one that is still being typed."""
        for question in QUESTIONS:
            name, note = question.name, self._notes[question.name]
            if only in (None, name) or str(note["foreground"]) != "red":
                self._entries[name].delete(0, "end")
                self._entries[name].insert(0, self._proposal.answer_to(name))
                text = self._proposal.notes.get(name)
                note.configure(text=text or question.hint, foreground="black" if text else "gray40")
        self._draw()

    def _draw(self) -> None:
        frame, canvas = self._frames[self._position.get()], self._canvas
        how = Image.Resampling.NEAREST if self._zoom >= 1 else Image.Resampling.LANCZOS
        pixels = frame.image.resize(self._size, how).tobytes()
        self._photo = tk.PhotoImage(master=canvas, data=b"P6 %d %d 255 " % self._size + pixels)
        canvas.delete("all")
        canvas.create_image(0, 0, image=self._photo, anchor="nw")
        places = Vision(self._proposal.options).places_in(frame.image)
        for question in QUESTIONS:
            if box := places.get(question.key or ""):
                x, y, width, height = (self._zoom * value for value in box)
                color = _COLORS[question.name]
                canvas.create_rectangle(x, y, x + width, y + height, outline=color, width=2)
        phase = {"menu": "between games", "play": "in play", "over": "game over"}[frame.phase]
        place = f"Frame {self._position.get() + 1:,} of {len(self._frames):,}"
        self._caption.configure(text=f"{place} of the recording: {phase}")

    def _go_to_the_mark(self) -> None:
        is_the_end = self._marked.get() == "game over"
        frame = self._proposal.frame_at_an_end if is_the_end else self._proposal.frame_in_play
        self._position.set(self._frames.index(frame))
        self._draw()

    def _inside(self, event: Any) -> tuple[int, int]:
        return min(max(event.x, 0), self._size[0]), min(max(event.y, 0), self._size[1])

    def _begin_a_drag(self, event: Any) -> None:
        self._corner = self._inside(event)

    def _drag(self, event: Any) -> None:
        self._canvas.delete("drag")
        look: Any = {"outline": _COLORS[self._marked.get()], "width": 2, "dash": (4, 2)}
        self._canvas.create_rectangle(*self._corner, *self._inside(event), tags="drag", **look)

    def _end_a_drag(self, event: Any) -> None:
        self._canvas.delete("drag")
        (left, right), (top, bottom) = map(
            sorted, zip(self._corner, self._inside(event), strict=True)
        )
        if min(right - left, bottom - top) >= _LEAST_DRAG:
            x, y, x_end, y_end = (int(value / self._zoom) for value in (left, top, right, bottom))
            if self._marked.get() == "view":  # which is cut from the shifted image
                image = self._frames[self._position.get()].image
                shift = Vision(self._proposal.options).shift(image)
                corners = np.add([(x, y), (x_end, y_end)], shift).clip(0, image.size)
                x, y, x_end, y_end = corners.ravel().tolist()
            self._take(self._marked.get(), f"{x} {y} {x_end - x} {y_end - y}")

    def _take_typed(self, question: Question, _: Any = None) -> bool:
        text = self._entries[question.name].get()
        is_unchanged = text.strip() in ("", self._proposal.answer_to(question.name))
        return is_unchanged or self._take(question.name, text)

    def _take(self, name: str, text: str) -> bool:
        self._notes[name].configure(text="Checking it on the recording…", foreground="black")
        self.root.update_idletasks()
        try:
            self._proposal.answer(name, text, self._frames[self._position.get()])
        except InputError as error:
            self._notes[name].configure(text=str(error), foreground="red")
            return False
        self._refresh(only=name)
        return True

    def _confirm(self) -> None:
        if all(map(self._take_typed, QUESTIONS)):
            self.root.quit()
