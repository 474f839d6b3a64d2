"""Run jobs on a Dask cluster that shares no file system with the user."""

import asyncio
import io
import logging
import shutil
import time
import uuid
import warnings
import zipfile
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from qtool.errors import InputError, QtoolWarning, RunError
from qtool.experiments import upload
from qtool.experiments.executor import Executor
from qtool.experiments.jobs import OUTCOME, Job, JobProgress, Outcome
from qtool.experiments.process import run_in_subprocess, usable_cores
from qtool.extras import require_packages
from qtool.plugin.references import ROOT_VARIABLE, below
from qtool.runs.atomic import WriteError, writing
from qtool.runs.folder import RunFolder

_SECONDS_TO_CONNECT = 4
_POLL_SECONDS = 0.25
_POLLS_PER_HEAD_COUNT = 20
MAX_STATE_BYTES = 512 * 2**20


class ClusterExecutor(Executor):
    """Dask gives a lost worker's job to another, which begins it again."""

    def __init__(self, address: str, size: int | None, send: Sequence[Path]) -> None:
        self._address, self._send = address, send
        self._client = _connect(address)
        super().__init__(size or max(self._count_the_threads(), 1))
        self._channel = f"qtool-{uuid.uuid4().hex}"
        self._listeners: dict[str, Callable[[JobProgress], None]] = {}
        self._client.subscribe_topic(self._channel, self._hear)

    def _hear(self, event: tuple[float, dict[str, Any]]) -> None:
        news = event[1]
        if tell := self._listeners.get(news["folder"]):
            tell(
                JobProgress(steps=news["steps"], done=news["done"], mean_return=news["mean_return"])
            )

    def _do(self, job: Job, tell: Callable[[JobProgress], None]) -> None:
        if has_too_large_a_state(job.folder):
            raise InputError(
                f"{job.folder} has a state above {MAX_STATE_BYTES >> 20} MiB, which cannot travel. "
                "Finish it without --scheduler, or delete it to begin that run anew."
            )
        self._listeners[str(job.folder)] = tell
        try:
            result = self._result_of(job)
        finally:
            del self._listeners[str(job.folder)]
        with writing(job.folder):
            if isinstance(result, Outcome):
                job.folder.mkdir(parents=True, exist_ok=True)
                result.write(job.folder / OUTCOME)
            elif result:
                unzip(result, job.folder)
            else:
                (job.folder / OUTCOME).unlink(missing_ok=True)  # of an earlier try

    def _result_of(self, job: Job) -> bytes | Outcome | None:
        """Its folder; or why none came; or nothing, if it was stopped with nothing to bring."""
        from distributed import KilledWorker

        parcel = job, zipped(job.folder), upload.pack(job.tables, self._send)
        settings = {"home": str(Path.cwd()), "channel": self._channel, "release": version("qtool")}
        try:
            return self._wait_for(
                self._client.submit(run_remote_job, *parcel, pure=False, **settings)
            )
        except KilledWorker:
            return Outcome(error="Each worker that took it was lost. It may need more memory.")
        except Exception as error:
            if isinstance(error, CancelledError) or self._client.status != "running":
                raise RunError(
                    f"The scheduler at {self._address} was lost. What is finished is kept: start "
                    "it again, and then this command."
                ) from error
            if isinstance(error, OSError | WriteError):
                return Outcome(error=f"On its worker: {error}")
            reason = str(error).strip().partition("\n")[0][:200]
            raise InputError(
                f"The cluster cannot run qtool: {reason.rstrip('.')}. "
                "Install the same qtool for the scheduler and for every worker."
            ) from error

    def _wait_for(self, future: Any) -> bytes | None:
        from distributed import Event

        # Not `result` with a timeout, which would also break off a long download.
        for polls in count(1):
            if future.done():
                break
            if self._client.status != "running":
                raise CancelledError
            if self._stopping.is_set():
                Event(self._channel, self._client).set()
                is_taken = any(future.key in keys for keys in self._client.processing().values())
                if not (is_taken or self._client.who_has([future]).get(future.key)):
                    return future.cancel()
            elif polls % _POLLS_PER_HEAD_COUNT == 0:
                self._count_the_threads()
            time.sleep(_POLL_SECONDS)
        return future.result()

    def _count_the_threads(self) -> int:
        if not (threads := sum(self._client.nthreads().values())):
            message = f"Waiting for a worker. Start one with: dask worker {self._address}"
            warnings.warn(message, QtoolWarning, stacklevel=1)
        return threads

    def close(self) -> None:
        self._client.close(timeout=_SECONDS_TO_CONNECT)


def _connect(address: str) -> Any:
    require_packages("--scheduler", {"distributed": "dask[distributed]"})
    from distributed import Client

    for name in ("distributed", "distributed.client"):  # they log tracebacks of what we explain
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "Sending large graph")
    with suppress(Exception):  # whatever answers there can say anything
        # A client would wait for ever on a server of another kind, such as the dashboard's.
        if asyncio.run(asyncio.wait_for(_role_at(address), _SECONDS_TO_CONNECT)) == "Scheduler":
            return Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    raise InputError(
        f"No Dask scheduler answers at `{address}`. Start one with `dask scheduler`, and give "
        "the address that it prints, such as tcp://127.0.0.1:8786."
    )


async def _role_at(address: str) -> str:
    from distributed import Security, rpc

    async with rpc(address, connection_args=Security().get_connection_args("client")) as server:
        return (await server.identity())["type"]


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


def run_remote_job(
    job: Job, begun: bytes, files: dict[str, bytes], *, home: str, channel: str, release: str
) -> bytes:
    """The task. `files` are laid out as at the user's, whose working folder is `home`."""
    from distributed import Event, get_worker

    if (own := version("qtool")) != release:
        raise InputError(f"A worker has qtool {own}, and this is {release}. Install the same.")
    worker, stopping, name = get_worker(), Event(channel), str(job.folder)
    task = worker.state.tasks[worker.get_current_task()]

    def tell(seen: JobProgress) -> None:
        worker.log_event(channel, {"folder": name, **asdict(seen)})

    with TemporaryDirectory(dir=worker.local_directory) as scratch:
        root, job = Path(scratch, "files"), replace(job, folder=Path(scratch, "run"))
        below(root, Path(home)).mkdir(parents=True)
        for path, content in files.items():
            (place := below(root, Path(path))).parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(content)
        unzip(begun, job.folder)
        run_in_subprocess(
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
