"""Doing jobs on a Dask cluster that shares no files with the user."""

import asyncio
import logging
import uuid
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from qtool.errors import InputError, QtoolWarning, RunError
from qtool.experiments import luggage
from qtool.experiments.crew import Crew
from qtool.experiments.jobs import OUTCOME, Glimpse, Job, Outcome
from qtool.experiments.visit import unzip, visit, zipped
from qtool.runs.atomic import writing

_SECONDS_TO_CONNECT = 4
_POLL_SECONDS = 0.5


class ClusterCrew(Crew):
    """Dask gives a lost worker's job to another, which begins it again."""

    def __init__(self, address: str, size: int | None, send: Sequence[Path]) -> None:
        self._address, self._send = address, send
        self._client = _connect(address)
        threads = sum(self._client.nthreads().values())
        if not threads:
            message = f"The scheduler has no workers yet. Start one: dask worker {address}"
            warnings.warn(message, QtoolWarning, stacklevel=1)
        super().__init__(size or max(threads, 1))
        self._channel = f"qtool-{uuid.uuid4().hex}"
        self._listeners: dict[str, Callable[[Glimpse], None]] = {}
        self._client.subscribe_topic(self._channel, self._hear)

    def _hear(self, event: tuple[float, dict[str, Any]]) -> None:
        news = event[1]
        if tell := self._listeners.get(news["folder"]):
            tell(Glimpse(steps=news["steps"], done=news["done"], mean_return=news["mean_return"]))

    def _do(self, job: Job, tell: Callable[[Glimpse], None]) -> None:
        from distributed import KilledWorker

        self._listeners[str(job.folder)] = tell
        try:
            folder = self._result_of(job)
        except KilledWorker:
            error = "Each worker that took it was lost. It may need more memory than they have."
            with writing(job.folder):
                job.folder.mkdir(parents=True, exist_ok=True)
            Outcome(error=error).write(job.folder / OUTCOME)
            return
        finally:
            del self._listeners[str(job.folder)]
        if folder:
            with writing(job.folder):
                unzip(folder, job.folder)

    def _result_of(self, job: Job) -> bytes | None:
        from distributed import Event

        parcel = job, zipped(job.folder), luggage.pack(job.tables, self._send)
        settings = {"home": str(Path.cwd()), "channel": self._channel, "release": version("qtool")}
        try:
            future = self._client.submit(visit, *parcel, pure=False, **settings)
            while True:
                with suppress(TimeoutError):
                    return future.result(_POLL_SECONDS)
                if self._client.status != "running":
                    raise CancelledError
                if self._stopping.is_set():
                    if str(job.folder) not in self.under_way:  # no worker has taken it
                        return future.cancel()
                    Event(self._channel, self._client).set()
        except CancelledError as error:
            raise RunError(
                f"The scheduler at {self._address} was lost. What is finished is kept: start it "
                "again, and then this command."
            ) from error
        except (ImportError, RuntimeError) as error:
            reason = str(error).strip().partition("\n")[0][:200]
            raise InputError(
                f"The cluster cannot run qtool ({reason}). "
                "Install the same qtool for the scheduler and for every worker."
            ) from error

    def close(self) -> None:
        self._client.close(timeout=_SECONDS_TO_CONNECT)


def _connect(address: str) -> Any:
    if not find_spec("distributed"):
        raise InputError('--scheduler needs a package. Run: pip install "dask[distributed]"')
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
