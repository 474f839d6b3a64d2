"""Sharing out a machine's cores and GPUs among the jobs that run on it at once."""

import os
import queue
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile

import psutil

_THREAD_LIMITS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
)
_GPUS = "CUDA_VISIBLE_DEVICES"
_JAX_MEMORY = ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION")
_MEMORY_TO_SHARE = 0.75  # as much as JAX takes alone


@dataclass(frozen=True)
class Share:
    """What one job may use."""

    cores: list[int]
    """Empty if it is not pinned."""
    variables: dict[str, str]
    """The environment variables that limit its threads, its GPU and that GPU's memory."""


class Shares:
    """Lends each of `size` jobs a share, for as long as it runs."""

    def __init__(self, size: int, *, pins_cores: bool) -> None:
        cores, gpus = usable_cores(), usable_gpus()
        self._free: queue.SimpleQueue[Share] = queue.SimpleQueue()
        for slot in range(size):
            own = cores[slot::size] if size <= len(cores) else []
            variables = dict.fromkeys(_THREAD_LIMITS, str(len(own) or 1))
            if gpus:
                variables[_GPUS] = gpus[slot % len(gpus)]
                sharing = len(range(slot % len(gpus), size, len(gpus)))
                # Only JAX plans by the GPU's size, when it keeps a replay buffer's frames there.
                if not os.environ.keys() & _JAX_MEMORY:
                    variables[_JAX_MEMORY[0]] = f"{_MEMORY_TO_SHARE / sharing:.4f}"
            self._free.put(Share(own if pins_cores else [], variables))

    @contextmanager
    def borrowed(self) -> Iterator[Share]:
        share = self._free.get()
        try:
            yield share
        finally:
            self._free.put(share)


def usable_cores() -> list[int]:
    process = psutil.Process()
    is_known = hasattr(process, "cpu_affinity")  # macOS has no CPU affinity
    return process.cpu_affinity() if is_known else list(range(os.cpu_count() or 1))


def usable_gpus() -> list[str]:
    """Return the NVIDIA GPUs that this process may use, as CUDA_VISIBLE_DEVICES names them."""
    if _GPUS in os.environ:  # CUDA reads up to the first entry that is none, such as -1
        entries = map(str.strip, os.environ[_GPUS].split(","))
        return list(takewhile(lambda e: e.isdigit() or e.startswith(("GPU-", "MIG-")), entries))
    with suppress(OSError, subprocess.SubprocessError):
        words = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        answer = subprocess.run(words, capture_output=True, text=True, check=True, timeout=30)
        return answer.stdout.split()
    return []
