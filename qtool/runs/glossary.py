"""What each figure of a run means, and how it is shown."""

from qtool.plugin.base import Metric, glossary_of
from qtool.recipe.recipe import Recipe

_WINDOW = "the latest `train.window_episodes` training episodes"

CORE = {
    "step": Metric(help="Steps so far, summed over the copies."),
    "episodes": Metric(help="Training episodes so far."),
    "updates": Metric(help="Gradient updates so far."),
    "seconds": Metric(help="Since the network was built, summed over resumes."),
    "mean_return": Metric(help=f"The mean return of {_WINDOW}.", is_headline=True),
    "std_return": Metric(
        help="The standard deviation of their returns.",
        label="returns deviate by {}",
        beside="mean_length",
    ),
    "mean_length": Metric(help="Their mean number of steps."),
    "success_rate": Metric(
        help="The share of them that succeeded.", format=".0%", is_headline=True
    ),
    "best_mean_return": Metric(
        help="The highest `mean_return` of a whole window so far.", label="best mean"
    ),
    "random_return": Metric(
        help="The mean of a random policy over `eval.episodes`.",
        label="random play {}",
        beside="best_mean_return",
    ),
    "successes": Metric(
        help='Successful episodes so far, by `info["is_success"]` or `env.success_return`.',
        label="{} successes",
        beside="success_rate",
    ),
    "failures": Metric(
        help="Terminal steps so far that ended no successful episode. A time limit is no failure.",
        label="{} failures",
        beside="success_rate",
    ),
    "loss": Metric(help="The mean weighted loss since the last row.", is_headline=True),
    "learning_rate": Metric(help="Where its schedule stands."),
    "skipped_updates": Metric(help="Updates left out so far to keep pace with real time."),
    "solved_at_step": Metric(help="When `train.solved_at` or `eval.stop_at` was first met."),
    "solved_at_episode": Metric(
        help="The same in episodes.", label="after {} episodes", beside="solved_at_step"
    ),
    "learning_stopped_at_step": Metric(
        help="When `train.stop_learning_at` was met.", label="learned until"
    ),
}


_OF_THE_LEARNING = ("loss", "learning_rate", "skipped_updates")


def set_apart(metrics: dict[str, float]) -> dict[str, float]:
    """A plugin's figure must not replace the run's own of that name."""
    taken = CORE.keys() - _OF_THE_LEARNING
    return {f"plugin_{name}" if name in taken else name: value for name, value in metrics.items()}


def glossary_for(recipe: Recipe) -> dict[str, Metric]:
    glossary = dict(CORE)
    for choice in recipe.plugins.values():
        glossary |= glossary_of(choice.kind.plugin)
    return glossary
