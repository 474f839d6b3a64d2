"""Event files for TensorBoard."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qtool.errors import InputError
from qtool.runs.atomic import writing


def check_can_write_events() -> None:
    if not find_spec("tensorboardX"):
        raise InputError("train.tensorboard needs a package. Run: pip install tensorboardX")


class Board:
    def __init__(self, folder: Path, *, first_step: int) -> None:
        """What earlier files have from the first step on is hidden: it is being done again."""
        from tensorboardX import SummaryWriter

        with writing(folder):
            folder.mkdir(exist_ok=True)
            # Files are named by the second and read in order, and a resume may come within one.
            suffix = f".{len(list(folder.iterdir())):06}"
            self._writer = SummaryWriter(
                str(folder.resolve()), purge_step=first_step, flush_secs=5, filename_suffix=suffix
            )

    def numbers(self, group: str, row: Mapping[str, Any]) -> None:
        """A row of a log."""
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float):
                self._writer.add_scalar(f"{group}/{name}", value, row["step"])

    def weights(self, model: Any, step: int) -> None:
        for number, weight in enumerate(model.trainable_weights):
            self._writer.add_histogram(
                f"weights/{number:02}_{weight.name}", weight.numpy(), step, 30
            )

    def close(self) -> None:
        self._writer.close()
