"""Workarounds for convolutions, which XLA runs slowly on a CPU."""

from functools import partial
from typing import Any

import keras
from keras import ops

from qtool.learner.model import layers_in
from qtool.plugin.base import Tensor


def unstride(model: keras.Model) -> None:
    """Compute each convolution of stride s as an unstrided one on blocks of s × s pixels.

    XLA computes the strided gradient on an image with zeros between the pixels, which is s² times
    the work. The layers' classes, their weights and the checkpoint do not change.
    """
    for layer in filter(_stride_divides_kernel, layers_in([model])):
        layer.convolution_op = partial(_convolve_blocks, stride=layer.strides[0])


def _stride_divides_kernel(layer: Any) -> bool:
    if type(layer) is not keras.layers.Conv2D:
        return False
    stride = layer.strides[0]
    settings = layer.strides[1], layer.padding, layer.data_format, layer.groups
    is_plain = settings == (stride, "valid", "channels_last", 1)
    return is_plain and stride > 1 and not any(side % stride for side in layer.kernel_size)


def _convolve_blocks(inputs: Tensor, kernel: Tensor, *, stride: int) -> Tensor:
    height, width, channels = inputs.shape[1:]
    rows, columns, depth = height // stride, width // stride, stride * stride * channels
    whole_blocks = inputs[:, : rows * stride, : columns * stride]  # no window reaches the rest
    blocks = ops.reshape(whole_blocks, (-1, rows, stride, columns, stride * channels))
    blocks = ops.reshape(ops.swapaxes(blocks, 2, 3), (-1, rows, columns, depth))
    tall, wide, filters = kernel.shape[0] // stride, kernel.shape[1] // stride, kernel.shape[3]
    taps = ops.reshape(kernel, (tall, stride, wide, -1))
    return ops.conv(blocks, ops.reshape(ops.swapaxes(taps, 1, 2), (tall, wide, depth, filters)))
