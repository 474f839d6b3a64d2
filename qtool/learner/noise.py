"""The random inputs of a model. The checkpoint has zeros in their place."""

from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

from keras import layers, ops

from qtool.plugin.base import Tensor
from qtool.plugin.layered import NoiseInput


def with_noise(
    frames: Mapping[str, Tensor],
    inputs: Sequence[NoiseInput],
    draw: Callable[[int], Tensor],
    library: ModuleType,
) -> Mapping[str, Tensor]:
    """All that the model takes. One call of `draw` gives the numbers for every random input."""
    if not inputs:
        return frames
    rows = next(iter(frames.values())).shape[0]
    shapes = [(rows if noise.per_sample else 1, noise.tensor.shape[1]) for noise in inputs]
    numbers = draw(sum(height * width for height, width in shapes))
    values, start = dict(frames), 0
    for noise, (height, width) in zip(inputs, shapes, strict=True):
        end = start + height * width
        values[noise.tensor.name], start = library.reshape(numbers[start:end], (height, width)), end
    return values


def with_silence(frames: Mapping[str, Tensor], inputs: Sequence[NoiseInput]) -> dict[str, Tensor]:
    """The same for symbolic frames, with zeros that stock operations make of them."""
    blank = layers.Reshape((-1,))(ops.zeros_like(next(iter(frames.values())), "float32"))
    zeros = ops.sum(blank, axis=1, keepdims=True)
    columns = {True: zeros, False: ops.sum(zeros, axis=0, keepdims=True)}
    return dict(frames) | {
        noise.tensor.name: ops.repeat(columns[noise.per_sample], noise.tensor.shape[1], axis=1)
        for noise in inputs
    }
