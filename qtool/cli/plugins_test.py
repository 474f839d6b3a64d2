"""`qtool plugins test`."""

import os
from collections import Counter
from itertools import groupby
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from qtool.cli import flags
from qtool.cli.output import command
from qtool.runs.display import waiting

if TYPE_CHECKING:
    from qtool.conformance.check import Check

_STYLES = {"passed": "green", "failed": "bold red", "skipped": "yellow"}
_FUNDAMENTAL = {"loading", "options", "shapes"}
"""Once one of these has failed, the others would only fail in the same way."""


def run_the_kit(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="A package's folder or name. Or one plugin: `package:kind`, `file.py:Name`.",
        ),
    ],
    backend: flags.Backend = None,
    as_json: flags.Json = False,
) -> None:
    """Run the conformance kit on what a package registers."""
    with command(as_json=as_json) as output:
        from qtool.conformance.kit import checks

        results: list[dict[str, str]] = []
        for subject, own in groupby(checks(name, backend=backend), key=lambda c: c.subject):
            outcomes, obstacle = {}, None
            for check in own:
                with waiting(output.console, str(check)):
                    outcomes[check.name] = ("skipped", obstacle) if obstacle else _run(check)
                if outcomes[check.name][0] == "failed" and check.name in _FUNDAMENTAL:
                    obstacle = f"Mend `{check.name}` first."
            _print(output.console, subject, outcomes)
            results += [
                {"subject": subject, "check": check, "outcome": outcome, "message": message}
                for check, (outcome, message) in outcomes.items()
            ]
        counts = Counter(result["outcome"] for result in results)
        totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in _STYLES if counts[outcome])
        output.console.print(Text(totals, "bold red" if counts["failed"] else "bold green"))
        output.json({"ok": not counts["failed"], "checks": results})
        if counts["failed"]:
            raise typer.Exit(1)


def _run(check: "Check") -> tuple[str, str]:
    from unittest import SkipTest

    try:
        check.run()
    except SkipTest as reason:
        return "skipped", str(reason)
    except AssertionError as failure:
        if os.environ.get("QTOOL_TRACEBACK"):
            raise
        return "failed", str(failure)
    return "passed", ""


def _print(console: Console, subject: str, outcomes: dict[str, tuple[str, str]]) -> None:
    console.print(Text(subject, "bold"), soft_wrap=True)
    for outcome, message in dict.fromkeys(outcomes.values()):
        names = ", ".join(name for name in outcomes if outcomes[name] == (outcome, message))
        console.print(Text.assemble((f"  {outcome:9}", _STYLES[outcome]), names), soft_wrap=True)
        for line in message.splitlines():
            console.print(Text(f"    {line}"), soft_wrap=True)
