"""`qtool export`."""

from dataclasses import asdict
from os.path import expanduser
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from qtool.backend import BACKENDS
from qtool.cli import flags
from qtool.cli.consent import asking
from qtool.cli.output import command
from qtool.errors import InputError, suggest
from qtool.export.exporting import export_checkpoint
from qtool.runs.checkpoint import locate


def export(
    checkpoint: flags.Checkpoint,
    out: Annotated[Path, typer.Option("-o", "--out", metavar="FILE.onnx", help="What to write.")],
    policy: Annotated[
        bool, typer.Option("--policy", help="Also take a mask, and give the best legal action.")
    ] = False,
    set_: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="network.kind=FILE", help="Where a file with your own layers is now."
        ),
    ] = None,
    trust: flags.Trust = False,
    backend: Annotated[
        str | None,
        typer.Option(
            metavar="tensorflow|jax", help="Changes nothing: TensorFlow converts any checkpoint."
        ),
    ] = None,
    as_json: flags.Json = False,
) -> None:
    """Write a trained agent as ONNX, for programs without Keras."""
    with command(as_json=as_json) as output:
        if backend and backend not in BACKENDS:
            raise InputError(f"qtool has no backend `{backend}`. {suggest(backend, BACKENDS)}")
        moved = flags.assignments(set_).tables
        for name, table in moved.items():
            if name not in ("network", "agent") or not (
                isinstance(table, dict) and list(table) == ["kind"]
            ):
                raise InputError("--set takes only network.kind and agent.kind here.")
        path, out = locate(checkpoint), Path(expanduser(out))
        consent = asking("Exporting", path, trust=trust)
        exported = export_checkpoint(path, out, policy=policy, consent=consent, moved=moved)
        rows = [
            (label, "{name}: {dtype} [{0}]".format(", ".join(map(str, port["shape"])), **port))
            for label, ports in (("Input", exported.inputs), ("Output", exported.outputs))
            for port in ports
        ]
        rows.append(("Checked", f"onnxruntime is within {exported.difference:.1g} of Keras"))
        output.console.print(Text(f"Wrote {out}", "bold"), soft_wrap=True)
        for label, text in rows:
            output.console.print(Text.assemble((f"{label:9}", "dim"), text), soft_wrap=True)
        output.json({"out": str(out), **asdict(exported)})
