"""Reading the screen, in the units in which the pointer moves."""

from typing import Any

from PIL import Image

from qtool.plugin import InputError
from qtool_plugins.screen.options import Box


class Camera:
    """On Windows, making one also makes this process count true pixels, as PyAutoGUI then does."""

    def __init__(self) -> None:
        import mss

        try:
            self._screen: Any = mss.MSS()
        except mss.ScreenShotError as error:
            raise InputError(
                f"The display cannot be read ({error}). Check DISPLAY, or have qtool start the "
                "game on a private display, with env.launch."
            ) from error

    def monitor(self, number: int) -> Box:
        """0 is all of them together."""
        monitors = self._screen.monitors
        if number >= len(monitors):
            raise InputError(
                f"env.monitor is {number}, but the last monitor is number {len(monitors) - 1}."
            )
        found = monitors[number]
        return found["left"], found["top"], found["width"], found["height"]

    def pixels(self, box: Box) -> Image.Image:
        """On a Retina display there are more of them than the box says."""
        shot = self._screen.grab(dict(zip(("left", "top", "width", "height"), box, strict=True)))
        return Image.frombytes("RGB", tuple(shot.size), shot.raw, "raw", "BGRX")

    def grab(self, box: Box) -> Image.Image:
        frame = self.pixels(box)
        return frame if frame.size == box[2:] else frame.resize(box[2:], Image.Resampling.BOX)

    def close(self) -> None:
        self._screen.close()
