import numpy as np
from gymnasium import spaces

from qtool.acting.actor import FrameStack
from qtool.plugin import Observations, Spaces, View

LEAVES = Spaces.from_gymnasium(spaces.Discrete(99), spaces.Discrete(2)).leaves


def view(copies, frames, first):
    observations = Observations(frames={"observation": np.int32(frames)})
    return View(copies=np.array(copies), observations=observations, first=np.array(first))


def frames(view):
    return view.observations.frames["observation"].tolist()


def test_each_environment_has_its_own_frames_oldest_first():
    stack = FrameStack(LEAVES, count=2, length=3)
    assert frames(stack.push(view([0, 1], [1, 11], [True, True]))) == [[1, 1, 1], [11, 11, 11]]
    assert frames(stack.push(view([0], [2], [False]))) == [[1, 1, 2]]
    assert frames(stack.peek(view([0], [50], [False]))) == [[1, 2, 50]]
    assert frames(stack.push(view([0, 1], [3, 12], [False, False]))) == [[1, 2, 3], [11, 11, 12]]
    assert frames(stack.push(view([0, 1], [4, 13], [True, False]))) == [[4, 4, 4], [11, 12, 13]]


def test_a_frame_stack_of_one_adds_no_axis():
    assert frames(FrameStack(LEAVES, count=1, length=1).push(view([0], [5], [True]))) == [5]
