"""The commands for many runs: `qtool experiment`, `qtool tune` and `qtool report`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from os.path import expanduser
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal

import typer
from rich import box
from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from qtool.cli import flags
from qtool.cli.output import Output, command
from qtool.errors import InputError, RunError, warn
from qtool.experiments import planning, statistics
from qtool.experiments.executor import Executor, Task
from qtool.experiments.experiment import Experiment, read_variants
from qtool.experiments.jobs import (
    EXPERIMENT,
    STUDY,
    Job,
    Outcome,
    check_folder_is_for,
    final_result,
    has_a_goal,
    has_a_stale_outcome,
)
from qtool.experiments.search import BEST, MAX_TRIALS, SEEDS, Search, Study, Trial, check_objective
from qtool.experiments.space import SearchSpace
from qtool.extras import command_line, require_packages
from qtool.recipe.inline import brief_toml
from qtool.runs.folder import RunFolder
from qtool.runs.formatting import number
from qtool.runs.result import stored_advice
from qtool.signals import signal_of

_MAX_LIVE_ROWS = 8
_TRIALS_SHOWN = 5
_TRIAL_KEYS_IN_JSON = {"number", "settings", "state", "value", "solved", "error"}

Overview = Callable[[], RenderableType]
Out = Annotated[
    Path, flags.path("The output folder. Repeat the command to resume.", "DIR", "--out")
]
Jobs = Annotated[
    int | None, flags.count("Parallel runs. Default: one per core, as memory allows.", 1024)
]
Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
]
Send = Annotated[
    list[Path] | None, typer.Option(metavar="PATH", help="Also send this path to the workers.")
]
Episodes = Annotated[
    int | None,
    flags.count("Episodes that score each run. Default: 100; 20 in a real-time game."),
]


def experiment(
    recipes: Annotated[
        list[str], flags.recipe("TOML files, shipped recipes, or environments.", "RECIPE...")
    ],
    seeds: Annotated[int, typer.Option(metavar="N", help="Train each recipe on N seeds.")],
    folder: Out,
    set_: flags.Set = None,
    vary: Annotated[
        flags.Texts, flags.setting("Compare these values of a key.", "KEY=A,B", "--vary")
    ] = None,
    episodes: Episodes = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    send: Send = None,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Train recipes on many seeds, and compare their scores."""
    with command(as_json=as_json) as output:
        overrides = flags.overrides(set_, {"backend": backend})
        variants = read_variants(recipes, overrides, vary or [], folder)
        if (runs := len(variants) * seeds) > planning.MAX_RUNS:
            raise InputError(f"That makes {runs:,} runs, and the limit is {planning.MAX_RUNS:,}.")
        for variant in variants:
            planning.seeds_of(variant, seeds)
        check_folder_is_for(EXPERIMENT, folder)
        executor = planning.make_executor(variants, runs, jobs, scheduler, send or [])
        monitor = _Monitor(output, executor, diagnoses=True)
        with closing(executor), RunFolder(folder).locked():
            plan = Experiment(folder, variants, seeds, episodes)
            plan.warn_of_changed_code()
            total = f"{runs:,} {'run' if runs == 1 else 'runs'}"
            kept = f", {len(plan.outcomes):,} of them finished" if plan.outcomes else ""
            output.say((f"{total}{kept}, {executor.size} at a time", "bold"))
            waiting = [job for job in plan.in_order() if job.folder not in plan.outcomes]
            monitor.run_jobs(waiting, plan.outcomes, partial(_experiment_overview, plan))
        plan.warn_of_changed_code()
        results = plan.results()
        headings, *rows = statistics.table_of(results)
        output.console.print(_table(headings, rows))
        output.console.print(statistics.legend_of(results), style="dim", markup=False)
        for verdict in statistics.verdicts(results):
            output.say(verdict)
        output.json({"out": str(folder), "episodes": plan.episodes, **asdict(results)})
        monitor.exit_if_stopped()
        output.row("Next", command_line("report", folder), 6)
        if any(summary.failed for summary in results.recipes):
            raise typer.Exit(1)


def _experiment_overview(plan: Experiment) -> RenderableType:
    rows = []
    for name, jobs in list(plan.jobs.items())[:_MAX_LIVE_ROWS]:
        outcomes = plan.outcomes_of(name).values()
        scores = [outcome.score for outcome in outcomes if outcome.score is not None]
        mean = number(fmean(scores)) if scores else "-"
        rows.append([name, f"{len(scores)} of {len(jobs)}", mean, str(len(outcomes) - len(scores))])
    return _table(["recipe", "finished", "mean score", "failed"], rows, total=len(plan.jobs))


def tune(
    recipe: flags.Recipe,
    trials: Annotated[int, flags.count("The number of trials, earlier ones included.", MAX_TRIALS)],
    folder: Out,
    set_: flags.Set = None,
    objective: Annotated[
        str | None,
        typer.Option(
            metavar="score|steps|info.NAME",
            help="Seek the highest `score` (the default), the fewest `steps` to solve, or the "
            "highest `info.NAME` or lowest `min:info.NAME` in the episodes' last info.",
            autocompletion=lambda: ["score", "steps"],
        ),
    ] = None,
    seeds: Annotated[int | None, flags.count(f"Runs per trial. Default: {SEEDS}.", 1000)] = None,
    fresh_seeds: Annotated[
        int | None, flags.count("Runs that confirm the best trial. Default: --seeds.", 1000)
    ] = None,
    no_pruning: Annotated[
        bool, typer.Option("--no-pruning", help="Do not stop unpromising trials early.")
    ] = False,
    episodes: Episodes = None,
    jobs: Jobs = None,
    scheduler: Scheduler = None,
    send: Send = None,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Search a recipe's `[tune]` table, and write `best.toml`."""
    with command(as_json=as_json) as output:
        require_packages("`qtool tune`", {"optuna": "optuna"})
        space = SearchSpace(recipe, flags.overrides(set_, {"backend": backend}))
        check_objective(objective, space.recipe.to_tables())
        check_folder_is_for(STUDY, folder)
        runs = max(trials, fresh_seeds or seeds or SEEDS)
        executor = planning.make_executor([space.recipe], runs, jobs, scheduler, send or [])
        monitor = _Monitor(output, executor)
        with closing(executor), RunFolder(folder).locked():
            search = Search(folder, space, objective=objective, seeds=seeds, episodes=episodes)
            study, tasks = search.study, search.tasks(executor, trials, prunes=not no_pruning)
            search.warn_of_changed_code()
            monitor.run(tasks, partial(_record, search, output), partial(_study_overview, study))
            search.warn_of_changed_code()
            output.console.print(_study_overview(study))
            best, confirmed = next(iter(study.ranked()), None), None
            if best and not executor.stop_reason:
                confirmed = _confirm(search, best, fresh_seeds or study.seeds, monitor)
        listed = [trial.model_dump(include=_TRIAL_KEYS_IN_JSON) for trial in study.trials]
        found = {"trials": listed, "best": best and listed[best.number], "confirmation": confirmed}
        output.json({"out": str(folder), "objective": study.objective, **found})
        monitor.exit_if_stopped()
        if not (confirmed and confirmed["scores"]):
            raise RunError(
                f"Every {'fresh seed of the best trial' if best else 'trial'} failed. "
                "Fix the cause shown above and repeat this command, or narrow the ranges."
            )
        output.row("Next", command_line("train", folder / BEST), 6)


def _confirm(search: Search, best: Trial, seeds: int, monitor: "_Monitor") -> Any:
    """Train the best trial on fresh seeds. best.toml is written before, and again after."""
    study, jobs = search.study, search.jobs(best, fresh_seeds=seeds)
    path = search.write_best(best, ["It has not been confirmed on fresh seeds."])
    waiting = [job for job in jobs if not (known := job.outcome()) or known.score is None]
    monitor.run_jobs(waiting, {}, lambda: Text("Confirming the best trial on fresh seeds"))
    if monitor.executor.stop_reason:
        return None
    outcomes = {job.seed: outcome for job in jobs if (outcome := job.outcome())}
    summary = statistics.summarise("best", outcomes, has_goal=has_a_goal(jobs[0].tables))
    fresh = best.model_copy(update={"value": None})
    if runs := [outcome for outcome in outcomes.values() if outcome.score is not None]:
        study.rate(fresh, runs)
        scores = f"scores from {number(min(summary.scores))} to {number(max(summary.scores))}"
        failed = f", and {summary.failed} failed" if summary.failed else ""
        remarks = [
            f"On the seeds that chose it: {study.describe(best)}, which is optimistic.",
            f"On {len(runs)} fresh: {study.describe(fresh)} ({scores}){failed}. Report this one.",
        ]
        remarks += statistics.cautions(summary)
        if summary.cut_off:
            remarks.append(f"A time limit cut off {summary.cut_off:.1%} of the fresh episodes.")
        search.write_best(best, remarks)
        monitor.output.say((f"{path} is trial {best.number}.\n", "bold"), "\n".join(remarks))
    shown = {k: v for k, v in asdict(summary).items() if k not in ("info", "cut_off", "changed")}
    return shown | {"value": fresh.value}


def _settings(trial: Trial) -> str:
    return ", ".join(
        f"{key} = {number(value) if isinstance(value, float) else brief_toml(value)}"
        for key, value in trial.settings.items()
    )


def _record(search: Search, output: Output, trial: Trial) -> None:
    """Save a trial's result, and print it."""
    search.record(trial)
    study, label = search.study, f"trial {trial.number} ({_settings(trial)})"
    if trial.state == "failed":
        output.say((f"{label} failed: ", "bold red"), str(trial.error))
    elif trial.state != "running":
        output.say(f"{label}: {'pruned' if trial.state == 'pruned' else study.describe(trial)}")


def _study_overview(study: Study) -> RenderableType:
    counts = Counter(trial.state for trial in study.trials)
    heading = "Trials: " + ", ".join(f"{count:,} {state}" for state, count in counts.items())
    rows = [
        [_settings(t), str(t.number), study.describe(t)] for t in study.ranked()[:_TRIALS_SHOWN]
    ]
    return Group(Text(heading, style="bold"), _table(["best settings", "trial", ""], rows))


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Runs, experiments, or folders of them.")
    ],
    file_format: Annotated[
        Literal["png", "svg", "pdf"], typer.Option("--format", help="The figures' file format.")
    ] = "png",
    window: Annotated[int | None, flags.count("Smooth the curves over N episodes.")] = None,
) -> None:
    """Write figures and `report.html` into the first DIR."""
    with command(as_json=False) as output:
        require_packages("`qtool report`", {n: n for n in ("matplotlib", "pandas", "jinja2")})
        from qtool.reports.logs import find_groups
        from qtool.reports.notes import diagnoses, environments

        places = [Path(expanduser(folder)) for folder in folders]
        groups = find_groups(places)
        with output.console.status("Drawing"):
            from qtool.reports.page import write_report

            page, figures = write_report(groups, places[0], file_format=file_format, window=window)
        runs = sum(len(group.runs) for group in groups)
        output.say((f"{figures} figures of {runs:,} {'run' if runs == 1 else 'runs'}", "bold"))
        for line in environments(groups):
            output.say(line)
        for line in diagnoses(groups):
            output.say(("diagnosis: ", "bold yellow"), line)
        output.row("Files", f"{page.with_name('figures')} (each with its data as CSV)", 7)
        output.row("Open", str(page), 7)


class _Monitor:
    """Runs tasks on an executor, and shows their progress and results."""

    def __init__(self, output: Output, executor: Executor, *, diagnoses: bool = False) -> None:
        self.output, self.executor, self._warned = output, executor, set[str]()
        self._diagnoses = diagnoses

    def run(
        self, tasks: Iterator[Task], on_result: Callable[[Any], None], overview: Overview
    ) -> None:
        """Run tasks. A terminal shows the overview and the running jobs, live."""
        console = self.output.console
        if not console.is_terminal or console.is_dumb_terminal:
            self.executor.run_tasks(tasks, on_result, lambda: None)
            return
        with Live(console=console, auto_refresh=False, transient=True) as live:
            self.executor.run_tasks(
                tasks,
                on_result,
                lambda: live.update(Group(overview(), self._running()), refresh=True),
            )

    def run_jobs(self, jobs: list[Job], outcomes: dict[Path, Outcome], overview: Overview) -> None:
        """Run jobs, print a line as each ends, and add its outcome to `outcomes`."""

        def on_result(result: tuple[Job, Outcome | None]) -> None:
            job, outcome = result
            if outcome:
                outcomes[job.folder] = outcome
                self._print_outcome(job, outcome)

        for folder in filter(has_a_stale_outcome, (job.folder for job in jobs)):
            warn(f"{folder} has changed since its outcome was recorded, so it is scored anew.")
        tasks = (partial(lambda job: (job, self.executor.run(job)), job) for job in jobs)
        self.run(tasks, on_result, overview)

    def exit_if_stopped(self) -> None:
        if self.executor.stop_reason:
            self.output.say(("Stopped and saved. ", "bold"), "Repeat the command to resume.")
            raise typer.Exit(128 + signal_of(self.executor.stop_reason))

    def _running(self) -> RenderableType:
        runs = list(self.executor.running.values())
        rows: list[list[RenderableType]] = [
            [
                f"{job.name}, seed {job.seed}",
                ProgressBar(total=1, completed=progress.done, width=16, complete_style="cyan"),
                f"{progress.steps:,}" if progress.steps else "starting",
                "-" if progress.mean_return is None else number(progress.mean_return),
            ]
            for job, progress in runs[:_MAX_LIVE_ROWS]
        ]
        state = "saving (Ctrl-C again kills them)" if self.executor.stop_reason else "running"
        return _table([state, "", "steps", "mean return"], rows, total=len(runs))

    def _print_outcome(self, job: Job, outcome: Outcome) -> None:
        label, say = f"{job.name}, seed {job.seed}", self.output.say
        if outcome.score is None:
            say((f"{label} failed: ", "bold red"), f"{outcome.error}\n  See {job.folder}")
        else:
            step = outcome.solved_at_step
            solved = "" if step is None else f", solved at {step:,}"
            say(f"{label}: score {number(outcome.score)} after {outcome.steps:,} steps{solved}")
        with suppress(TypeError, LookupError):  # the report says that such a file is damaged
            for name, advice in stored_advice(final_result(job.folder), job.folder).items():
                if (key := f"{job.name} {name}") not in self._warned and self._diagnoses:
                    self._warned.add(key)
                    say(("diagnosis: ", "bold yellow"), f"{label}: {advice}")
        for warning in outcome.warnings:  # those that differ only in their numbers are shown once
            if (kind := warning.translate(dict.fromkeys(b"0123456789"))) not in self._warned:
                self._warned.add(kind)
                say(("warning: ", "bold yellow"), f"{label}: {warning}")


def _table(headings: list[str], rows: Sequence[Iterable[RenderableType]], total: int = 0) -> Table:
    """Build a table whose first column wraps. If `total` exceeds the rows, a last row says so."""
    table = Table(box=box.SIMPLE_HEAD, header_style="dim", pad_edge=False, collapse_padding=True)
    table.add_column(Text(headings[0]), overflow="fold", style="bold")
    for heading in headings[1:]:
        table.add_column(Text(heading), justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    if total > len(rows):
        table.add_row(f"and {total - len(rows):,} more")
    return table
