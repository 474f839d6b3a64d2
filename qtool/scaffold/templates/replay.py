"""A replay buffer chooses which stored steps are learned from."""

from collections.abc import Iterator

import numpy as np

from qtool.plugin import Array, Batch, Count, Options, Progress, QFunction, Replay


class MyReplayOptions(Options):
    candidates: Count = 2
    """Each sample is the newest of this many random steps. 1 is uniform."""


class MyReplay(Replay):
    """Prefers recent steps."""

    Options = MyReplayOptions

    def batches(
        self, sizes: list[int], q: QFunction, progress: Progress
    ) -> Iterator[tuple[Array, Batch]]:
        ring, setup = self.ring, self.setup
        for size in sizes:
            drawn = ring.draw(setup.rng, (self.options.candidates, size, setup.batch_size))
            ages = (ring.cursors[drawn % ring.count] - drawn) % ring.size
            slots = np.take_along_axis(drawn, ages.argmin(axis=0)[None], axis=0)[0]
            self.count_sampled(slots)
            yield slots, ring.transitions(slots, gamma=setup.gamma)
