"""Writes reference.md and metrics.md from the declarations: python -m docs.generate"""

import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

from qtool.plugin import Metric, Options, Schedule, registry
from qtool.plugin.base import glossary_of
from qtool.plugin.options import describe
from qtool.recipe.declarations import CORE, kinds_of
from qtool.recipe.inline import inline_toml
from qtool.recipe.kinds import SLOTS, TABLES, without_our_name
from qtool.recipe.tables import TopLevel
from qtool.runs import glossary

_NOTICE = "<!-- Generated from the declarations by `python -m docs.generate`. -->"


def reference() -> Iterator[str]:
    yield from ("# Reference", "", _NOTICE, "")
    yield "Every key of a [recipe](recipes.md). A table has qtool's own keys, and the options of"
    yield "the plugin that its `kind` picks. `qtool plugins` also lists those of other packages.\n"
    yield from ("## At the top", "")
    yield from _keys(_described(TopLevel), "")
    yield "`extends` names [a recipe to start from](recipes.md#changing-a-recipe), and `[tune]` has"
    yield "what [`qtool tune`](experiments.md#searching) searches.\n"
    for table, core in CORE.items():
        yield from (f"## [{table}]", "")
        rows = _described(core)
        if table in SLOTS:
            default = without_our_name(SLOTS[table].default)
            kind = {"default": default, "help": 'One of those below, or your own "file.py:Name".'}
            rows = {"kind": kind | {"required": False, "choices": None}, **rows}
        yield from _keys(rows, f"{table}.")
        yield from _optimizers() if table == "optimizer" else _plugins(table)
    yield from ("## [callbacks.NAME]", "")
    yield "One table for each [callback](callbacks.md), with a name of your choice. Its other keys"
    yield "are the callback's `Options`, or else the named parameters of its constructor."
    yield "`callbacks.NAME = false` turns an inherited callback off.\n"
    about = 'An installed callback, or your own "file.py:Name". Left out: the table\'s own name.'
    kind = {"default": None, "help": about, "required": False, "choices": None}
    yield from _keys({"kind": kind}, "callbacks.NAME.")
    yield from _plugins("callbacks")


def _built_in() -> list[registry.Entry]:
    return [entry for entry in registry.installed() if entry.provider == registry.BUILT_IN]


def _plugins(table: str) -> Iterator[str]:
    """Describe a table's built-in plugins, without repeating options that one inherits."""
    entries = [entry for entry in _built_in() if TABLES[entry.category] == table]
    for entry in entries:
        yield from (f"### {table}: `{entry.name}`", "", entry.summary, "")
        rows = _described(entry.options)
        bases = [e for e in entries if e.options in entry.options.__mro__[1:] and e.plugin.Options]
        if base := max(bases, key=lambda e: len(e.options.__mro__), default=None):
            yield f"It has the options of `{base.name}`, and:\n"
            rows = {k: row for k, row in rows.items() if row != _described(base.options).get(k)}
        yield from _keys(rows, "") if rows else ()


def _optimizers() -> Iterator[str]:
    yield "Each takes the arguments of Keras's optimizer of that name.\n"
    rows = (
        (
            f"`{name}`",
            ", ".join(f"`{k} = {inline_toml(o['default'])}`" for k, o in describe(own).items()),
        )
        for name, own in kinds_of("optimizer").items()
    )
    yield from _table(("Kind", "Options"), rows)


def _described(options: type[Options]) -> dict[str, dict[str, Any]]:
    """Describe options and their nested tables, except schedules, which recipes.md covers."""
    rows = {}
    for key, about in describe(options).items():
        rows[key], annotation = about, options.model_fields[key].annotation
        for inner in filter(inspect.isclass, (annotation, *get_args(annotation))):
            if issubclass(inner, Options) and not issubclass(inner, Schedule):
                rows |= {f"{key}.{name}": row for name, row in _described(inner).items()}
    return rows


def _keys(rows: dict[str, dict[str, Any]], prefix: str) -> Iterator[str]:
    def cells(key: str, about: dict[str, Any]) -> tuple[str, ...]:
        default = "" if about["default"] is None else f"`{inline_toml(about['default'])}`"
        choices = f" One of: {', '.join(about['choices'])}." if about["choices"] else ""
        is_required = about["required"] and "Left out" not in about["help"]
        return (
            f"`{prefix}{key}`",
            "required" if is_required else default,
            about["help"] + choices,
        )

    return _table(("Key", "Default", "Meaning"), (cells(*row) for row in rows.items()))


def _table(headings: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> Iterator[str]:
    yield f"| {' | '.join(headings)} |"
    yield "|---" * len(headings) + "|"
    for row in rows:
        yield "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |"
    yield ""


def metrics() -> Iterator[str]:
    yield from ("# Metrics", "", _NOTICE, "")
    yield "The columns of `progress.csv`, which are also the metrics of the live table. A cell"
    yield "is empty until its metric exists. Returns are the environment's true ones, never scaled"
    yield "or clipped. The other logs are under [formats](formats.md#the-run-folder).\n"
    yield from _table(("Column", "Meaning"), ((f"`{n}`", m.help) for n, m in glossary.CORE.items()))
    yield from ("## Metrics of the plugins", "")
    owners: dict[tuple[str, Metric, str], list[str]] = {}
    for entry in _built_in():
        for name, metric in glossary_of(entry.plugin).items():
            owners.setdefault((name, metric, TABLES[entry.category]), []).append(entry.name)
    rows = (
        (
            f"`{name}`",
            f"{table}: {'all' if len(kinds) == len(kinds_of(table)) else ', '.join(kinds)}",
            metric.help,
        )
        for (name, metric, table), kinds in owners.items()
    )
    yield from _table(("Column", "From", "Meaning"), rows)


def pages() -> dict[Path, str]:
    return {
        Path(__file__).with_name(f"{page.__name__}.md"): "\n".join(page())
        for page in (reference, metrics)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
