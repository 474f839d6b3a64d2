"""Beginning a run with the weights of a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from qtool.errors import InputError, warn
from qtool.experience.spaces import Spaces
from qtool.plugin.references import on_this_machine
from qtool.recipe.recipe import Recipe, changes_since
from qtool.runs import checkpoint
from qtool.runs.loading import load_model

_INITIALIZERS = "network.initial"
"""Options with this prefix only affect initial weights, so they may differ."""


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
    return not np.allclose(first(ones), second(ones), atol=1e-6)
