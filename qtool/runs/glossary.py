"""What each metric of a run means, and how it is shown."""

from collections.abc import Iterable

from qtool.plugin.base import Metric, glossary_of
from qtool.plugin.callback import Callback
from qtool.recipe.recipe import Recipe

_WINDOW = "the latest `train.window_episodes` training episodes"

CORE = {
    "step": Metric(help="Steps so far, summed over the parallel environments."),
    "episodes": Metric(help="Training episodes so far."),
    "updates": Metric(help="Gradient updates so far."),
    "seconds": Metric(help="The time since the network was built, summed over resumes."),
    "mean_return": Metric(help=f"The mean return of {_WINDOW}.", is_headline=True),
    "std_return": Metric(
        help=f"The standard deviation of the returns of {_WINDOW}.",
        label="std of returns {}",
        beside="mean_length",
    ),
    "mean_length": Metric(help=f"The mean number of steps of {_WINDOW}."),
    "success_rate": Metric(
        help=f"The share of {_WINDOW} that succeeded. Empty where no success is defined.",
        format=".0%",
        is_headline=True,
    ),
    "best_mean_return": Metric(
        help="The highest `mean_return` of a full window of episodes so far.", label="best mean"
    ),
    "random_return": Metric(
        help="The mean return of a random policy over `eval.episodes` episodes.",
        label="random play {}",
        beside="best_mean_return",
    ),
    "successes": Metric(
        help='Successful episodes so far, by `info["is_success"]`, `env.success_return`, or else '
        "a return above 0.",
        label="{} successes",
        beside="success_rate",
    ),
    "failures": Metric(
        help="Episodes so far that terminated without success. Truncated ones do not count.",
        label="{} failures",
        beside="success_rate",
    ),
    "loss": Metric(help="The mean weighted loss since the last row.", is_headline=True),
    "learning_rate": Metric(help="The optimizer's current learning rate."),
    "value_scale": Metric(help="What `network.normalize_values` divides the rewards by."),
    "imitation": Metric(help="The current `train.imitation`.", is_headline=True),
    "held_out_agreement": Metric(
        help="The share of held-out steps at which the agent would take the logged action.",
        label="agreement",
        format=".1%",
        is_headline=True,
    ),
    "commonest_agreement": Metric(
        help="What `held_out_agreement` would be if it always took the commonest legal action.",
        label="held out; commonest action {}",
        format=".1%",
        beside="held_out_agreement",
    ),
    "held_out_td_error": Metric(
        help="The mean size of the one-step TD error at held-out steps.", label="held-out TD"
    ),
    "held_out_value": Metric(
        help="The highest Q-value at the start of a held-out episode, on average.",
        label="start value",
    ),
    "held_out_return": Metric(
        help="The mean discounted return that was logged in those episodes.",
        label="logged return {}",
        beside="held_out_value",
    ),
    "skipped_updates": Metric(help="Gradient updates skipped so far to keep up with real time."),
    "solved_at_step": Metric(help="The step that first met `train.solved_at` or `eval.stop_at`."),
    "solved_at_episode": Metric(
        help="The number of episodes at `solved_at_step`.",
        label="after {} episodes",
        beside="solved_at_step",
    ),
    "learning_stopped_at_step": Metric(
        help="The step that met `train.stop_learning_at`.", label="learned until"
    ),
}

SUCCESS = ("success_rate", "successes", "failures", "sampled_successes", "sampled_failures")
"""The metrics that are shown only where success is defined."""

OF_DATASETS = ("imitation", "held_out_agreement")
"""The headlines that are shown only where there is a dataset."""

RESERVED = CORE.keys() - {"loss", "learning_rate", "value_scale", "imitation", "skipped_updates"}
"""The metrics that come from neither the loop nor the learner, and that no plugin may replace."""


def glossary_for(recipe: Recipe, callbacks: Iterable[Callback] = ()) -> dict[str, Metric]:
    glossary = dict(CORE)
    for choice in recipe.plugins.values():
        glossary |= glossary_of(choice.kind.plugin)
    for callback in callbacks:
        glossary |= {n: m for n, m in glossary_of(type(callback)).items() if n not in glossary}
    return glossary
