"""The conformance checks of an exploration."""

from collections.abc import Sequence
from contextlib import closing, nullcontext, suppress
from typing import Any

import numpy as np

from qtool.conformance import task
from qtool.conformance.check import expect, expect_array
from qtool.conformance.harness import STEPS, NumpyHarness, PluginUnderTest, expect_metrics
from qtool.errors import InputError, describe_error
from qtool.experience.records import Array, Observations, Steps, View

_BEST = 1


class _Exploring(NumpyHarness):
    def __init__(
        self,
        subject: PluginUnderTest,
        forms: Sequence[str] = task.FORMS,
        *,
        masked: bool = False,
        history: int = 1,
    ) -> None:
        """Use the first of these forms of observation that the plugin accepts."""
        for form in forms:
            env = task.env_table(form, masked=masked, history=history)
            with suppress(InputError) if form != forms[-1] else nullcontext():
                self._build(subject.recipe({"env": env}), "exploration")
                break

    def _q(self, observations: Observations) -> Array:
        rows = len(observations.frames["observation"])
        return np.tile(np.eye(2, dtype=np.float32)[_BEST], (rows, 1))

    def _act(self, view: View) -> Array:
        actions = np.asarray(self.plugin.act(view, self._q, self.progress))
        expect_array(actions, "What `act` gave", view.copies.shape, "int")
        expect(
            set(actions.tolist()) <= {0, 1},
            f"Of 2 actions it took {actions}",
            "Number them from 0 to `self.setup.spaces.actions.count - 1`",
        )
        masks = view.observations.masks
        expect(
            masks is None or masks[np.arange(len(actions)), actions].all(),
            "It took an action that the mask forbids",
            "Pass `view.observations.masks` to `greedy_actions` and `random_actions`",
        )
        return actions

    def _see(self, steps: Steps) -> Any:
        try:
            bonus = self.plugin.observe(steps, self.progress)
        except Exception as error:
            fix = "Let `observe` do without what `act` keeps: in the warm-up it alone is called"
            expect(
                self.progress.steps > self.setup.warmup_steps,
                describe_error(error).rstrip("."),
                fix,
            )
            raise
        if bonus is not None:
            bonus = np.array(bonus, float)
            expect_array(bonus, "The bonus that `observe` gave", steps.copies.shape, "float")
        return steps.actions.copy(), bonus


def shapes(subject: PluginUnderTest) -> None:
    variants = [_Exploring(subject)]
    for form, history in [("number", 1), ("image", 2)]:
        with suppress(InputError):  # it may refuse what it is not made for
            variants.append(_Exploring(subject, [form], history=history))
    for exploring in variants:
        with closing(exploring):
            exploring.play(200)
            expect_metrics(exploring.plugin, exploring.progress)


def masks(subject: PluginUnderTest) -> None:
    with closing(_Exploring(subject, masked=True)) as exploring:
        exploring.play(STEPS)


def known_value(subject: PluginUnderTest) -> None:
    with closing(_Exploring(subject)) as exploring:
        exploring.play(STEPS // 2)
        share = np.mean(np.concatenate([a for a, _ in exploring.play(STEPS // 2)]) == _BEST)
    expect(
        share > 0.4,
        f"Late in a run it takes the better of 2 actions {share:.0%} of the time, less than chance",
        "Prefer the highest of `q(view.observations)`, as `greedy_actions` does",
    )


CHECKS = (shapes, masks, _Exploring.seeding, _Exploring.resume, known_value)
