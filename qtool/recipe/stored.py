"""Reads the environment of a checkpoint's recipe, which may come from an untrusted source."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from qtool.errors import InputError
from qtool.plugin.references import names_a_file
from qtool.recipe.reader import read_for_evaluation
from qtool.recipe.recipe import Choice
from qtool.recipe.sources import Source, value_at
from qtool.recipe.tables import EnvTable, EvalTable

_BESIDE_ENV = {"eval": ["cap_steps"], "network": ["kind"], "agent": ["kind"]}


def read_with_consent(
    stored: Source, changes: Source, consent: Callable[[list[str]], None]
) -> tuple[Choice[EnvTable], EvalTable]:
    """Read it, first passing `consent` whatever it would run that is not from `changes`."""
    for name, table in changes.tables.items():
        if name != "env" and not (isinstance(table, dict) and list(table) == _BESIDE_ENV.get(name)):
            raise InputError(
                f"{changes.label}: `{name}` has no effect on a trained agent. "
                "Only the keys of env, and eval.cap_steps, can be changed."
            )
    typed_kind = value_at(changes.tables, "env.kind")
    kind = value_at(stored.tables, "eval.env.kind") or value_at(stored.tables, "env.kind")
    if names_a_file(kind) and typed_kind is None:
        consent([f"import and run {kind}"])
    choice, settings = read_for_evaluation(stored, [changes])
    risks = _risks(choice)
    with suppress(InputError):  # if the stored table is invalid alone, ask about every risk
        only_the_kind = replace(changes, tables={"env": {"kind": typed_kind}} if typed_kind else {})
        as_stored = _risks(read_for_evaluation(stored, [only_the_kind])[0])
        risks = [risk for risk in risks if risk in as_stored]
    if risks:
        consent(risks)
    return choice, settings


def _risks(choice: Choice[EnvTable]) -> list[str]:
    return choice.kind.plugin.risks(choice.options)
