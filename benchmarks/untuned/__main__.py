"""Run `qtool train ENV` on every task, and Stable-Baselines3's PPO and DQN for the same time.

Each run has one core. Repeat the command to go on after a stop. Both Pythons need: minigrid,
minatar, popgym, flappy-bird-gymnasium, gymnasium-2048 and gymnasium[box2d].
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

from benchmarks import peers
from benchmarks.commands import machine, run
from benchmarks.untuned.tasks import BY_NAME, LEARNED, Task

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


def print_table(folder: Path, tasks: list[Task], seeds: range, tools: tuple[str, ...]) -> None:
    print(f"| Task | Kind | From | To | Seconds | {' | '.join(tools)} |")
    print("|---" * (5 + len(tools)) + "|")
    learned: dict[str, list[tuple[Task, bool]]] = {tool: [] for tool in tools}
    for task in tasks:
        low, good = task.ends()
        results = {t: [stored(folder, t, task, seed) or {} for seed in seeds] for t in tools}
        cells = [f"`{task.id}`" + " (unseen)" * task.is_unseen, task.kind, f"{low:.3g}"]
        cells += [f"{good:.4g}", f"{median(r['seconds'] for r in results['qtool']):.0f}"]
        for tool in tools:
            shares = [(result["score"] - low) / (good - low) for result in results[tool]]
            learned[tool] += [(task, share >= LEARNED) for share in shares]
            cells.append(", ".join(f"{share:.0%}" for share in shares))
        print(f"| {' | '.join(cells)} |")
    for tool, runs in learned.items():
        unseen = [is_learned for task, is_learned in runs if task.is_unseen]
        most = sum(2 * runs.count((task, True)) > len(seeds) for task in tasks)
        print(
            f"{tool} learned {sum(is_learned for _, is_learned in runs)} of {len(runs)} runs, "
            f"{sum(unseen)} of {len(unseen)} unseen ones, and {most} tasks on most seeds."
        )
    print(machine())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"Default: all of {', '.join(BY_NAME)}.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=1, help="Runs at a time, at most one per core.")
    peers.add_flag(parser)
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
    print_table(flags.out, tasks, seeds, tools)


if __name__ == "__main__":
    main()
