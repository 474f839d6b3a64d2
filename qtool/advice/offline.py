"""Writing a first recipe for learning from a dataset alone."""

from typing import Any

from qtool.advice.starter import Line, is_a_photo, recipe_text_of
from qtool.plugin import Spaces

_FEWEST_UPDATES, _MOST_UPDATES, _STEPS_PER_UPDATE = 10_000, 200_000, 5


def offline_recipe(
    env: dict[str, Any], dataset: str, steps: int, spaces: Spaces, agent: Any
) -> str:
    """Return the recipe's text. `steps` is the size of the dataset, and `agent` any given kind."""
    updates = round(steps // _STEPS_PER_UPDATE, -3)
    images = [leaf for leaf in spaces.leaves if leaf.picture_axis is not None]
    has_photos = any(map(is_a_photo, images))
    network: list[Line] = [("hidden", [256] if has_photos else [128, 128], "")]
    if images and not has_photos:
        network.append(("convolve", False, "on so small an image, dense layers learn sooner"))
    network += [
        ("layer_norm", True, "keeps the values of unseen states in bounds"),
        ("normalize_inputs", True, "so that the observations' units do not matter"),
        ("normalize_epsilon", 1e-30, "however small they are"),
    ]
    learning: list[Line] = [("kind", agent, "")]
    if agent in (None, "cql"):
        network += [
            ("dueling", True, "separate outputs for the state's value and the actions' advantages"),
            ("normalize_values", True, "so that the rewards' units do not matter"),
        ]
        learning = [
            ("kind", "cql", 'conservative Q-learning; "bc" only imitates'),
            ("alpha", 0.2, "higher stays closer to the logged actions"),
            ("temperature", 0.3, ""),
            ("gamma", 0.99, "looks about 1 / (1 − γ) = 100 steps ahead"),
            ("double", True, "double DQN, against overestimated values"),
            ("loss", "mse", ""),
        ]
    tables: dict[str, list[Line]] = {
        "env": [(key, value, "") for key, value in env.items()],
        "network": network,
        "replay": [("n_step", 3, "higher spreads rewards sooner, with more bias")],
        "agent": learning,
        "optimizer": [("learning_rate", {"start": 5e-4 if has_photos else 1e-3, "end": 3e-5}, "")],
        "train": [
            ("demonstrations", dataset or False, ""),
            ("offline", True, "learns from these alone"),
            (
                "steps",
                min(max(updates, _FEWEST_UPDATES), _MOST_UPDATES),
                "updates; too many overfit",
            ),
            ("batch_size", 32 if has_photos else 128, "samples in one gradient update"),
            ("updates", 50, "in each compiled call"),
            ("target_sync_updates", 100, "updates between two target syncs"),
            ("average_tau", 0.005, "saves a moving average of the weights"),
        ],
        "eval": [
            (
                "every_steps",
                "10%",
                "score it" if "id" in env else "compare it with held-out episodes",
            )
        ],
    }
    return recipe_text_of({name: own for name, own in tables.items() if own}, spaces)
