"""The target's outputs for a whole group of updates, in one product that threads can share."""

from keras import ops

from qtool.experience.records import Observations
from qtool.learner.update import Update
from qtool.plugin.base import Tensor


class Foresight:
    """Lives inside the compiled call. It is made before the first update, of [K, B] successors."""

    def __init__(self, update: Update, successors: Observations) -> None:
        self._update, self._syncs = update, update.syncs()
        group = next(iter(successors.frames.values())).shape[:2]
        rows = {name: ops.reshape(a, (-1, *a.shape[2:])) for name, a in successors.frames.items()}
        self._outputs = {
            name: ops.reshape(output, (*group, *output.shape[1:]))
            for name, output in update.target_outputs(Observations(frames=rows)).items()
        }

    def at(self, index: Tensor, successors: Observations) -> dict[str, Tensor]:
        """One update's part, which is computed anew if the target has moved since."""
        return ops.cond(
            ops.equal(self._update.syncs(), self._syncs),
            lambda: {name: outputs[index] for name, outputs in self._outputs.items()},
            lambda: self._update.target_outputs(successors),
        )
