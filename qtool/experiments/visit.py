"""A job's stay on a Dask worker."""

import io
import shutil
import zipfile
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from qtool.errors import InputError
from qtool.experiments.jobs import Glimpse, Job
from qtool.experiments.process import do_in_a_process, usable_cores
from qtool.plugin.user_files import ROOT_VARIABLE, below
from qtool.runs.folder import RunFolder

MAX_STATE_BYTES = 512 * 2**20


def has_too_large_a_state(folder: Path) -> bool:
    """Dask holds in memory all that travels."""
    return sum(path.stat().st_size for path in RunFolder(folder).state.glob("*")) > MAX_STATE_BYTES


def zipped(folder: Path) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path in folder.rglob("[!.]*"):
            archive.write(path, path.relative_to(folder))
    return buffer.getvalue()


def unzip(content: bytes, folder: Path) -> None:
    """In the place of what the folder had."""
    arrival = folder.with_name(f".arriving-{folder.name}")
    shutil.rmtree(arrival, ignore_errors=True)
    arrival.mkdir(parents=True)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        archive.extractall(arrival)
    shutil.rmtree(folder, ignore_errors=True)
    arrival.rename(folder)


def visit(
    job: Job, begun: bytes, files: dict[str, bytes], *, home: str, channel: str, release: str
) -> bytes:
    """The task. `files` are laid out as at the user's, whose working folder is `home`."""
    from distributed import Event, get_worker

    if (own := version("qtool")) != release:
        raise InputError(f"A worker has qtool {own}, and this is {release}. Install the same.")
    worker, stopping, name = get_worker(), Event(channel), str(job.folder)
    task = worker.state.tasks[worker.get_current_task()]

    def tell(seen: Glimpse) -> None:
        worker.log_event(channel, {"folder": name, **asdict(seen)})

    with TemporaryDirectory(dir=worker.local_directory) as scratch:
        root, job = Path(scratch, "files"), replace(job, folder=Path(scratch, "run"))
        below(root, Path(home)).mkdir(parents=True)
        for path, content in files.items():
            (place := below(root, Path(path))).parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(content)
        unzip(begun, job.folder)
        do_in_a_process(
            job,
            threads=max(len(usable_cores()) // worker.state.nthreads, 1),
            variables={ROOT_VARIABLE: str(root)},
            working_folder=below(root, Path(home)),
            tell=tell,
            must_stop=lambda: task.state == "cancelled" or stopping.is_set(),
        )
        if has_too_large_a_state(job.folder):
            if not job.outcome():
                return b""  # what the user has can at least be resumed
            shutil.rmtree(RunFolder(job.folder).state)
        return zipped(job.folder)
