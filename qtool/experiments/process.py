"""Doing a job in a process of its own, so that no run can change, or end, another."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import psutil

from qtool.experiments.jobs import OUTCOME, OUTPUT, Glimpse, Job, Outcome, best_by_halfway, glimpse
from qtool.runs.atomic import writing
from qtool.runs.folder import RunFolder

_POLL_SECONDS = 0.5
_SECONDS_TO_SAVE = 120
_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
# The path comes first, because it says where qtool and the user's modules are.
_PROGRAM = (
    "import json, sys; sys.path[:] = json.loads(sys.stdin.readline()); "
    "from qtool.experiments.child import serve; serve()"
)


def usable_cores() -> list[int]:
    process = psutil.Process()
    is_known = hasattr(process, "cpu_affinity")  # not on macOS
    return process.cpu_affinity() if is_known else list(range(os.cpu_count() or 1))


def do_in_a_process(
    job: Job,
    *,
    threads: int,
    cores: Sequence[int] = (),
    variables: Mapping[str, str] = {},
    working_folder: Path | None = None,
    tell: Callable[[Glimpse], None],
    must_stop: Callable[[], bool],
) -> None:
    """Afterwards its folder has an outcome, or, if it had to stop, a run that can be resumed."""
    run = RunFolder(job.folder)
    with writing(job.folder):
        if run.recipe.exists() and not run.state.exists():  # there is nothing to resume from
            shutil.rmtree(job.folder)
        job.folder.mkdir(parents=True, exist_ok=True)
        (job.folder / OUTCOME).unlink(missing_ok=True)
        output = (job.folder / OUTPUT).open("ab")
    limits = dict.fromkeys(_THREAD_LIMITS, str(threads))
    with output:
        child = subprocess.Popen(
            [sys.executable, "-P", "-X", "utf8", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            cwd=working_folder,
            env={**os.environ, **limits, **variables},
            start_new_session=True,  # one Ctrl-C must not come to it twice
        )
    try:
        _hand_over(job, child, cores)
        while _is_running(child) and not (must_stop() or _is_hopeless(job)):
            tell(glimpse(job))
    finally:
        _end(child)
    if _is_hopeless(job):
        Outcome(steps=glimpse(job).steps).write(job.folder / OUTCOME)
    elif not (job.outcome() or must_stop()):
        error = (
            f"Its process ended with status {child.returncode}. It may have crashed or run out of "
            f"memory: see its {OUTPUT}, or lower --jobs."
        )
        Outcome(error=error).write(job.folder / OUTCOME)
    if job.outcome() and not job.keeps_state:
        shutil.rmtree(run.state, ignore_errors=True)


def _hand_over(job: Job, child: subprocess.Popen[bytes], cores: Sequence[int]) -> None:
    assert child.stdin is not None
    with suppress(psutil.Error, AttributeError):  # XLA counts its threads by these
        if cores:
            psutil.Process(child.pid).cpu_affinity(list(cores))
    messages = (
        [str(Path(p).absolute()) for p in sys.path],
        asdict(job) | {"folder": str(job.folder.resolve())},
    )
    with suppress(OSError):  # it has ended, which is reported
        child.stdin.write("".join(f"{json.dumps(message)}\n" for message in messages).encode())
        child.stdin.flush()


def _is_running(child: subprocess.Popen[bytes], wait_seconds: float = _POLL_SECONDS) -> bool:
    with suppress(subprocess.TimeoutExpired):
        child.wait(wait_seconds)
    return child.returncode is None


def _is_hopeless(job: Job) -> bool:
    if job.hopeless_below is None:
        return False
    best = best_by_halfway(job)
    return best is not None and best < job.hopeless_below


def _end(child: subprocess.Popen[bytes]) -> None:
    assert child.stdin is not None
    with suppress(OSError):
        child.stdin.close()
    if _is_running(child, _SECONDS_TO_SAVE):
        child.kill()
        child.wait()
