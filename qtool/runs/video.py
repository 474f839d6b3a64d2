"""Writing a video file, frame by frame."""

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


def check_can_write_video(path: Path) -> None:
    check_can_write("--video", path, *_ENCODINGS)
    require_packages("--video", {"imageio_ffmpeg": "imageio-ffmpeg"})


@contextmanager
def video_writer(path: Path, frames_per_second: float) -> Iterator[Callable[[Any], None]]:
    """Yield a function that adds a frame. The file appears if the block ends without an error."""
    unfinished = path.with_name(f".unfinished-{path.name}")
    with TemporaryFile() as stderr:
        encoder = _Encoder(unfinished, frames_per_second, stderr)
        try:
            with suppress(_EncoderEnded):
                yield encoder.write
            with replacing(path) as partial:
                if encoder.close():
                    stderr.seek(0)
                    raise OSError(stderr.readline().decode(errors="replace").strip())
                unfinished.replace(partial)
        finally:
            encoder.close()
            unfinished.unlink(missing_ok=True)


class _EncoderEnded(Exception):
    """FFmpeg has exited early. Its stderr says why."""


class _Encoder:
    """An FFmpeg process, which starts once the first frame has given the size."""

    def __init__(self, path: Path, frames_per_second: float, stderr: IO[bytes]) -> None:
        self._path, self._rate, self._stderr = path, frames_per_second, stderr
        self._process: Any = None

    def write(self, frame: Any) -> None:
        image = np.asarray(frame)
        if not (image.ndim == 3 and image.shape[2] in (3, 4) and image.dtype == np.uint8):
            given = "nothing" if frame is None else f"{image.dtype} of shape {image.shape}"
            raise InputError(
                f"The environment's `render` gave {given}. For --video it must return a "
                '[height, width, 3] array of uint8 when its render_mode is "rgb_array".'
            )
        if self._process is None:
            self._start(image.shape)
        if image.shape != self._shape:
            raise InputError(
                f"The environment's `render` gave shape {self._shape} and then {image.shape}. "
                "For --video it must keep to one size."
            )
        try:
            self._process.stdin.write(image[..., :3].tobytes())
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
        self._process = Popen([get_ffmpeg_exe(), *words], stdin=PIPE, stderr=self._stderr)
