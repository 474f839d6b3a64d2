"""A Keras model as an ONNX graph."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
import tf2onnx

from qtool.experience.records import Array

OPSET = 17


def in_float32(model: Any, names: Sequence[str]) -> Callable[..., Any]:
    """From each leaf's frames to Q-values. onnxruntime has no bfloat16 on a CPU."""
    for layer in model._flatten_layers():
        if layer.compute_dtype == "bfloat16":
            layer.dtype_policy = "float32"

    def q_function(*frames: Any) -> Any:
        by_name = dict(zip(names, frames, strict=True))
        return model(by_name if isinstance(model.input, dict) else frames[0], training=False)

    return q_function


def to_onnx(q_function: Callable[..., Any], frames: Mapping[str, Array]) -> Any:
    """Its inputs are in the order of the frames."""
    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)  # onnxruntime says what is missing
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    specs = [
        tf.TensorSpec((None, *array.shape[1:]), array.dtype, name=f"leaf_{index}")
        for index, array in enumerate(frames.values())
    ]
    traced = tf.function(q_function, input_signature=specs, autograph=False)
    return tf2onnx.convert.from_function(traced, specs, opset=OPSET)[0]
