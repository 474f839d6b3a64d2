"""The format number of each thing that is stored, and the migrations from older formats.

A reader takes every number up to its own. To raise one, add a migration, and a fixture
 in tests/promises.
"""

from pathlib import Path

from qtool.errors import InputError
from qtool.experience.records import State

CHECKPOINT = 2
"""2 adds memory, and factored, binned or nested actions. A file without those is written as 1."""
DATASET = 1
"""For what qtool adds to a Minari dataset: its part of the metadata, and its keys of `infos`."""
RUN_FOLDER = 1
STATE = 2
EXPERIMENT = 1
"""For experiment.json, study.json and outcome.json."""
ONNX = 2
"""For an exported file's metadata. It is written as 1 where a checkpoint is."""


def refuse_if_newer(path: Path, stored: int, known: int) -> None:
    if stored > known:
        raise InputError(
            f"{path} has format {stored}, and this qtool reads formats up to {known}. "
            "Install a newer qtool."
        )


def state_from_format_1(saved: State) -> State:
    """Rearrange a run's state as format 2 has it. The learner reads its own part in either."""
    if not saved:  # the run was killed before its first save
        return saved
    old = saved["session"]
    loop, trainer, logs, evaluation = (old[k] for k in ("loop", "learning", "journal", "examiner"))
    best, latest = evaluation["best"], evaluation["latest"]
    interval = saved["recipe"]["eval"]["every_steps"]
    is_due = interval and loop["progress"]["steps"] // interval > old["examined_step"] // interval
    session = {
        "loop": {key: loop[key] for key in ("progress", "is_learning", "generators", "exploration")}
        | {
            "rollout": {"environment": loop["environment"], "frame_stack": loop["history"]}
            | loop["counter"]
        },
        "trainer": trainer | _named(trainer["updates"], "updates", "skipped_updates"),
        "callbacks": {
            "qtool/reporter": {
                "recent": logs["recent"] | {"info": {}},
                "means": logs["means"],
                "reported_step": logs["reported_step"],
                "milestones": old["milestones"],
            },
            "qtool/logger": {
                "logs": _named(logs["logs"], "episodes", "progress", "evaluations", "values"),
                "info_columns": {},
            },
            "qtool/saver": {},
            "qtool/evaluation": evaluation
            | {
                "best": {"step": best["step"], "mean": best["mean"], "threshold": best["bar"]},
                "latest": latest and _named(latest, "step", "mean", "standard_error"),
            },
        },
        "due": ["qtool/evaluation"] if is_due else [],
    }
    return saved | {"session": session | {k: old[k] for k in ("timings", "globals", "ending")}}


def _named(values: list[object], *names: str) -> State:
    return dict(zip(names, values, strict=True))
