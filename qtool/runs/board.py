"""Event files for TensorBoard."""

import time
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from qtool.extras import require_packages
from qtool.runs.atomic import writing

_BINS = 30


def check_can_write_events() -> None:
    require_packages("train.tensorboard", {"tensorboardX": "tensorboardX"})


class Board:
    """Not a `SummaryWriter`, whose thread dies on a full disk and leaves the run waiting."""

    def __init__(self, folder: Path, *, first_step: int) -> None:
        """What earlier files have from the first step on is hidden: it is being done again."""
        from tensorboardX.event_file_writer import EventsWriter

        self._folder = folder
        with writing(folder):
            folder.mkdir(exist_ok=True)
            # Files are named by the second and read in order, and a resume may come within one.
            suffix = f".{len(list(folder.iterdir())):06}"
            self._file = EventsWriter(str(folder.resolve() / "events"), suffix)
        self._write(first_step, session_log={"status": "START"})

    def numbers(self, group: str, row: Mapping[str, Any]) -> None:
        """A row of a log."""
        values = [
            {"tag": f"{group}/{name}", "simple_value": float(value)}
            for name, value in row.items()
            if name != "step" and isinstance(value, Real)
        ]
        self._write(row["step"], summary={"value": values})

    def weights(self, model: Any, step: int) -> None:
        from tensorboardX.summary import histogram

        for number, weight in enumerate(model.trainable_weights):
            tag = f"weights/{number:02}_{weight.name}"
            self._write(step, summary=histogram(tag, weight.numpy(), _BINS))

    def _write(self, step: int, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with writing(self._folder):
            self._file.write_event(Event(wall_time=time.time(), step=step, **content))

    def flush(self) -> None:
        with writing(self._folder):
            self._file.flush()

    def close(self) -> None:
        with suppress(OSError):  # the last flush has said so
            self._file.close()
