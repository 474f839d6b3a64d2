"""`qtool schema`."""

import json
from os.path import expanduser
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from qtool.cli.output import command
from qtool.recipe.schema import recipe_schema
from qtool.runs.atomic import check_can_write, replacing


def schema(
    out: Annotated[
        Path | None, typer.Option("-o", "--out", metavar="FILE.json", help="Default: print it.")
    ] = None,
) -> None:
    """Give a JSON Schema of recipes, for your editor."""
    with command(as_json=out is None) as output:
        if out is None:
            return output.json(recipe_schema())
        path = Path(expanduser(out))
        check_can_write("-o", path, ".json")
        with replacing(path) as partial:
            partial.write_text(json.dumps(recipe_schema(), indent=1), encoding="utf-8")
        output.console.print(Text(f"Wrote {path}. Begin a recipe beside it with:", "bold"))
        return output.console.print(Text(f"  #:schema ./{path.name}", "cyan"), soft_wrap=True)
