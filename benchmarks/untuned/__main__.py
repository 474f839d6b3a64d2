"""Run `qtool train ENV` on every task, and Stable-Baselines3's PPO and DQN for the same time.

Each run has one core. Repeat the command to go on after a stop. Both Pythons need: minigrid,
minatar, popgym, flappy-bird-gymnasium, gymnasium-2048, gym-classics, scipy and gymnasium[box2d].
Do not run qtool's tests with such a Python, as gym-classics installs a package named `tests`.
"""

import argparse
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from typing import Any

from benchmarks.commands import machine, run
from benchmarks.untuned.tasks import BY_NAME, LEARNED, Task
from qtool.runs.formatting import number

TOOLS = ("qtool", "PPO", "DQN")


def stored(folder: Path, tool: str, task: Task, seed: int) -> dict[str, Any] | None:
    path = folder / f"{task.name}-{seed}-{tool}.json"
    return json.loads(path.read_bytes()) if path.exists() else None


def measure(flags: argparse.Namespace, tool: str, task: Task, seed: int, core: int) -> None:
    folder, python = flags.out / f"{task.name}-{seed}", sys.executable
    if stored(flags.out, tool, task, seed):
        return
    more: object = folder
    if ours := stored(flags.out, "qtool", task, seed):
        python, more = flags.peer_python, ours["seconds"]
    elif folder.exists():  # a run that was stopped would have the wrong duration
        shutil.rmtree(folder)
    printed, _ = run(python, "-m", "benchmarks.untuned.job", tool, task.name, seed, core, more)
    Path(f"{folder}-{tool}.json").write_text(result := printed.splitlines()[-1], "utf-8")
    print(f"{tool}, {task.name}, seed {seed}: {result}", file=sys.stderr)


def print_table(folder: Path, tasks: list[Task], seeds: range) -> None:
    """Print the share of the way to the good policy for each run that the folder has."""
    print(f"| Task | Kind | From | To | Seconds | {' | '.join(TOOLS)} |")
    print("|---" * (5 + len(TOOLS)) + "|")
    learned: dict[str, dict[str, list[bool]]] = {tool: {} for tool in TOOLS}
    for task in tasks:
        low, good = task.ends()
        results = {t: [r for s in seeds if (r := stored(folder, t, task, s))] for t in TOOLS}
        cells = [f"`{task.id}`" + " (unseen)" * task.is_unseen, task.kind]
        seconds = median(result["seconds"] for result in results["qtool"])
        cells += [number(low), number(good), f"{seconds:.0f}"]
        for tool in TOOLS:
            shares = [(result["score"] - low) / (good - low) for result in results[tool]]
            learned[tool] |= {task.name: [share >= LEARNED for share in shares]} if shares else {}
            cells.append(", ".join(f"{round(100 * share)}" for share in shares) or "not run")
        print(f"| {' | '.join(cells)} |".replace(" -", " −"))
    for tool, by_task in learned.items():
        runs = [run for runs in by_task.values() for run in runs]
        unseen = [run for name in by_task if BY_NAME[name].is_unseen for run in by_task[name]]
        most = sum(2 * sum(runs) > len(runs) for runs in by_task.values())
        print(
            f"{tool} learned {sum(runs)} of {len(runs)} runs, {sum(unseen)} of {len(unseen)} "
            f"unseen ones, and {most} of {len(by_task)} tasks on most seeds."
        )
    print(machine())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"Default: all of {', '.join(BY_NAME)}.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1, help="Runs at a time, at most one per core.")
    parser.add_argument("--peer-python", help="A Python that has Stable-Baselines3.")
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    tasks = [BY_NAME[name] for name in flags.tasks or BY_NAME]
    seeds = range(flags.first_seed, flags.first_seed + flags.seeds)
    tools, cores = TOOLS if flags.peer_python else TOOLS[:1], SimpleQueue[int]()
    for core in range(flags.jobs):
        cores.put(core)

    def on_a_free_core(job: tuple[str, Task, int]) -> None:
        core = cores.get()
        try:
            measure(flags, *job, core)
        finally:
            cores.put(core)

    with ThreadPoolExecutor(flags.jobs) as pool:
        for tool in tools:
            list(pool.map(on_a_free_core, [(tool, t, seed) for seed in seeds for t in tasks]))
    print_table(flags.out, tasks, seeds)


if __name__ == "__main__":
    main()
