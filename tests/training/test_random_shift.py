import keras
import numpy as np
import pytest
from gymnasium import spaces

from qtool.learner.packing import Packer
from qtool.learner.shift import Shift, shifted
from qtool.plugin import Batch, InputError, Observations, Spaces
from qtool.training.transforms import RandomShift

pytestmark = pytest.mark.every_backend


def shifter(space, most):
    leaves = Spaces.from_gymnasium(space, spaces.Discrete(2)).leaves
    return RandomShift(leaves, most, np.random.default_rng(0))


def apply(drawing, batch):
    """Move a batch's images as the first update would."""
    packer = Packer(batch := drawing.apply(batch), 1)
    arguments = list(map(keras.ops.convert_to_tensor, packer.pack(batch, 0)))
    one = packer.batch(packer.unpack(arguments)[2], 0)
    moved = Shift(drawing.height_axes, *drawing.directions).apply(one)
    assert moved.extras is None
    both = moved.observations, moved.successors
    return [keras.ops.convert_to_numpy(seen.frames["observation"]) for seen in both]


@pytest.mark.parametrize("axis", [-1, -2, -3])
def test_a_shift_is_linear_interpolation_with_the_edge_repeated(axis):
    rng = np.random.default_rng(0)
    frames, offsets = np.float32(rng.random((6, 4, 5, 6))), rng.uniform(-2.5, 2.5, 6)
    tensors = [keras.ops.convert_to_tensor(np.float32(a)) for a in (frames, offsets, np.ones(6))]
    moved = keras.ops.convert_to_numpy(shifted(tensors[0], axis, *tensors[1:]))
    pixels = np.arange(frames.shape[axis])
    for index, offset in np.ndenumerate(offsets):
        lines = np.moveaxis(frames[index], axis, -1).reshape(-1, len(pixels))
        expected = [np.interp(pixels - offset, pixels, line) for line in lines]
        found = np.moveaxis(moved[index], axis, -1).reshape(lines.shape)
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "dot"), [((9, 11), (4, 5)), ((9, 11, 3), (4, 5, ...)), ((3, 9, 11), (..., 4, 5))]
)
def test_a_samples_history_and_successor_move_alike_and_only_sideways(shape, dot):
    picture = np.zeros(shape, np.uint8)
    picture[dot] = 200
    frames = Observations(frames={"observation": np.broadcast_to(picture, (1, 4000, 2, *shape))})
    zeros = np.zeros((1, 4000))
    batch = Batch(observations=frames, successors=frames, actions=zeros, weights=zeros)
    moved, successors = apply(shifter(spaces.Box(0, 255, shape, np.uint8), (2, 0)), batch)
    assert (moved == successors).all()
    assert (moved[:, 0] == moved[:, 1]).all()
    channels = [1 + axis for axis, length in enumerate(shape) if length == 3]
    grey = moved[:, 0].mean(axis=tuple(channels))
    assert np.flatnonzero(grey.sum(axis=(0, 2))).tolist() == [4]
    centres = grey[:, 4] @ np.arange(11) / 200
    assert np.quantile(centres, [0, 0.25, 0.5, 1]) == pytest.approx([3, 4, 5, 7], abs=0.1)


def test_it_is_refused_without_a_picture():
    with pytest.raises(InputError, match="has none"):
        shifter(spaces.Box(0, 1, (40,)), (1, 1))


def test_a_stretch_keeps_the_time_to_contact():
    frames = np.zeros((1, 500, 2, 8, 60), np.float32)
    frames[:, :, 0, :, 23:25] = frames[:, :, 1, :, 17:19] = 1  # at 18, it is 3 steps from the edge
    seen, zeros = Observations(frames={"observation": frames}), np.zeros((1, 500))
    leaves = Spaces.from_gymnasium(spaces.Box(0, 255, (8, 60), np.uint8), spaces.Discrete(2)).leaves
    batch = Batch(observations=seen, successors=seen, actions=zeros, weights=zeros)
    moved, _ = apply(RandomShift(leaves, (0, 0), np.random.default_rng(0), stretch=2), batch)
    rows = moved[:, :, 0]
    before, now = (rows @ (np.arange(60) + 0.5) / rows.sum(axis=-1)).T
    assert now / (before - now) == pytest.approx(3, abs=0.1)
    assert np.quantile(now, [0, 0.5, 1]) == pytest.approx([18, 18 * 2**0.5, 36], abs=0.8)
