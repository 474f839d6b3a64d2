"""Loading a checkpoint's model, with any custom layers, to use it or to start a run from it."""

import json
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import numpy as np

from qtool.errors import InputError, warn
from qtool.experience.actions import warn_of_other_meanings
from qtool.plugin import Spaces, import_reference, references
from qtool.plugin.references import anchor, names_a_file, on_this_machine
from qtool.private_apis import without_importing_tensorflow
from qtool.recipe.kinds import SLOTS
from qtool.recipe.recipe import Recipe, changes_since
from qtool.recipe.relocation import warn_of_those_in
from qtool.runs import checkpoint
from qtool.runs.newer_keras import for_this_keras

_WITH_LAYERS = ("network", "agent")

Consent = Callable[[list[str]], None]
"""Is told what code a checkpoint would run, before it runs, and raises to refuse."""
_INITIALIZERS = "network.initial"
"""Options with this prefix only affect initial weights, so they may differ."""


def import_own_layers(
    path: Path, recipe: Mapping[str, Any], consent: Consent, moved: Mapping[str, Any]
) -> None:
    """Import the user's files that define a checkpoint's custom layers, if it has any.

    `moved` has the tables in which the user has said where such a file is now.
    """
    for name in _WITH_LAYERS:
        table = moved.get(name, recipe.get(name))
        kind = str(table.get("kind")) if isinstance(table, dict) else ""
        if names_a_file(kind) and _has_custom_objects(path):
            reference = anchor(kind, Path())
            if name not in moved and _file_of(reference) not in references.imported:
                warn_of_those_in(kind, checkpoint.read_description(path).warnings)
                consent([f"import and run {reference}"])
            import_reference(reference)


def load_model(path: Path, recipe: Mapping[str, Any] | None = None) -> Any:
    """Load the Keras model in safe mode. Pass `recipe` if the file has no qtool description."""
    import keras

    if path.suffix != ".keras":
        raise InputError(f"Keras opens only files that end in .keras. Rename {path}.")
    missing: list[str] = []
    try:
        own = {}
        if _has_custom_objects(path):
            recipe = recipe or checkpoint.read_description(path).recipe
            layers, missing = _plugins_layers(recipe)
            own = _users_custom_objects(recipe, keras.Layer) | layers
        with without_importing_tensorflow(), for_this_keras(path.resolve()) as readable:
            return keras.saving.load_model(readable, own, compile=False, safe_mode=True)
    except (*checkpoint.DAMAGE, OSError) as error:
        reason = str(error).strip().rpartition("Exception encountered: ")[2].partition("\n")[0]
        raise InputError(
            f"{path} has layers of a plugin's own. {missing[0]}"
            if missing
            else f"Keras cannot open {path}: {reason[:300].rstrip('.')}. Copy it again, or open it "
            "with the versions of Keras and of the plugins that saved it."
        ) from error


def _plugins_layers(recipe: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the plugins' custom layers by name, and a message for each plugin that is missing."""
    layers, missing = dict[str, Any](), []
    for name in _WITH_LAYERS:
        if not names_a_file(kind := recipe[name]["kind"]):
            try:
                layers |= {
                    own.__name__: own for own in SLOTS[name].pick(kind).plugin.layer_classes()
                }
            except InputError as error:
                missing.append(str(error))
    return layers, missing


def _users_custom_objects(recipe: Mapping[str, Any], layer_class: type) -> dict[str, Any]:
    """Collect what the user's files define and the layers they import, as few register them."""
    parts = {}
    for module in _users_modules(recipe):
        for name, value in vars(module).items():
            origin = str(getattr(value, "__module__", ""))
            is_a_layer = isinstance(value, type) and issubclass(value, layer_class)
            if origin == module.__name__ or (is_a_layer and not origin.startswith("keras.")):
                parts[name] = value
    return parts


def _users_modules(recipe: Mapping[str, Any]) -> list[ModuleType]:
    """Return only the recipe's modules, as another file may have a class of the same name."""
    kinds = filter(names_a_file, (recipe[name]["kind"] for name in _WITH_LAYERS))
    files = [references.on_this_machine(_file_of(anchor(kind, Path()))) for kind in kinds]
    if not all(file in references.imported for file in files):
        return list(references.imported.values())  # it has moved, and was named anew
    return [references.imported[file] for file in files]


def _file_of(reference: str) -> Path:
    return Path(reference.rpartition(":")[0])


def check_that_it_can_be_stored(model: Any, recipe: Mapping[str, Any]) -> None:
    """Save and reload the model, so that a layer that cannot be stored is found before training."""
    with TemporaryDirectory() as folder, without_importing_tensorflow():
        try:
            model.save(path := Path(folder, "trial.keras"))
            reopened = load_model(path, recipe)
        except (InputError, NotImplementedError, TypeError, ValueError) as error:
            text = str(error.__cause__ or error).rpartition("Exception encountered: ")[2]
            reason = " ".join(text.split())[:200].rstrip(".")
            raise InputError(
                f"Keras cannot save this network and open it again: {reason}. A layer or model "
                "class of your own must be defined at the top level of its file, pass `**kwargs` "
                "on to `super().__init__`, and give its other arguments in `get_config`. "
                "A package must list it in its plugin's `layer_classes`."
            ) from error
        _refuse_duplicate_names(_objects_of(model), _objects_of(reopened))


def _objects_of(model: Any) -> set[tuple[str, str]]:
    """Return the module and name of each class and function that a checkpoint refers to."""
    import keras

    config = json.dumps(keras.saving.serialize_keras_object(model))
    name = r'"class_name": "(?:function", "config": ")?([^"]+)"'
    return set(re.findall(rf'"module": "([^"]+)", {name}', config))


def _refuse_duplicate_names(saved: set[tuple[str, str]], reopened: set[tuple[str, str]]) -> None:
    """Refuse two classes or functions of one name, which Keras would silently mix up."""
    replaced = {name for _, name in saved - reopened} & {name for _, name in reopened}
    if replaced:
        raise InputError(
            f"The network's and the agent's code have two things called `{min(replaced)}`, and "
            "Keras would open the checkpoint with the wrong one. Rename one of them."
        )


def _has_custom_objects(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        config = archive.read("config.json") if "config.json" in archive.namelist() else b""
    return re.search(rb'"module": "(?!keras[."])', config) is not None


def weights_to_start_from(recipe: Recipe, spaces: Spaces) -> Callable[[Any], None] | None:
    """Check train.init_from, and return a function that copies its weights into a Q-model."""
    if recipe.train.init_from is None:
        return None
    path = checkpoint.locate(on_this_machine(Path(recipe.train.init_from)))
    stored, history = checkpoint.read_description(path), recipe.env.core.history
    if (stored.spaces.describe(), stored.history) != (spaces.describe(), history):
        raise InputError(
            f"{path} was trained on {stored.spaces.describe()} with env.history = "
            f"{stored.history}, but this run has {spaces.describe()} with {history}. "
            "Start from a checkpoint of the same spaces."
        )
    warn_of_other_meanings(stored.spaces.actions, spaces.actions, "this run")
    keys = changes_since(stored.recipe, recipe)
    changes = [k for k in keys if k.startswith("network.") and not k.startswith(_INITIALIZERS)]
    if stored.spaces.leaves != spaces.leaves:
        changes.append("the bounds of the observations")
    agent_changes = (
        ["agent.kind"] if "agent.kind" in keys else [k for k in keys if k.startswith("agent.")]
    )

    def set_weights(model: Any) -> None:
        source = load_model(path)
        weights = source.get_weights()
        if [weight.shape for weight in weights] != [tuple(w.shape) for w in model.weights]:
            raise InputError(
                f"The weights of {path} do not fit this network, which differs in "
                f"{', '.join(changes + agent_changes) or 'its layers'}. "
                "Use the [network] and the [agent] that it was trained with."
            )
        model.set_weights(weights)
        # Most of an agent's options are about learning, but some shape its head.
        reasons = changes or (agent_changes if agent_changes and _disagree(source, model) else [])
        if reasons:
            warn(
                f"This run differs from {path} in {', '.join(reasons)}. "
                "The weights fit, but will give other values at first."
            )

    return set_weights


def _disagree(first: Any, second: Any) -> bool:
    import keras

    ones = keras.tree.map_structure(lambda x: np.ones((1, *x.shape[1:]), x.dtype), first.input)
    ours, theirs = (
        np.hstack(list(map(keras.ops.convert_to_numpy, keras.tree.flatten(model(ones)))))
        for model in (first, second)
    )
    return not np.allclose(ours, theirs, atol=1e-6)
