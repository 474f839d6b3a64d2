"""Experience replay in which every stored step is as likely as any other."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from qtool.plugin import Array, Batch, Count, Options, Progress, QFunction, Replay


class UniformOptions(Options):
    n_step: Count = Field(default=1, le=1000)
    """Sum this many rewards before bootstrapping. A few more than 1 spread a reward faster."""


class Uniform(Replay):
    """Draws stored steps uniformly, with replacement."""

    Options = UniformOptions

    def batches(
        self, sizes: list[int], q: QFunction, progress: Progress
    ) -> Iterator[tuple[Array, Batch]]:
        gamma, n_step = self.setup.gamma, self.options.n_step
        for size in sizes:
            slots = self._draw(size * self.setup.batch_size).reshape(size, -1)
            yield slots, self.ring.transitions(slots, gamma=gamma, n_step=n_step)

    def _draw(self, wanted: int) -> Array:
        """Draw from all used slots, and drop the few that hold no step."""
        drawn = (self.setup.rng.random(wanted + wanted // 8 + 8) * self.ring.used).astype(np.int64)
        slots = drawn[self.ring.is_step[drawn]]
        while len(slots) < wanted:
            more = self.setup.rng.integers(self.ring.used, size=len(drawn))
            slots = np.concatenate([slots, more[self.ring.is_step[more]]])
        return slots[:wanted]
