"""`qtool tune`."""

from collections import Counter
from contextlib import closing
from dataclasses import asdict
from functools import partial
from os.path import expanduser
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console, Group, RenderableType
from rich.text import Text

from qtool.cli import flags
from qtool.cli.experiments import RunPrinter, exit_if_stopped, live_table, text_table
from qtool.cli.output import command, command_line
from qtool.errors import InputError, RunError
from qtool.experiments import planning
from qtool.experiments.executor import Executor
from qtool.experiments.jobs import STUDY, check_folder_is_for, has_a_goal
from qtool.experiments.search import MAX_TRIALS, SEEDS, Objective, Search, Study, Trial
from qtool.experiments.space import SearchSpace
from qtool.experiments.statistics import summarise
from qtool.extras import require_packages
from qtool.recipe.inline import brief_toml
from qtool.runs.folder import RunFolder
from qtool.runs.formatting import number

_TRIALS_SHOWN = 5
_LISTED = {"number", "settings", "state", "value", "solved", "error"}


def tune(
    recipe: flags.Recipe,
    trials: Annotated[
        int,
        typer.Option(min=1, max=MAX_TRIALS, metavar="N", help="How many, earlier ones included."),
    ],
    out: flags.Out,
    set_: flags.Set = None,
    objective: Annotated[
        Objective | None,
        typer.Option(help="The highest `score` (the default), or the fewest `steps` to solve."),
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, max=1000, metavar="N", help=f"Per trial. Default: {SEEDS}.")
    ] = None,
    fresh_seeds: Annotated[
        int | None,
        typer.Option(min=1, max=1000, metavar="N", help="To confirm the best. Default: --seeds."),
    ] = None,
    no_pruning: Annotated[
        bool, typer.Option("--no-pruning", help="Run hopeless trials to their end too.")
    ] = False,
    episodes: flags.Episodes = None,
    jobs: flags.Jobs = None,
    scheduler: flags.Scheduler = None,
    send: flags.Send = None,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Search a recipe's `[tune]` table, and write `best.toml`."""
    with command(as_json=as_json) as output:
        folder, lines = Path(expanduser(out)), RunPrinter(output.console)
        require_packages("`qtool tune`", {"optuna": "optuna"})
        space = SearchSpace(recipe, flags.overrides(set_, {"backend": backend}))
        if objective == "steps" and not has_a_goal(space.recipe.to_tables()):
            raise InputError("--objective steps needs a goal. Set train.solved_at or eval.stop_at.")
        check_folder_is_for(STUDY, folder)
        runs = max(trials, fresh_seeds or seeds or SEEDS)
        executor = planning.make_executor(
            [space.recipe], runs=runs, jobs=jobs, scheduler=scheduler, send=send or []
        )
        with closing(executor), RunFolder(folder).locked():
            search = Search(folder, space, objective=objective, seeds=seeds, episodes=episodes)
            study = search.study
            search.warn_of_changed_code()
            with live_table(output.console, executor, partial(_overview, study)) as draw:
                for trial in executor.work(
                    search.tasks(executor, trials, prunes=not no_pruning), draw
                ):
                    search.record(trial)
                    _tell(lines, study, trial)
            search.warn_of_changed_code()
            output.console.print(_overview(study))
            best, confirmed = next(iter(study.ranked()), None), None
            if best and not executor.stop_reason:
                confirmed = _confirm(
                    search, best, fresh_seeds or study.seeds, executor, output.console
                )
        listed = [trial.model_dump(include=_LISTED) for trial in study.trials]
        found = {"trials": listed, "best": best and listed[best.number], "confirmation": confirmed}
        output.json({"out": str(folder), "objective": study.objective, **found})
        exit_if_stopped(lines, executor)
        if not (confirmed and confirmed["scores"]):
            raise RunError(
                f"Every {'fresh seed of the best trial' if best else 'trial'} failed. "
                "Mend the cause above and give this command again, or narrow the ranges."
            )
        lines.say(("Next  ", "dim"), (command_line("train", folder / "best.toml"), "bold cyan"))


def _confirm(search: Search, best: Trial, seeds: int, executor: Executor, console: Console) -> Any:
    """Writes best.toml at once, and again with what the fresh seeds have shown."""
    study, lines, jobs = search.study, RunPrinter(console), search.confirmation(best, seeds)
    path = search.write_best(best, ["It has not been confirmed on fresh seeds."])
    waiting = [job for job in jobs if not (known := job.outcome()) or known.score is None]
    with live_table(console, executor, lambda: Text("Confirming the best on fresh seeds")) as draw:
        for job, outcome in executor.work(executor.tasks_for(waiting), draw):
            if outcome:
                lines.tell(job, outcome)
    if executor.stop_reason:
        return None
    outcomes = {job.seed: outcome for job in jobs if (outcome := job.outcome())}
    summary = summarise("best", outcomes, has_goal=has_a_goal(jobs[0].tables))
    fresh = best.model_copy(update={"value": None})
    if runs := [outcome for outcome in outcomes.values() if outcome.score is not None]:
        study.judge(fresh, runs)
        lowest, highest = number(min(summary.scores)), number(max(summary.scores))
        failed = f", and {summary.failed} failed" if summary.failed else ""
        remarks = [
            f"On the seeds that chose it: {_figure(study, best)}, which luck has helped.",
            f"On {len(runs)} fresh: {_figure(study, fresh)} (scores from {lowest} to {highest})"
            f"{failed}. Report this one.",
        ]
        search.write_best(best, remarks)
        lines.say((f"{path} is trial {best.number}.\n", "bold"), "\n".join(remarks))
    return asdict(summary) | {"value": fresh.value}


def _figure(study: Study, trial: Trial) -> str:
    if trial.value is None:
        return "not solved"
    if study.objective == "score":
        return f"mean score {number(trial.value)}"
    return f"{trial.solved:.0%} solved in {number(trial.value)} steps"


def _settings(trial: Trial) -> str:
    return ", ".join(
        f"{key} = {number(value) if isinstance(value, float) else brief_toml(value)}"
        for key, value in trial.settings.items()
    )


def _tell(lines: RunPrinter, study: Study, trial: Trial) -> None:
    label = f"trial {trial.number} ({_settings(trial)})"
    if trial.state == "failed":
        lines.say((f"{label} failed: ", "bold red"), str(trial.error))
    elif trial.state != "running":
        lines.say(f"{label}: {'pruned' if trial.state == 'pruned' else _figure(study, trial)}")


def _overview(study: Study) -> RenderableType:
    counts = Counter(trial.state for trial in study.trials)
    heading = "Trials: " + ", ".join(f"{count:,} {state}" for state, count in counts.items())
    rows = (
        [_settings(trial), str(trial.number), _figure(study, trial)]
        for trial in study.ranked()[:_TRIALS_SHOWN]
    )
    return Group(Text(heading, style="bold"), text_table(["the best", "trial", ""], rows))
