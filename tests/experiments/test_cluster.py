"""A real Dask scheduler and two workers on loopback, each in a folder of its own."""

import json
import shutil
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from qtool.experiments import upload
from qtool.experiments.cluster import _zip, apply_changes
from tests.experiments.kit import held, started, wait_for, write_project
from tests.helpers import QUICK, contents, outcome

LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Its address, the scheduler's process and the workers'."""
    with ExitStack() as stack:

        def start(name, *words):
            return stack.enter_context(started("dask", *words, *LOOPBACK, folder=tmp_path / name))

        notice = tmp_path / "scheduler.json"
        scheduler = start("scheduler", "scheduler", "--port", 0, "--scheduler-file", notice)
        address = json.loads(wait_for(lambda: notice.exists() and notice.read_text()))["address"]
        alone = ("--nthreads", 1, "--no-nanny", "--local-directory")
        workers = [start(n, "worker", address, *alone, tmp_path / n) for n in ("first", "second")]
        logs = [tmp_path / name / "stderr.log" for name in ("first", "second")]
        wait_for(lambda: all("Registered to" in log.read_text() for log in logs))
        write_project(tmp_path / "user")
        monkeypatch.chdir(tmp_path / "user")
        yield address, scheduler, workers


def experiment(address, seeds):
    flags = ("--scheduler", address, "--send", "data.txt", "--out", "far", "--json")
    return "experiment", "world.toml", "--seeds", seeds, *flags


def test_a_worker_is_killed_in_mid_run_and_the_scores_are_those_of_a_local_run(cli, cluster):
    (address, _, workers), gate = cluster, Path("gate")
    (gate / "shut").touch()
    with started("qtool", *experiment(address, 2)) as process:
        wait_for(lambda: len(held(gate)) == 2)
        homes = {Path(file).relative_to(Path.cwd().parent).parts[0] for file in held(gate).values()}
        assert homes == {"first", "second"}
        sockets = [s for s in psutil.net_connections() if s.pid == process.pid]
        assert {(s.status, s.laddr.ip) for s in sockets} == {("ESTABLISHED", "127.0.0.1")}
        workers[0].kill()
        workers[0].wait()
        (gate / "shut").unlink()
        printed = process.communicate(timeout=200)[0]
    assert process.returncode == 0, Path("stderr.log").read_text()
    local = cli("experiment", "world.toml", "--seeds", 2, "--out", "near", "--json")
    (found,) = json.loads(printed)["recipes"]
    assert [found] == json.loads(local.stdout)["recipes"]
    assert len(set(found["scores"])) == 2
    for seed in ("seed-0", "seed-1"):
        assert outcome(Path("far/world", seed)) == outcome(Path("near/world", seed))
    back = cli("eval", "far/world/seed-0", "--trust", "--json")
    assert json.loads(back.stdout)["mean"] == found["scores"][0]


@pytest.mark.slow
def test_a_stopped_run_comes_back_and_goes_out_again(cli, cluster):
    (address, _, _), gate = cluster, Path("gate")
    (gate / "shut").touch()
    with started("qtool", *experiment(address, 3), "--jobs", 3) as process:
        wait_for(lambda: len(held(gate)) == 2)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 143
    assert len(list(Path("far").rglob("last.keras"))) == 2
    (gate / "shut").unlink()
    assert len(json.loads(cli(*experiment(address, 3)).stdout)["recipes"][0]["scores"]) == 3
    logs = [log.read_text() for log in Path("far").rglob("output.log")]
    assert sum(": terminated" in log and "400: steps" in log for log in logs) == 2


@pytest.mark.slow
def test_a_folder_comes_back_that_takes_seconds_to_download(cli, cluster):
    with Path("world.py").open("a") as code:
        code.write("\nos.write(1, bytes(400_000_000))")
    assert cli(*experiment(cluster[0], 1)).exit_code == 0
    assert Path("far/world/seed-0/output.log").stat().st_size > 400_000_000


@pytest.mark.slow
def test_without_workers_it_says_that_it_waits_and_can_be_stopped(cluster):
    (address, _, workers), gate = cluster, Path("gate")
    (gate / "shut").touch()
    with started("qtool", *experiment(address, 1)) as process:
        wait_for(lambda: held(gate))
        for worker in workers:
            worker.kill()
        wait_for(lambda: "Waiting for a worker" in Path("stderr.log").read_text())
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130


@pytest.mark.slow
def test_a_lost_scheduler_is_one_message(cluster):
    (address, scheduler, _), gate = cluster, Path("gate")
    (gate / "shut").touch()
    with started("qtool", *experiment(address, 1)) as process:
        wait_for(lambda: held(gate))
        scheduler.kill()
        assert process.wait(120) == 1
    (gate / "shut").unlink()
    said = Path("stderr.log").read_text()
    assert ("was lost" in said, "Traceback" in said) == (True, False), said


def test_a_scheduler_that_does_not_answer_is_one_message(cli, monkeypatch):
    monkeypatch.setattr("qtool.experiments.cluster._SECONDS_TO_CONNECT", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        result = cli("experiment", QUICK, "--seeds", 1, "--scheduler", address, "--out", "out")
    assert result.exit_code == 2
    assert result.stderr.startswith(f"error: No Dask scheduler answers at `{address}`")
    assert result.stderr.count("\n") == 1


def test_only_what_a_worker_changed_is_changed_when_a_run_comes_back():
    def write(folder, text, *names):
        for name in names:
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)

    write("run", "sent", "last.keras", "state/old", "notes.txt", ".hidden", ".git/config")
    sent = _zip(Path("run"))
    shutil.copytree("run", "far", ignore=shutil.ignore_patterns(".*", "old"))
    write("far", "trained", "last.keras", "state/new")
    write("run", "meanwhile", "notes.txt", "plot.png")
    apply_changes(Path("run"), sent, _zip(Path("far")))
    assert {path.relative_to("run").as_posix(): text for path, text in contents("run").items()} == {
        **dict.fromkeys(["last.keras", "state/new"], b"trained"),
        **dict.fromkeys(["notes.txt", "plot.png"], b"meanwhile"),
        **dict.fromkeys([".hidden", ".git/config"], b"sent"),
    }


def test_only_the_code_that_is_imported_travels(tmp_path):
    files = {
        "lab/__init__.py": "",
        "lab/env.py": "import numpy, bare.tools\nfrom . import maps\nregister('lab.named:Env')",
        "lab/named.py": "",
        "lab/maps.py": "",
        "lab/unused.py": "",
        "bare/tools.py": "",
        "secrets_of_mine.py": "",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    found = upload.code_of({"env": {"wrappers": [{"id": f"{tmp_path / 'lab/env.py'}:Name"}]}})
    assert {path.stem for path in found} == {"__init__", "env", "maps", "named", "tools"}
