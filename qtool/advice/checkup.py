"""All that can be known of a run without training it."""

from contextlib import closing
from dataclasses import dataclass
from statistics import fmean

from qtool.advice.findings import Finding, examine
from qtool.advice.probe import probe
from qtool.backend import choose_backend, prepare_for_keras
from qtool.errors import InputError
from qtool.plugin.references import names_a_file
from qtool.recipe.kinds import SLOTS
from qtool.recipe.recipe import Recipe
from qtool.runs.launch import built, make_evaluation_environment
from qtool.runs.session import NO_UPDATES
from qtool.runs.warm_start import weights_to_start_from
from qtool.training import memory, seeds
from qtool.training.assembly import (
    action_costs,
    begin,
    make_environment,
    random_shift,
)
from qtool.training.cadence import Cadence
from qtool.training.fit import check_that_the_network_fits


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
    """In a run that reaches train.steps."""
    replay_bytes: int
    memory_bytes: int
    findings: list[Finding]

    @property
    def ok(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)


def check_up(recipe: Recipe) -> Checkup:
    """Keras is imported only to try the user's own code, or a checkpoint to start from."""
    prepare_for_keras(choose_backend(recipe.backend))
    with seeds.globals_set_aside(recipe.seed):
        found = probe(recipe.env)
        with closing(make_environment(recipe.env)) as environment:
            setup = begin(recipe, environment)
        if recipe.eval.env:
            make_evaluation_environment(recipe, found.spaces).close()
    check_that_the_network_fits(recipe, setup.spaces)
    action_costs(recipe, setup)
    random_shift(recipe, setup)
    findings = list(examine(found, recipe))
    try:
        memory.check_that_the_replay_fits(recipe, setup)
    except InputError as error:
        findings.insert(0, Finding("error", "memory", str(error)))
    else:
        kinds = (getattr(recipe, table).kind.name for table in SLOTS if table != "env")
        if recipe.train.init_from or any(map(names_a_file, kinds)):
            with built(recipe, None, weights_to_start_from):
                pass
    steps = recipe.train.steps
    updates = steps and Cadence.of(recipe.train).updates_by(steps)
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
        replay_bytes=memory.replay_bytes(recipe, setup),
        memory_bytes=memory.memory_limit(),
        findings=findings,
    )
