"""The standard replay buffer, with uniform sampling."""

from collections.abc import Iterator

from pydantic import Field

from qtool.plugin import Array, Batch, Count, Options, Progress, QFunction, Replay


class UniformOptions(Options):
    n_step: Count = Field(default=1, le=1000)
    """The n of n-step returns: how many rewards are summed before bootstrapping."""


class Uniform(Replay):
    """Draws stored steps uniformly, with replacement."""

    Options = UniformOptions
    supported_features = ("extras",)
    examples = ({}, {"n_step": 3})

    def batches(
        self, sizes: list[int], q: QFunction, progress: Progress
    ) -> Iterator[tuple[Array, Batch]]:
        gamma, n_step = self.setup.gamma, self.options.n_step
        for size in sizes:
            slots = self.ring.draw(self.setup.rng, (size, self.setup.batch_size))
            self.count_sampled(slots)
            yield slots, self.ring.transitions(slots, gamma=gamma, n_step=n_step)
