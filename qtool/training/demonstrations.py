"""`train.demonstrations`: a second replay buffer that never changes, and sampling from it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xxhash import xxh3_64

from qtool import seeds
from qtool.datasets.episodes import CheckedEpisode, checked_episodes
from qtool.datasets.files import Dataset, settings_of
from qtool.errors import RunError, warn
from qtool.experience.records import IMITATION_WEIGHT, RETURN_SPREAD, concatenate
from qtool.experience.recurrence import RecurrentQ
from qtool.experience.returns import discounted_returns, spread_of
from qtool.experience.ring import append_episode, hidden_states_in
from qtool.plugin import Array, Batch, Progress, QFunction, Ring, Setup, State
from qtool.recipe.recipe import Recipe
from qtool.training.transforms import reward_transforms

_HELD_OUT_ONE_IN = 10
_BYTES_AT_ONCE, _MOST_ROWS_AT_ONCE = 2**24, 4096
_FEWEST_UPDATES_PER_REFRESH, _EPOCHS_PER_REFRESH = 200, 2
_OTHER_BYTES_PER_STEP = 32
_LARGEST_ACTION_WEIGHT = 10


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What a run was shown."""

    episodes: int
    steps: int
    mean_return: float


def bytes_needed(dataset: Dataset, setup: Setup) -> int:
    actions = setup.spaces.actions
    memory = (
        sum(4 * int(np.prod(leaf.shape)) for leaf in setup.memory.leaves) if setup.memory else 0
    )
    others = memory + setup.masked * actions.count + 4 * len(actions.heads) + _OTHER_BYTES_PER_STEP
    return (dataset.step_count + dataset.episode_count) * (setup.spaces.frame_bytes + others)


class Demonstrations:
    """Holds a dataset in a ring of its own, and gives batches of it or adds it to other batches.

    Without an environment, some episodes are held out: they are in the ring, but not as steps.
    """

    def __init__(self, dataset: Dataset, recipe: Recipe, setup: Setup) -> None:
        self._setup, self._train, self._path = setup, recipe.train, dataset.path
        self._n_step = getattr(recipe.replay.options, "n_step", None) or 1
        self.rng = seeds.generator(recipe.seed, "demonstrations")
        self.ring = Ring(
            setup.spaces,
            capacity=dataset.step_count + dataset.episode_count,
            count=1,
            history=setup.history,
            masked=setup.masked,
            memory=setup.memory,
        )
        now = settings_of(recipe.env) if recipe.has_an_environment else {}
        if changed := [f"env.{k}" for k, v in dataset.settings.items() if now.get(k, v) != v]:
            warn(
                f"{dataset.path} was recorded with another {', '.join(changed)}. If that changes "
                "what its observations, actions or rewards mean, record it again."
            )
        self._load(dataset, recipe)
        self.returns = np.zeros(self.ring.size, np.float32)
        """The discounted return from each step to the end of its episode."""
        for start, end in self.spans.tolist():
            slots = np.arange(start, end)
            continues = (slots < end - 1) & ~(terminal := self.ring.terminal[slots])
            steps = self.ring.rewards[slots], terminal, continues
            self.returns[slots] = discounted_returns(*steps, setup.gamma)[0]
        every = min(_HELD_OUT_ONE_IN, max(len(self.spans), 2))
        self.held_out = self.spans[every - 1 :: every][: 0 if recipe.has_an_environment else None]
        """The first slot and the end of each episode that is not learned from."""
        for start, end in self.held_out.tolist():
            self.ring.is_step[start:end] = False
        self.spread = spread_of(self.returns[self.ring.is_step])
        self._action_weights = self._weigh_the_actions()
        share = recipe.train.demonstration_share
        self._rows = max(round(setup.batch_size * share / (1 - share)), 1)
        per_update = setup.batch_size * setup.sequence_steps or 1
        epochs = _EPOCHS_PER_REFRESH * len(self.ring) // per_update
        self._updates_per_refresh = max(epochs, _FEWEST_UPDATES_PER_REFRESH)
        self._next_refresh = 0

    def _load(self, dataset: Dataset, recipe: Recipe) -> None:
        transforms = reward_transforms(recipe.env, self._setup.spaces.actions.count)
        spans, total, content, lacks_masks = [], 0.0, xxh3_64(), False
        for episode in checked_episodes(dataset, self._setup.spaces, masked=self._setup.masked):
            rewards, seen = episode.learning_rewards.astype(float), episode.observations
            for transform in transforms:
                rewards = transform(rewards, episode.actions)
            lacks_masks |= self._setup.masked and seen.masks is None
            seen = replace(seen, memory=self._memory_inputs(episode))
            start = append_episode(self.ring, seen, episode.actions, rewards, episode.terminal)
            spans.append((start, start + len(rewards)))
            total += float(episode.rewards.sum())
            for array in (*seen.frames.values(), episode.actions, rewards, episode.terminal):
                content.update(np.ascontiguousarray(array).data)
        if lacks_masks:
            warn(
                f"The environment has action masks, and {dataset.path} has none, so every action "
                'counts as legal there. Store them in each step\'s info["action_mask"].'
            )
        self.spans, self._digest = np.array(spans), content.hexdigest()
        steps = int(np.diff(self.spans).sum())
        self.summary = Summary(episodes=len(spans), steps=steps, mean_return=total / len(spans))

    def _memory_inputs(self, episode: CheckedEpisode) -> dict[str, Array] | None:
        if not (inputs := self._setup.memory):
            return None
        arrays = inputs.at_the_start(len(episode.actions) + 1)
        previous = (
            (inputs.previous_action, episode.actions),
            (inputs.previous_reward, episode.rewards),
        )
        for leaf, values in previous:
            if leaf:
                arrays[leaf.name][1:] = values
        return arrays

    def _weigh_the_actions(self) -> Array:
        """Weigh each column of Q by 1 / √(how often it was chosen), so that the mean is 1.

        A person's tap lands on one of several frames, so on each the likeliest action is none.
        """
        actions = self._setup.spaces.actions
        chosen = actions.columns(self.ring.actions[self.ring.is_step]).ravel()
        weights = np.maximum(np.bincount(chosen, minlength=actions.count), 1) ** -0.5
        return np.minimum(weights / weights[chosen].mean(), _LARGEST_ACTION_WEIGHT)

    def imitation(self, progress: Progress) -> float:
        """Return the weight of the imitation term."""
        return self._train.imitation.at(progress) if self._train.imitation else 0.0

    def share_faded(self, progress: Progress) -> float:
        return self._train.imitation.share_done(progress) if self._train.imitation else 1.0

    def batch(self, updates: int, q: QFunction, progress: Progress, value_scale: float) -> Batch:
        """Sample a batch of demonstrations alone. To pretrain, it is as large as a mixed one."""
        rows = self._setup.batch_size + (0 if self._train.offline else self._rows)
        return self._marked(self._sample((updates, rows), q, progress), 0, progress, value_scale)

    def add_to(self, own: Batch, q: QFunction, progress: Progress, value_scale: float) -> Batch:
        """Append demonstrations to each minibatch of the replay buffer's."""
        updates, rows = own.actions.shape[:2]
        shown = self._sample((updates, self._rows), q, progress)
        if own.extras:
            raise RunError(
                f"The replay buffer's batches have the extra `{min(own.extras)}`, which "
                "demonstrations lack. Set train.demonstrations = false, or leave that out."
            )
        if own.weights is None:
            own = replace(own, weights=np.ones((updates, rows), np.float32))
        return self._marked(concatenate([own, shown], axis=1), rows, progress, value_scale)

    def _sample(self, shape: tuple[int, int], q: QFunction, progress: Progress) -> Batch:
        ring, setup = self.ring, self._setup
        slots = ring.draw(self.rng, shape)
        returns: dict[str, Any] = {"gamma": setup.gamma, "n_step": self._n_step}
        if isinstance(q, RecurrentQ):
            if progress.updates >= self._next_refresh:
                self._next_refresh = progress.updates + self._updates_per_refresh
                self.refresh_hidden_states(q, self.spans[ring.is_step[self.spans[:, 0]]])
            length, burn_in = setup.sequence_steps, setup.burn_in_steps
            return ring.sequences(slots, length=length, burn_in=burn_in, **returns)[1]
        batch = ring.transitions(slots, **returns)
        batch.weights = np.ones(shape, np.float32)
        return self._with_targets(batch, q) if setup.batches_hold == "targets" else batch

    def _with_targets(self, batch: Batch, q: QFunction) -> Batch:
        """Bootstrap from the online network, as a replay buffer that gives targets does."""
        assert batch.successors is not None
        assert batch.discounts is not None
        values = []
        for row in range(len(batch.actions)):
            seen = batch.successors.take(np.array(row))
            values.append(self._setup.spaces.actions.best_value(q(seen), seen.masks))
        targets = batch.rewards + batch.discounts * np.where(batch.discounts, values, 0)
        return replace(batch, targets=targets, rewards=None, discounts=None, successors=None)

    def _marked(self, batch: Batch, own_rows: int, progress: Progress, scale: float) -> Batch:
        if self._train.imitation:
            by_head = self._action_weights[self._setup.spaces.actions.columns(batch.actions)]
            weights = (self.imitation(progress) * by_head.mean(axis=-1)).astype(np.float32)
            weights[:, :own_rows] = 0
            spread = np.full_like(weights, self.spread / scale or 1)
            batch.extras = {IMITATION_WEIGHT: weights, RETURN_SPREAD: spread}
        return batch

    def refresh_hidden_states(self, q: RecurrentQ, spans: Array) -> None:
        """Run the network through these episodes, as no hidden states were recorded with them."""
        states = hidden_states_in(self.ring)
        for part in self.in_parts(spans):
            slots, ends = part.T
            while len(slots):
                following = q.step(self.ring.observations(slots))[1]
                goes_on = self.ring.depth[slots + 1] > 0
                states[slots[goes_on] + 1] = following[goes_on]
                is_left = slots + 1 < ends
                slots, ends = slots[is_left] + 1, ends[is_left]

    def in_parts(self, rows: Array) -> Iterator[Array]:
        """Split rows into parts for which the network's inputs take little memory."""
        row_bytes = self._setup.history * self._setup.spaces.frame_bytes
        most = min(max(_BYTES_AT_ONCE // row_bytes, 1), _MOST_ROWS_AT_ONCE)
        return (rows[start : start + most] for start in range(0, len(rows), most))

    def get_state(self) -> State:
        """Return what changes. The data themselves are read again when the run is resumed."""
        states = {"hidden_states": hidden_states_in(self.ring)} if self._setup.memory else {}
        return {"digest": self._digest, "next_refresh": self._next_refresh, **states}

    def set_state(self, state: State) -> None:
        if state["digest"] != self._digest:
            warn(f"{self._path} has changed since the run was saved, which now goes on with that.")
        elif self._setup.memory:
            self._next_refresh = state["next_refresh"]
            hidden_states_in(self.ring)[...] = state["hidden_states"]
