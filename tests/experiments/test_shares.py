import os
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from qtool.experiments import executor, planning, shares
from qtool.experiments.jobs import OUTPUT, Job
from tests.helpers import quick_recipe

GPUS, MEMORY = "CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_MEM_FRACTION"


@pytest.fixture(autouse=True)
def _with_five_cores(monkeypatch):
    monkeypatch.setattr(shares, "usable_cores", lambda: [0, 2, 4, 6, 7])
    for name in (GPUS, MEMORY):
        monkeypatch.delenv(name, raising=False)


def all_of(size, pins_cores=True):
    lender = shares.Shares(size, pins_cores=pins_cores)
    with ExitStack() as stack:
        return [stack.enter_context(lender.borrowed()) for _ in range(size)]


def test_the_cores_are_shared_out():
    assert [share.cores for share in all_of(2)] == [[0, 4, 7], [2, 6]]
    unpinned = all_of(2, pins_cores=False)
    assert [(s.cores, s.variables["OMP_NUM_THREADS"]) for s in unpinned] == [([], "3"), ([], "2")]
    assert {(*s.cores, s.variables["OMP_NUM_THREADS"]) for s in all_of(6)} == {("1",)}


def test_the_gpus_and_their_memory_are_shared_out(monkeypatch):
    monkeypatch.setenv(GPUS, "3, 1,-1,2")
    found = [(share.variables[GPUS], float(share.variables[MEMORY])) for share in all_of(5)]
    assert found == [("3", 0.25), ("1", 0.375), ("3", 0.25), ("1", 0.375), ("3", 0.25)]
    monkeypatch.setenv(MEMORY, "0.1")
    assert MEMORY not in all_of(1)[0].variables
    monkeypatch.setenv(GPUS, "")
    assert GPUS not in all_of(1)[0].variables


@pytest.mark.skipif(os.name == "nt", reason="the stand-in is a script")
@pytest.mark.parametrize(("status", "expected"), [(0, ["GPU-a", "GPU-b"]), (9, [])])
def test_the_gpus_are_those_that_the_driver_lists(tmp_path, monkeypatch, status, expected):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shares.usable_gpus() == []
    Path("nvidia-smi").write_text(f"#!/bin/sh\necho GPU-a\necho GPU-b\nexit {status}\n")
    Path("nvidia-smi").chmod(0o755)
    assert shares.usable_gpus() == expected


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no CPU affinity")
def test_a_job_gets_its_share_and_not_the_allocator_setting_of_dask(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    monkeypatch.setenv(GPUS, "5,6")
    core = shares.psutil.Process().cpu_affinity()[-1]
    monkeypatch.setattr(shares, "usable_cores", lambda: [core])
    shown = f"*map(os.environ.get, {[GPUS, 'MALLOC_TRIM_THRESHOLD_']})"
    program = f"import os, psutil; print(*psutil.Process().cpu_affinity(), {shown})"
    monkeypatch.setattr(executor, "_JOB", program)
    executor.LocalExecutor(1).run(Job(name="a", tables={"seed": 0}, folder=Path("a"), episodes=1))
    assert Path("a", OUTPUT).read_text().split() == [str(core), "5", "None"]


@pytest.mark.parametrize(("device", "expected"), [("gpu", 4), ("auto", 5)])
def test_by_default_a_gpu_gets_four_jobs(monkeypatch, device, expected):
    monkeypatch.setenv(GPUS, "0")
    monkeypatch.setattr(planning, "usable_cores", shares.usable_cores)
    monkeypatch.setattr(planning, "memory_limit", lambda: 10**11)
    recipe = quick_recipe({"train.device": device})
    assert planning.make_executor([recipe], 10, None, None, []).size == expected
