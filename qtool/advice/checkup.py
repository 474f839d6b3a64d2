"""`qtool check`: what can be found out about a run without training it."""

from dataclasses import dataclass
from statistics import fmean

from qtool import seeds
from qtool.advice.findings import Finding, examine
from qtool.advice.probe import probe
from qtool.backend import choose_backend, prepare_for_keras
from qtool.plugin.references import names_a_file
from qtool.recipe.kinds import SLOTS
from qtool.recipe.recipe import Recipe
from qtool.training.callbacks.limits import NO_UPDATES
from qtool.training.launch import build_loop, make_callbacks
from qtool.training.preflight import ReplayTooLarge, memory_limit, preflight
from qtool.training.timing import updates_by


@dataclass(frozen=True, kw_only=True)
class Checkup:
    spaces: str
    masked: bool
    max_episode_steps: int | None
    probed_steps: int
    probed_episodes: int
    random_return: float | None
    env_steps_per_second: float | None
    """None in real time, where nothing is played."""
    updates: int | None
    """The number of gradient updates in a run that reaches train.steps."""
    replay_bytes: int
    memory_bytes: int
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)


def check_up(recipe: Recipe) -> Checkup:
    """Probe the environment and run the preflight.

    Keras is imported only to try the user's own plugins, or a checkpoint to start from.
    """
    prepare_for_keras(choose_backend(recipe.backend))
    with seeds.globals_set_aside(recipe.seed):
        found = probe(recipe.env)
    findings = list(examine(found, recipe))
    make_callbacks(recipe)
    try:
        with preflight(recipe) as checked:
            replay_bytes = checked.replay_bytes
            kinds = (getattr(recipe, table).kind.name for table in SLOTS if table != "env")
            if recipe.train.init_from or any(map(names_a_file, kinds)):
                build_loop(recipe, checked, None)
    except ReplayTooLarge as error:
        replay_bytes = error.needed_bytes
        findings.insert(0, Finding("error", "memory", str(error)))
    updates = recipe.train.steps and updates_by(recipe.plan, recipe.train.steps)
    if updates == 0:
        findings.append(Finding("warning", "updates", NO_UPDATES))
    return Checkup(
        spaces=found.spaces.describe(),
        masked=found.is_masked,
        max_episode_steps=found.max_episode_steps,
        probed_steps=len(found.rewards),
        probed_episodes=len(found.returns),
        random_return=fmean(found.returns) if found.returns else None,
        env_steps_per_second=1 / found.seconds_per_step if found.rewards else None,
        updates=updates,
        replay_bytes=replay_bytes,
        memory_bytes=memory_limit(),
        findings=findings,
    )
