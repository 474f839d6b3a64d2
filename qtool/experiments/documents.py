"""The JSON files of experiments and studies. Each carries a format number."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from qtool.errors import InputError
from qtool.runs import formats
from qtool.runs.atomic import replacing

EXPERIMENT, STUDY = "experiment.json", "study.json"


class Document(BaseModel):
    format: int = formats.EXPERIMENT

    def write(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.write_text(json.dumps(self.model_dump(), indent=1) + "\n", encoding="utf-8")


Kind = TypeVar("Kind", bound=Document)


def read(kind: type[Kind], path: Path) -> Kind | None:
    """None if there is no such file."""
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
        formats.refuse_if_newer(path, stored["format"], formats.EXPERIMENT)
        return kind.model_validate(stored)
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is damaged. Copy it again, or use another folder.") from error


def check_is_for(name: str, folder: Path) -> None:
    """Refuse a folder that another command has written to."""
    commands = {EXPERIMENT: "experiment", STUDY: "tune", "recipe.toml": "train"}
    for other, command in commands.items():
        is_a_run = other != "recipe.toml" or (folder / "run.json").exists()
        if other != name and is_a_run and (folder / other).exists():
            raise InputError(f"{folder} was written by `qtool {command}`. Choose another --out.")
