"""Reading and validating a recipe."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from qtool.backend import if_keras_is_imported
from qtool.errors import QtoolWarning
from qtool.plugin.options import DEFAULT_RUN_STEPS, Options, Surroundings
from qtool.recipe.combinations import reconcile
from qtool.recipe.draft import Draft, Key
from qtool.recipe.kinds import SLOTS
from qtool.recipe.messages import chief_problem, explain, unknown_key
from qtool.recipe.recipe import Choice, Recipe
from qtool.recipe.sources import Source, locate, read_files
from qtool.recipe.tables import EnvTable, EvalTable, Limits, TopLevel, TrainTable

Model = TypeVar("Model", bound=Options)


def read_recipe(recipe: str | Path, overrides: Sequence[Source] = ()) -> Recipe:
    """The recipe at a path, or the shipped one of that name, with overrides laid over it."""
    path = locate(recipe)
    return read_sources(path.stem, read_files(path), overrides)


def read_sources(name: str, files: Sequence[Source], overrides: Sequence[Source] = ()) -> Recipe:
    sources = [*files, *overrides]
    backends = [source.tables["backend"] for source in sources if "backend" in source.tables]
    with if_keras_is_imported(backends[-1] if backends else None):  # by a plugin or a user's file
        draft = Draft(sources, main=files[-1])
        result = _Reader(draft).recipe(name)
    if draft.dropped:
        warnings.warn(
            f"A new `kind` drops the old one's options: {', '.join(draft.dropped)}. "
            "Set again any that the new one has too.",
            QtoolWarning,
            stacklevel=1,
        )
    return result


def read_tables(name: str, tables: dict[str, Any]) -> Recipe:
    """From what `Recipe.to_tables` gave."""
    return read_sources(name, [Source(name, Path(), tables)])


def read_for_evaluation(
    stored: Source, overrides: Sequence[Source]
) -> tuple[Choice[EnvTable], EvalTable]:
    """Only the environment of a stored recipe, so that no other plugin need be installed."""
    draft = Draft([stored], main=stored)
    changes = _Reader(draft).plain("eval", EvalTable).env
    as_evaluated = draft.with_env(changes) if changes else draft
    reader = _Reader(as_evaluated.with_sources(overrides))
    return reader.choice("env"), reader.plain("eval", EvalTable)


class _Reader:
    def __init__(self, draft: Draft, limits: Limits | None = None) -> None:
        self._draft = draft
        self._limits = limits or Limits()

    def recipe(self, name: str) -> Recipe:
        draft = self._draft
        tables = [*SLOTS, "train", "eval", "tune"]
        self._refuse_unknown((), draft.tables, [*TopLevel.model_fields, "extends", *tables])
        if "extends" in draft.tables:
            raise draft.error(("extends",), "`extends` can only be written in a recipe file.")
        top = self._validate((), TopLevel, _only(draft.tables, set(TopLevel.model_fields)))
        limits = _only(draft.table("train"), set(Limits.model_fields))
        self._limits = self._validate(("train",), Limits, limits)
        choices = {table: self.choice(table) for table in SLOTS}
        evaluation = self.plain("eval", EvalTable)
        recipe = Recipe(
            name=name,
            seed=top.seed,
            backend=top.backend,
            train=self.plain("train", TrainTable),
            eval=evaluation,
            eval_env=choices["env"],
            tune=draft.table("tune"),
            **choices,
        )
        if evaluation.env:
            eval_env = _Reader(draft.with_env(evaluation.env), self._limits).choice("env")
            recipe = replace(recipe, eval_env=eval_env)
        return reconcile(recipe, draft)

    def plain(self, name: str, model: type[Model]) -> Model:
        table = self._draft.table(name)
        self._refuse_unknown((name,), table, list(model.model_fields))
        return self._validate((name,), model, table)

    def choice(self, name: str) -> Choice[Any]:
        slot, table, kind = SLOTS[name], self._draft.table(name), self._draft.kind(name)
        core_keys, option_keys = slot.core_keys(kind), set(kind.options.model_fields)
        self._refuse_unknown((name,), table, ["kind", *core_keys, *option_keys])
        writers = {self._draft.source_of((name, key)).label: None for key in table}
        choice = Choice(
            kind=kind,
            core=self._validate((name,), slot.core, _only(table, core_keys)),
            options=self._validate((name,), kind.options, _only(table, option_keys)),
            origin=" and ".join(writers) or self._draft.source_of((name,)).label,
        )
        return _with_copies_that_can_run(choice) if name == "env" else choice

    def _refuse_unknown(self, table: Key, values: dict[str, Any], known: list[str]) -> None:
        for key in values:
            if key not in known:
                raise self._draft.error((*table, key), unknown_key((*table, key), known))

    def _validate(self, table: Key, model: type[Model], values: dict[str, Any]) -> Model:
        surroundings = Surroundings(
            run_steps=self._limits.steps or DEFAULT_RUN_STEPS,
            has_step_limit=bool(self._limits.steps),
            run_episodes=self._limits.episodes,
            folder_of=lambda text: self._draft.folder_of(table, text),
        )
        try:
            return model.model_validate(values, context=surroundings)
        except ValidationError as error:
            problem = chief_problem(error)
            key = (*table, *problem["loc"])
            raise self._draft.error(key, explain(table, model, problem)) from None


def _with_copies_that_can_run(env: Choice[Any]) -> Choice[Any]:
    most = env.kind.plugin.most_copies(env.options)
    if most is None or env.core.count <= most:
        return env
    message = f"env.count is lowered to {most}: no more copies of `{env.kind.name}` can run so."
    warnings.warn(message, QtoolWarning, stacklevel=1)
    return env.with_core(count=most)


def _only(table: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key in keys}
