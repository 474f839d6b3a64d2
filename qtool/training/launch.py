"""Starting a run from a recipe, and resuming one from its folder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from typing import Any

from rich.console import Console

from qtool import seeds
from qtool.backend import choose_backend
from qtool.errors import InputError, suggest, warn
from qtool.experience.spaces import spaces_from_json
from qtool.plugin.callback import Callback
from qtool.recipe.code import risks_of
from qtool.recipe.reader import check_features, read_sources
from qtool.recipe.recipe import Recipe, changes_since
from qtool.recipe.relocation import relocate
from qtool.recipe.sources import Source, read_files
from qtool.runs import checkpoint, trust
from qtool.runs.folder import RunFolder, make_next_free
from qtool.runs.formatting import waiting
from qtool.runs.loading import Consent, check_that_it_can_be_stored
from qtool.runs.result import Run
from qtool.runs.state_store import StateStore
from qtool.training import repair
from qtool.training.assembly import assemble
from qtool.training.callbacks.limits import limit_reached
from qtool.training.loop import Loop
from qtool.training.preflight import Checked, preflight
from qtool.training.session import Session

_LIMITS = ("train.steps", "train.episodes", "train.max_minutes", "eval.stop_at", "eval.patience")
_OUTPUTS = ("train.report_*", "train.*checkpoint*", "train.tensorboard")
_HARDWARE = ("backend", "train.device", "*.on_device")
MAY_CHANGE = (*_LIMITS, *_OUTPUTS, *_HARDWARE, "eval.*", "tune*", "callbacks*")
_EVENTS = [name for name in vars(Callback) if name.startswith("on_")]
_PER_STEP = "Call it `on_interval`, and set `every_steps = 1`."


def train(
    recipe: Recipe, out: Path | None, console: Console | None, callbacks: Sequence[Callback] = ()
) -> Run:
    """Train. The folder is made only once all parts are built, so a mistake leaves none behind."""
    recipe = replace(recipe, backend=choose_backend(recipe.backend))
    if out is not None:
        RunFolder(out).check_is_free()
    named = make_callbacks(recipe, callbacks)
    with preflight(recipe) as checked:
        recipe = checked.recipe
        loop = build_loop(recipe, checked, console)
        folder = make_next_free(recipe.name) if out is None else RunFolder(out)
        with folder.locked(movable=True):
            folder.check_is_free()
            _sign(folder, recipe)
            folder.write_recipe(recipe.to_toml())
            StateStore(folder.state).save({})  # tells a run with no save yet from one that lost it
            return _run(Session(recipe, loop, checked.evaluator, folder, console, named))


def read_run(path: Path, overrides: Sequence[Source], consent: Consent | None = None) -> Recipe:
    """Read a run folder's recipe, with the overrides. `consent` is first told what code it runs."""
    folder = RunFolder(path)
    folder.check_is_a_run()
    files = read_files(folder.recipe)
    if consent and (risks := risks_of(files, overrides)):
        consent(risks)
    recipe = read_sources(folder.recipe.stem, files, overrides)
    return replace(recipe, name=path.resolve().name, backend=choose_backend(recipe.backend))


def resume(
    recipe: Recipe, path: Path, console: Console | None, callbacks: Sequence[Callback] = ()
) -> Run:
    """Continue a run. Nothing in the folder changes until the whole state has been read."""
    folder = RunFolder(path)
    store = StateStore(folder.state)
    with folder.locked(movable=True):
        is_new = not store.exists() and set(folder.files()) <= {folder.recipe, folder.state}
        saved = {} if is_new else store.outline()  # empty if it was killed before its first save
        changes = _allowed_changes(recipe, saved, folder) if saved else []
        repair.report_damage(folder, was_saved=bool(saved))
        named = make_callbacks(recipe, callbacks)
        spaces = spaces_from_json(saved["spaces"]) if saved else None
        with preflight(recipe, resumed_spaces=spaces) as checked:
            recipe = checked.recipe
            loop = build_loop(recipe, checked, console)
            session = Session(recipe, loop, checked.evaluator, folder, console, named)
            is_newly_masked = bool(saved) and _is_newly_masked(saved, loop)
            if saved:
                with waiting(console, "Reading the state, and replaying the unfinished episodes"):
                    live = {"loop": loop.get_state(), "trainer": loop.trainer.get_state()}
                    session.set_state(store.fill(saved["session"], live))
                _apply_changes(session, changes)
            is_scored_anew = any(key.startswith(("eval.env.", "eval.best_by")) for key in changes)
            chooses_anew = is_scored_anew or is_newly_masked or not recipe.eval.every_steps
            repair.mend(session, was_saved=bool(saved), chooses_anew=chooses_anew)
            with suppress(InputError):  # an experiment resumes without reading recipe.toml
                if not trust.unsigned(path, risks_of(read_files(folder.recipe))):
                    _sign(folder, recipe)
            return _run(session)


def _is_newly_masked(saved: Mapping[str, Any], loop: Loop) -> bool:
    """Warn if the run began with a version that did not find its environment's action mask."""
    ring = saved["session"]["trainer"]["replay"].get("ring")
    if is_new := bool(ring and loop.setup.masked and "masks" not in ring):
        warn(
            "The run has so far ignored the environment's action mask, and uses it from now on. So "
            "its open episodes may begin anew, and so does the choice of best.keras."
        )
    return is_new


def build_loop(recipe: Recipe, checked: Checked, console: Console | None) -> Loop:
    """Assemble the loop within a preflight's block, and check that its network can be saved."""
    with waiting(console, f"Starting Keras on {recipe.backend}"):
        parts = checked.environment, checked.setup, checked.set_weights, checked.demonstrations
        loop = assemble(recipe, *parts)
    if not (recipe.network.kind.is_built_in and recipe.agent.kind.is_built_in):
        check_that_it_can_be_stored(loop.learner.q_model(), recipe.to_tables())
    # Seeded again, because an import may or may not have drawn from them since the preflight.
    seeds.seed_globals(*seeds.integers(recipe.seed, "training", 1))
    return loop


def make_callbacks(recipe: Recipe, given: Sequence[Callback] = ()) -> dict[str, Callback]:
    """Create the recipe's callbacks, add those given from Python, and check them all.

    The keys name their saved states: "TABLE:Class" for the recipe's, "Class" for the others.
    """
    named = {f"{table}:{type(own).__name__}": own for table, own in recipe.make_callbacks().items()}
    if not (isinstance(given, Sequence) and all(isinstance(own, Callback) for own in given)):
        raise InputError(
            "`callbacks` must be a list of instances of subclasses of `qtool.plugin.Callback`, "
            f"as in callbacks=[MyCallback()], but is {repr(given)[:200]}."
        )
    for callback in given:
        name = type(callback).__name__
        check_features(recipe, f"The callback {name}", callback.required_features)
        names = (name if number == 1 else f"{name}-{number}" for number in count(1))
        named[next(free for free in names if free not in named)] = callback
    for callback in named.values():
        for message in unknown_events(type(callback)):
            warn(message)
    return named


def unknown_events(callback: type[Callback]) -> Iterator[str]:
    """Yield a message for each method that looks like an event's, but is none of qtool's."""
    for method in dir(callback):
        if method.startswith(("on_", "_on_step")) and method not in _EVENTS:
            hint = _PER_STEP if "step" in method else suggest(method, _EVENTS)
            yield f"qtool never calls `{callback.__name__}.{method}`. {hint}"


def _sign(folder: RunFolder, recipe: Recipe) -> None:
    trust.sign(folder.path, risks_of([Source(recipe.name, Path(), recipe.to_tables())]))


def _run(session: Session) -> Run:
    # The recipe comes first, as its old paths are found only by the old manifest's origin.
    session.folder.write_recipe(session.recipe.to_toml())
    session.folder.write_manifest({"versions": checkpoint.versions()})
    return session.run()


def _allowed_changes(recipe: Recipe, saved: Mapping[str, Any], folder: RunFolder) -> list[str]:
    """Return the keys that differ from the saved state's recipe, and refuse any that must not."""
    relocated, _ = relocate(saved["recipe"], folder.path, saved.get("origin"))
    unexplained = changes_since(relocated, recipe)
    changes = [key for key in changes_since(saved["recipe"], recipe) if key in unexplained]
    had_data = saved["recipe"]["train"].get("demonstrations")
    for key in changes:
        if key == "train.demonstrations" and had_data and recipe.train.demonstrations:
            continue  # they may have moved, and a change of their content gives a warning
        if not any(fnmatchcase(key, pattern) for pattern in MAY_CHANGE):
            raise InputError(
                f"{key} cannot change in the middle of a run. Only its limits, reports, saves, "
                "[eval], [callbacks] and the place of a file can. For other settings begin a new "
                f"run, with `qtool train {folder.recipe} --init-from {folder.last} --set ...`."
            )
    return changes


def _apply_changes(session: Session, changes: list[str]) -> None:
    """Forget the end of training, where the changed settings void it.

    A run that found its own length goes on without a change, for at least as long again.
    """
    recipe, path, reason = session.recipe, session.run_dir, session.ending.get("stop_reason", "")
    reopening = (*_LIMITS, "callbacks") if reason == "callback" else _LIMITS
    is_changed = any(key.startswith(reopening) for key in changes)
    has_ended = reason and reason == session.folder.stop_reason()  # else an evaluation is to come
    goes_on = has_ended and recipe.eval.patience_steps and reason in ("plateau", "max_minutes")
    if goes_on and not is_changed and recipe.train.max_minutes:
        minutes = max(recipe.train.max_minutes, round(2 * session.loop.stopwatch.elapsed / 60, 2))
        train = recipe.train.model_copy(update={"max_minutes": minutes})
        session.recipe = recipe = replace(recipe, train=train)
    if is_changed or goes_on:
        session.ending = {}
        if reason == "plateau":
            session.evaluation.curve.reopened_at = session.progress.steps
        if limit := limit_reached(recipe.train, session.loop):
            raise InputError(
                f"{path} is at step {session.progress.steps:,}, and has already reached "
                f"train.{limit} = {getattr(recipe.train, limit):,}. Set that higher."
            )
    elif has_ended:
        fixes = {"stop_at": "eval.stop_at=false", "callback": "train.steps=N, with a new N"}
        fix = fixes.get(reason, f"train.{reason}=N")
        ended = "been stopped by a callback" if reason == "callback" else "finished its training"
        warn(f"{path} had already {ended}. To train on, add --set {fix}.")
