"""A video file, written frame by frame."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from qtool.errors import InputError
from qtool.extras import require_packages
from qtool.runs.atomic import check_can_write, replacing

_ENCODINGS = {
    # Most players want H.264 in 4:2:0, which needs even sides.
    ".mp4": "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -pix_fmt yuv420p",
    # One palette for the whole video would hold every frame in memory until the end. With one per
    # frame, a pixel of the same index may have changed, so none is left out.
    ".gif": "-vf split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1 -gifflags 0",
}


def check_can_film(path: Path) -> None:
    check_can_write("--video", path, *_ENCODINGS)
    require_packages("--video", {"imageio_ffmpeg": "imageio-ffmpeg"})


@contextmanager
def filming(path: Path, frames_per_second: float) -> Iterator[Callable[[Any], None]]:
    """A function that takes the next frame. The file appears when the block ends well."""
    unfinished = path.with_name(f".unfinished-{path.name}")
    with TemporaryFile() as complaints:
        encoder = _Encoder(unfinished, frames_per_second, complaints)
        try:
            with suppress(_EncoderEnded):
                yield encoder.write
            with replacing(path) as partial:
                if encoder.close():
                    complaints.seek(0)
                    raise OSError(complaints.readline().decode(errors="replace").strip())
                unfinished.replace(partial)
        finally:
            encoder.close()
            unfinished.unlink(missing_ok=True)


class _EncoderEnded(Exception):
    """Its complaint says why."""


class _Encoder:
    """An FFmpeg process, which starts once the first frame has given the size."""

    def __init__(self, path: Path, frames_per_second: float, complaints: IO[bytes]) -> None:
        self._path, self._rate, self._complaints = path, frames_per_second, complaints
        self._process: Any = None

    def write(self, frame: Any) -> None:
        picture = np.asarray(frame)
        if not (picture.ndim == 3 and picture.shape[2] in (3, 4) and picture.dtype == np.uint8):
            given = "nothing" if frame is None else f"{picture.dtype} of shape {picture.shape}"
            raise InputError(
                f"The environment's `render` gave {given}. For --video it must return a "
                '[height, width, 3] array of uint8 when its render_mode is "rgb_array".'
            )
        if self._process is None:
            self._start(picture.shape)
        if picture.shape != self._shape:
            raise InputError(
                f"The environment's `render` gave shape {self._shape} and then {picture.shape}. "
                "For --video it must keep to one size."
            )
        try:
            self._process.stdin.write(picture[..., :3].tobytes())
        except OSError:
            raise _EncoderEnded from None

    def close(self) -> int:
        if self._process is None:
            return 0
        if not self._process.stdin.closed:
            self._process.communicate()
        return self._process.returncode

    def _start(self, shape: tuple[int, ...]) -> None:
        from imageio_ffmpeg import get_ffmpeg_exe

        self._shape = shape
        source = f"-f rawvideo -pix_fmt rgb24 -s {shape[1]}x{shape[0]} -r {self._rate} -i pipe:0"
        encoding = _ENCODINGS[self._path.suffix.lower()].split()
        words = ["-y", "-v", "error", *source.split(), *encoding, f"file:{self._path}"]
        self._process = Popen([get_ffmpeg_exe(), *words], stdin=PIPE, stderr=self._complaints)
