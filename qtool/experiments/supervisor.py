"""The process between an experiment and a job. It leaves none of a stopped job's processes behind.

A job cannot do this for itself: its environment may hang while it holds the GIL, and the experiment
may have been killed. This file runs as a script and imports nothing of qtool's, to stay small.

The first argument is a JSON list: the job's folder, the seconds that a stopped job may go without
writing to it, and its cores. The rest is the job's command. The first line on stdin is passed on to
the job. A second line, or the end of stdin, asks the job to save and stop. A third line kills it.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

KILLED = 124
"""The exit status if the job did not stop in time."""
_MOST_SECONDS_TO_SAVE = 120
_PR_SET_CHILD_SUBREAPER = 36


class Supervisor:
    def __init__(self, command: list[str], folder: str, patience: float, cores: list[int]) -> None:
        self._folder, self._patience = Path(folder), patience
        self._must_stop, self._must_kill = threading.Event(), threading.Event()
        self._descendants: list[psutil.Process] = []
        self._has_killed = False
        if sys.platform == "linux":  # adopt the job's orphans, so that they can still be found
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        elif sys.platform == "win32":  # a job object holds all descendants, orphans too
            self._kernel = kernel = ctypes.windll.kernel32
            self._group = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
            kernel.AssignProcessToJobObject(
                self._group, ctypes.c_void_p(kernel.GetCurrentProcess())
            )
        with suppress(psutil.Error, AttributeError):  # XLA sizes its thread pool by the affinity
            if cores:
                psutil.Process().cpu_affinity(cores)
        for name in {"SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"} & signal.Signals.__members__.keys():
            signal.signal(signal.Signals[name], lambda *_: self._must_stop.set())
        self._job = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
        self._process = psutil.Process(self._job.pid)

    def run(self) -> int:
        """Wait for the job, and return its exit status as a shell would give it."""
        for target in (self._read_orders, self._stop_the_job):
            threading.Thread(target=target, daemon=True).start()
        status = self._wait()
        status = KILLED if self._has_killed else status if status >= 0 else 128 - status
        # What a finished job leaves may be meant to stay, such as a server that other jobs share.
        if status or self._must_stop.is_set():
            self._end_descendants()
            if sys.platform == "win32":  # this ends the supervisor too
                self._kernel.TerminateJobObject(self._group, ctypes.c_uint(status))
        return status

    def _wait(self) -> int:
        if sys.platform != "linux":
            return self._job.wait()
        while (ended := os.wait())[0] != self._job.pid:  # this also reaps the adopted orphans
            pass
        return os.waitstatus_to_exitcode(ended[1])

    def _read_orders(self) -> None:
        assert self._job.stdin is not None
        with suppress(OSError):  # the job has died
            self._job.stdin.write(f"{json.dumps(sys.path)}\n{sys.stdin.readline()}".encode())
        sys.stdin.readline()
        self._must_stop.set()
        if sys.stdin.readline():
            self._must_kill.set()

    def _stop_the_job(self) -> None:
        """Close the job's stdin, and kill the job unless it ends or is busy saving."""
        assert self._job.stdin is not None
        self._must_stop.wait()
        self._descendants = psutil.Process().children(recursive=True)
        self._job.stdin.close()
        deadline, before = time.monotonic() + _MOST_SECONDS_TO_SAVE, None
        while (now := self._times_of_change()) != before and time.monotonic() < deadline:
            before = now
            self._must_kill.wait(self._patience)
        with suppress(psutil.Error):
            self._has_killed = self._process.is_running()
            self._process.kill()

    def _times_of_change(self) -> list[float]:
        """Return when a file was last added to the run's folder, and to its state."""
        with suppress(OSError):
            return [path.stat().st_mtime for path in (self._folder, self._folder / "state")]
        return []

    def _end_descendants(self) -> None:
        """Give the job's processes a second to clean up, then terminate them, then kill them."""
        for end in ("is_running", "terminate", "kill", "kill"):  # one may have forked meanwhile
            found = {*self._descendants, *psutil.Process().children(recursive=True)}
            for process in found:
                with suppress(psutil.Error):
                    getattr(process, end)()
            psutil.wait_procs(found, timeout=1)


if __name__ == "__main__":
    # A normal exit would wait for the thread that reads stdin.
    os._exit(Supervisor(sys.argv[2:], *json.loads(sys.argv[1])).run())
