"""A Keras model as an ONNX graph."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf2onnx
from onnx import helper, numpy_helper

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
    model = tf2onnx.convert.from_function(traced, specs, opset=OPSET)[0]
    _embed_constants(model.graph, traced.get_concrete_function().graph.captures)
    _replace_erfc(model.graph)
    return model


def _embed_constants(graph: Any, captures: Iterable[tuple[Any, Any]]) -> None:
    """tf2onnx makes an input of a tensor that a layer holds, such as `Normalization`'s mean."""
    held = {placeholder.name: value for value, placeholder in captures}
    for port in [port for port in graph.input if port.name in held]:
        graph.initializer.append(numpy_helper.from_array(held[port.name].numpy(), port.name))
        graph.input.remove(port)


def _replace_erfc(graph: Any) -> None:
    """GELU has one, and ONNX only 1 − erf."""
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Erfc":
            result, erf, one = (node.output[0] + suffix for suffix in ("", "/erf", "/one"))
            node.op_type, node.output[0] = "Erf", erf
            graph.initializer.append(numpy_helper.from_array(np.ones((), np.float32), one))
            graph.node.insert(index + 1, helper.make_node("Sub", [one, erf], [result]))
