"""The format number of each thing that is stored.

A reader takes every number up to its own. To raise one, add a migration where it is read, and a
fixture in tests/promises.
"""

from pathlib import Path

from qtool.errors import InputError

CHECKPOINT = 1
RUN_FOLDER = 1
STATE = 1
EXPERIMENT = 1
"""Of experiment.json, study.json and outcome.json."""
ONNX = 1
"""Of an exported file's metadata."""


def refuse_if_newer(path: Path, stored: int, known: int) -> None:
    if stored > known:
        raise InputError(
            f"{path} has format {stored}, and this qtool reads formats up to {known}. "
            "Install a newer qtool."
        )
