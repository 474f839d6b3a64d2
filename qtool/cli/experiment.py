"""`qtool experiment`."""

from contextlib import closing
from dataclasses import asdict
from functools import partial
from os.path import expanduser
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer
from rich.console import RenderableType

from qtool.cli import completion, flags, many
from qtool.cli.output import command
from qtool.cli.shell import command_line
from qtool.errors import InputError
from qtool.experiments import documents, planning, wording
from qtool.experiments.arms import read_arms
from qtool.experiments.experiment import Experiment
from qtool.runs.folder import RunFolder
from qtool.runs.formatting import number


def experiment(
    recipes: Annotated[
        list[str],
        typer.Argument(
            metavar="RECIPE...",
            help="TOML files, or shipped recipes.",
            autocompletion=completion.recipes,
        ),
    ],
    seeds: Annotated[int, typer.Option(metavar="N", help="The recipe's seed and those after it.")],
    out: many.Out,
    set_: flags.Set = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B",
            help="Make a recipe of each value, to compare them.",
            autocompletion=completion.assignments,
        ),
    ] = None,
    episodes: many.Episodes = None,
    jobs: many.Jobs = None,
    scheduler: many.Scheduler = None,
    send: many.Send = None,
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Train recipes on many seeds, and say which is better."""
    with command(as_json=as_json) as output:
        folder, lines = Path(expanduser(out)), many.RunLines(output.console)
        arms = read_arms(recipes, flags.overrides(set_, {"backend": backend}), vary or [])
        if (runs := len(arms) * seeds) > planning.MAX_RUNS:
            raise InputError(f"That makes {runs:,} runs, and the limit is {planning.MAX_RUNS:,}.")
        for arm in arms:
            planning.seeds_of(arm, seeds)
        documents.check_is_for(documents.EXPERIMENT, folder)
        crew = planning.hire(arms, runs=runs, jobs=jobs, scheduler=scheduler, send=send or [])
        with closing(crew), RunFolder(folder).locked():
            plan = Experiment(folder, arms, seeds, episodes)
            plan.warn_of_changed_code()
            waiting = [job for job in plan.in_order() if job.folder not in plan.outcomes]
            kept = f", {len(plan.outcomes):,} of them finished" if plan.outcomes else ""
            lines.say(
                (f"{runs:,} {'run' if runs == 1 else 'runs'}{kept}, {crew.size} at a time", "bold")
            )
            with many.live_table(output.console, crew, partial(_overview, plan)) as draw:
                for job, outcome in crew.work(crew.tasks_for(waiting), draw):
                    if outcome:
                        plan.outcomes[job.folder] = outcome
                        lines.tell(job, outcome)
        plan.warn_of_changed_code()
        results = plan.results()
        headings, *rows = wording.table_of(results)
        output.console.print(many.text_table(headings, rows))
        output.console.print(wording.legend_of(results), style="dim", markup=False)
        for verdict in wording.verdicts(results):
            lines.say(verdict)
        output.json({"out": str(folder), "episodes": plan.episodes, **asdict(results)})
        many.exit_if_stopped(lines, crew)
        lines.say(("Next  ", "dim"), (command_line("report", folder), "bold cyan"))
        if any(summary.failed for summary in results.recipes):
            raise typer.Exit(1)


def _overview(plan: Experiment) -> RenderableType:
    rows = []
    for name, jobs in list(plan.jobs.items())[: many.MOST_LIVE_ROWS]:
        outcomes = plan.outcomes_of(name).values()
        scores = [outcome.score for outcome in outcomes if outcome.score is not None]
        mean = number(fmean(scores)) if scores else "-"
        rows.append([name, f"{len(scores)} of {len(jobs)}", mean, str(len(outcomes) - len(scores))])
    rows += [[f"and {len(plan.jobs) - len(rows):,} more"]] * (len(plan.jobs) > len(rows))
    return many.text_table(["recipe", "finished", "mean score", "failed"], rows)
