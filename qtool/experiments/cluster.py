"""Run jobs on a Dask cluster that shares no file system with the user."""

import asyncio
import io
import logging
import time
import uuid
import warnings
import zipfile
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from distributed import Client, Event, KilledWorker, Security, get_worker, rpc

from qtool.errors import InputError, RunError, warn
from qtool.experiments import upload
from qtool.experiments.executor import Executor, delete_state, run_in_subprocess
from qtool.experiments.jobs import OUTCOME, Job, JobProgress, OnProgress, Outcome
from qtool.experiments.shares import Shares
from qtool.plugin.references import ROOT_VARIABLE, below
from qtool.runs import atomic
from qtool.runs.atomic import WriteError, writing
from qtool.runs.folder import RunFolder

_SECONDS_TO_CONNECT = 4
_POLL_SECONDS = 0.25
_POLLS_PER_WORKER_CHECK = 20
MAX_STATE_BYTES = 512 * 2**20
_shares: dict[str, Shares] = {}
"""In a worker's process, by its id."""


class ClusterExecutor(Executor):
    """Runs jobs on Dask workers. If a worker dies, Dask restarts its job on another."""

    def __init__(self, address: str, size: int | None, send: Sequence[Path]) -> None:
        self._address, self._send = address, send
        self._client = _connect(address)
        super().__init__(size or max(self._count_threads(), 1))
        self._channel = f"qtool-{uuid.uuid4().hex}"
        self._listeners: dict[str, OnProgress] = {}
        self._client.subscribe_topic(self._channel, self._on_event)

    def _on_event(self, event: tuple[float, tuple[str, dict[str, Any]]]) -> None:
        _, (folder, progress) = event
        if on_progress := self._listeners.get(folder):
            on_progress(JobProgress(**progress))

    def _run(self, job: Job, on_progress: OnProgress) -> None:
        if _state_is_too_large(job.folder):
            raise InputError(
                f"{job.folder} has a state above {MAX_STATE_BYTES >> 20} MiB, too large to send. "
                "Finish it without --scheduler, or move it away to restart that run."
            )
        with RunFolder(job.folder).locked():  # what is trained here meanwhile would be overwritten
            self._listeners[str(job.folder)] = on_progress
            try:
                with writing(job.folder):
                    (job.folder / OUTCOME).unlink(missing_ok=True)  # left by an earlier attempt
                    sent = _zip(job.folder)
                result = self._result_of(job, sent)
            finally:
                del self._listeners[str(job.folder)]
            if isinstance(result, Outcome):
                result.write(job.folder / OUTCOME)
            elif result:
                with writing(job.folder):
                    apply_changes(job.folder, sent, result)

    def _result_of(self, job: Job, saved: bytes) -> bytes | Outcome | None:
        """Return the zipped run folder, a failure, or nothing if the job stopped with no result."""
        inputs = job, saved, upload.pack(job.tables, self._send)
        settings = {"home": str(Path.cwd()), "channel": self._channel, "release": version("qtool")}
        try:
            return self._wait_for(
                self._client.submit(run_remote_job, *inputs, pure=False, **settings)
            )
        except KilledWorker:
            return job.failure("Every worker that ran it died. It may need more memory.")
        except Exception as error:
            if isinstance(error, CancelledError) or self._client.status != "running":
                raise RunError(
                    f"The scheduler at {self._address} was lost. Finished runs are kept. "
                    "Restart the scheduler, then repeat this command."
                ) from error
            if isinstance(error, OSError | WriteError):
                return job.failure(f"On its worker: {error}")
            reason = str(error).strip().partition("\n")[0][:200]
            raise InputError(
                f"The cluster cannot run qtool: {reason.rstrip('.')}. "
                "Install the same qtool for the scheduler and for every worker."
            ) from error

    def _wait_for(self, future: Any) -> bytes | None:
        # Poll, because a timeout on `result` would also abort a long download.
        for polls in count(1):
            if future.done():
                break
            if self._client.status != "running":
                raise CancelledError
            if self._stopping.is_set():
                Event(self._channel, self._client).set()
                is_taken = any(future.key in keys for keys in self._client.processing().values())
                has_begun = is_taken or self._client.who_has([future]).get(future.key)
                if self._killing.is_set() or not has_begun:
                    return future.cancel()
            elif polls % _POLLS_PER_WORKER_CHECK == 0:
                self._count_threads()
            time.sleep(_POLL_SECONDS)
        return future.result()

    def _count_threads(self) -> int:
        if not (threads := sum(self._client.nthreads().values())):
            warn(f"Waiting for a worker. Start one with: dask worker {self._address}")
        return threads

    def close(self) -> None:
        self._client.close(timeout=_SECONDS_TO_CONNECT)


def _connect(address: str) -> Any:
    for name in ("distributed", "distributed.client"):  # we report their errors ourselves
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "Sending large graph")
    with suppress(Exception):  # an unknown server can cause any error
        # Ask first: a Client would hang on another kind of server, such as the dashboard.
        if asyncio.run(asyncio.wait_for(_role_at(address), _SECONDS_TO_CONNECT)) == "Scheduler":
            return Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    raise InputError(
        f"No Dask scheduler answers at `{address}`. Start one with `dask scheduler`, and give "
        "the address that it prints, such as tcp://127.0.0.1:8786."
    )


async def _role_at(address: str) -> str:
    async with rpc(address, connection_args=Security().get_connection_args("client")) as server:
        return (await server.identity())["type"]


def _state_is_too_large(folder: Path) -> bool:
    """Check the size of a run's saved state, because Dask holds all that it sends in memory."""
    return sum(path.stat().st_size for path in RunFolder(folder).state.glob("*")) > MAX_STATE_BYTES


def _zip(folder: Path) -> bytes:
    """Pack a folder's files, except the hidden ones such as its lock."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for path in filter(Path.is_file, folder.rglob("*")):
            if not any(part.startswith(".") for part in path.relative_to(folder).parts):
                archive.write(path, path.relative_to(folder))
    return buffer.getvalue()


def apply_changes(folder: Path, sent: bytes, returned: bytes) -> None:
    """Repeat in a folder what a worker did to its copy. All other files stay as they are."""
    with (
        zipfile.ZipFile(io.BytesIO(sent)) as before,
        zipfile.ZipFile(io.BytesIO(returned)) as after,
        TemporaryDirectory(prefix=".arriving-", dir=folder) as scratch,
    ):
        known = {(file.filename, file.CRC) for file in before.infolist()}
        changed = (file for file in after.infolist() if (file.filename, file.CRC) not in known)
        arrived = [Path(after.extract(file, scratch)).relative_to(scratch) for file in changed]
        # In this order, an interruption leaves no file that refers to one that has not arrived.
        for name in sorted(
            arrived, key=lambda n: (n.name == OUTCOME, n.suffix == ".json", -len(n.parts))
        ):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            atomic.replace(Path(scratch, name), folder / name)
        for gone in {*before.namelist()} - {*after.namelist()}:
            (folder / gone).unlink(missing_ok=True)
            with suppress(OSError):  # it has other files
                (folder / gone).parent.rmdir()


def run_remote_job(
    job: Job, saved: bytes, files: dict[str, bytes], *, home: str, channel: str, release: str
) -> bytes:
    """Run a job on a Dask worker, and return its zipped run folder.

    `saved` is the zipped folder to resume from. `files` are the user's, by their absolute paths on
    the user's machine, where `home` is the working directory.
    """
    if (own := version("qtool")) != release:
        raise InputError(f"A worker has qtool {own}, and this is {release}. Install the same.")
    worker, stopping, name = get_worker(), Event(channel), str(job.folder)
    task = worker.state.tasks[worker.get_current_task()]
    # Cores are not pinned, as other workers may be on the same machine. Of two threads that
    # both make the shares, `setdefault` keeps the first one's.
    shares = _shares.get(worker.id) or _shares.setdefault(
        worker.id, Shares(worker.state.nthreads, pins_cores=False)
    )

    with TemporaryDirectory(dir=worker.local_directory) as scratch, shares.borrowed() as share:
        root, job = Path(scratch, "files"), replace(job, folder=Path(scratch, "run"))
        below(root, Path(home)).mkdir(parents=True)
        for path, content in files.items():
            (place := below(root, Path(path))).parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(content)
        with zipfile.ZipFile(io.BytesIO(saved)) as archive:
            archive.extractall(job.folder)
        run_in_subprocess(
            job,
            lambda progress: worker.log_event(channel, (name, asdict(progress))),
            lambda: task.state == "cancelled" or stopping.is_set(),
            variables=share.variables | {ROOT_VARIABLE: str(root)},
            working_folder=below(root, Path(home)),
        )
        if _state_is_too_large(job.folder):
            if not job.outcome():
                return b""  # keep the user's older folder, which can be resumed
            delete_state(job.folder)
        return _zip(job.folder)
