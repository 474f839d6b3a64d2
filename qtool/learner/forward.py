"""The forward pass for acting: in NumPy for a dense Keras model, and compiled for any other.

For a few observations, a call into the backend costs many times as much as the arithmetic.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import keras
import numpy as np

from qtool.backend import default_keras_settings
from qtool.experience.recurrence import NEXT_HIDDEN_STATE, Q_VALUES, MemoryInputs, q_function
from qtool.learner.lookup import SparseFeatures, SparseTensors, with_lookups
from qtool.plugin import Array, QFunction
from qtool.private_apis import arguments_of

Forward = Callable[[Mapping[str, Array]], Array]
Operation = Callable[..., Array]
ValueOf = Callable[[Any], Array]

_ZERO = np.zeros((), np.float32)  # a plain 0 would be converted at every call
_MOST_ZEROS = 2**18


def _erf(x: Array) -> Array:
    from scipy.special import erf

    return erf(x)


_ELEMENTWISE: dict[str, Operation] = {
    "Absolute": np.abs,
    "Cos": np.cos,
    "Erf": _erf,
    "Log": np.log,
    "Sign": np.sign,
    "Sqrt": np.sqrt,
}
_OF_TWO_ARGUMENTS: dict[str, Operation] = {
    "Add": np.add,
    "Subtract": np.subtract,
    "Multiply": np.multiply,
    "Divide": np.divide,
    "Minimum": np.minimum,
    "Maximum": np.maximum,
    "Matmul": np.matmul,
    "GetItem": lambda x, key: x[key],
}
_ACTIVATIONS: dict[Any, Operation] = {
    keras.activations.linear: lambda x: x,
    keras.activations.relu: lambda x: np.maximum(x, _ZERO),
    keras.activations.leaky_relu: lambda x: np.maximum(x, 0.2 * x),
    keras.activations.elu: lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)),
    keras.activations.selu: lambda x: (
        1.05070098 * np.maximum(x, 0) + 1.75809934 * np.expm1(np.minimum(x, 0))
    ),
    keras.activations.gelu: lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    keras.activations.tanh: np.tanh,
    keras.activations.sigmoid: lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),
    keras.activations.silu: lambda x: x * (0.5 + 0.5 * np.tanh(0.5 * x)),
    keras.activations.softplus: lambda x: np.logaddexp(x, 0),
}


@default_keras_settings()
def q_function_of(model: keras.Model, memory: MemoryInputs | None = None) -> QFunction:
    """Return the fastest way to a model's Q-values: NumPy if possible, else the compiled model."""
    if memory:
        # Named, as in a new process Keras's own name for it would be that of a loaded layer.
        join = keras.layers.Concatenate(name="qtool_q_values_and_state")
        outputs = [model.output[Q_VALUES], model.output[NEXT_HIDDEN_STATE]]
        model = keras.Model(model.input, join(outputs))
    try:
        forward = translate(model, lambda variable: np.array(variable.numpy()))
    except Untranslatable:
        model = with_lookups(model)

        @padded_to_a_power_of_two
        @default_keras_settings()
        def forward(frames: Mapping[str, Array]) -> Array:
            inputs = frames if isinstance(model.input, dict) else frames[model.input.name]
            return model.predict_on_batch(inputs)

    return q_function(forward, memory)


def padded_to_a_power_of_two(
    forward: Forward, fewest_rows: int = 1, shared: Collection[str] = ()
) -> Forward:
    """Pad each batch, so that few shapes are compiled. `shared` inputs have one row for all."""

    def padded(inputs: Mapping[str, Array]) -> Array:
        rows = len(next(iter(inputs.values())))
        if (wanted := max(1 << (rows - 1).bit_length(), fewest_rows)) == rows:
            return forward(inputs)
        taken = np.minimum(np.arange(wanted), rows - 1)
        return forward({n: a if n in shared else a[taken] for n, a in inputs.items()})[:rows]

    return padded


class Untranslatable(Exception):
    """The model has an operation that has no NumPy form here."""


def translate(model: keras.Model, value_of: ValueOf) -> Forward:
    """Translate a model into a NumPy function from frames to its output.

    The function keeps the arrays that `value_of` gives, so writing to those changes its weights.
    """
    names = [tensor.name for tensor in model.inputs]
    positions = {id(tensor): index for index, tensor in enumerate(model.inputs)}
    program: dict[int, tuple[Operation, list[int]]] = {}
    sparse = SparseTensors()
    try:
        for node in model.operations:
            if not isinstance(node, keras.layers.InputLayer):
                # A nested model's own `input` and `output` are its inner tensors, not these.
                given, made = keras.Operation.input.fget(node), keras.Operation.output.fget(node)
                sparse.follow(node, given := keras.tree.flatten(given), made)
                features = sparse.input_of(node, given)
                operation = _operation(node, value_of, features)
                given = features.tensors if features else given
                program[len(positions)] = operation, [positions[id(tensor)] for tensor in given]
                positions[id(made)] = len(positions)
        result = positions[id(model.outputs[0])]
    except (KeyError, AttributeError) as error:  # such as for a layer that is called twice
        raise Untranslatable from error
    needed = {result}
    for position in reversed(program):
        needed.update(program[position][1] if position in needed else ())
    # A lookup leaves its one-hot encoding unused.
    skipped: tuple[Operation, list[int]] = (lambda: _ZERO, [])
    steps = [step if position in needed else skipped for position, step in program.items()]

    def forward(frames: Mapping[str, Array]) -> Array:
        values = [frames[name] for name in names]
        value_at = values.__getitem__
        for operation, arguments in steps:
            values.append(operation(*map(value_at, arguments)))
        return values[result]

    def one_after_another(frames: Mapping[str, Array]) -> Array:
        value = frames[names[0]]
        for operation in chain:
            value = operation(value)
        return value

    used = [position for position in program if position in needed]
    chain, sources = [program[p][0] for p in used], [program[p][1] for p in used]
    is_a_chain = len(names) == 1 and sources == [[position] for position in [0, *used[:-1]]]
    return one_after_another if is_a_chain else forward


def _operation(node: Any, value_of: ValueOf, features: SparseFeatures | None) -> Operation:
    if type(node).__name__ == "Functional":
        forward, names = translate(node, value_of), [tensor.name for tensor in node.inputs]
        return lambda *arguments: forward(dict(zip(names, arguments, strict=True)))
    is_builtin = type(node).__module__.startswith("keras.")
    if not is_builtin or getattr(node, "compute_dtype", "float32") != "float32":
        raise Untranslatable
    match type(node).__name__:
        case "Dense" if not node.lora_enabled:
            return _lookup(node, features, value_of) if features else _dense(node, value_of)
        case "Activation":
            return _ACTIVATIONS[node.activation]
        case "LayerNormalization" if node.center and node.scale and _on_last_axis(node):
            return _layer_norm(node, value_of)
        case "BatchNormalization" if not (node.center or node.scale) and node.axis == -1:
            centre, spread = value_of(node.moving_mean), value_of(node.moving_variance)
            return lambda x: (x - centre) / np.sqrt(spread + node.epsilon)
        case "Clip":
            return lambda x: np.minimum(np.maximum(x, node.x_min), node.x_max)
        case "Permute":
            return lambda x: x.transpose(0, *node.dims)
        case "Rescaling":
            scale, offset = np.float32(node.scale), np.float32(node.offset)
            return lambda x: x * scale + offset
        case "Normalization" if node.input_mean is not None and not node.invert:
            mean, variance = map(keras.ops.convert_to_numpy, (node.mean, node.variance))
            deviation = np.maximum(np.sqrt(variance), keras.config.epsilon())
            return lambda x: (x - mean) / deviation
        case "OneHot" if node.axis == -1:
            categories = np.arange(node.num_classes, dtype=np.int32)
            return lambda x: (x[..., None] == categories).astype(np.float32)
        case "Cast" if node.dtype in ("float32", "int32"):
            return lambda x: x.astype(node.dtype)
        case "Reshape" | "Flatten" if _keeps_order(node):
            shape = (-1, *node.output.shape[1:])
            return lambda x: x.reshape(shape)
        case "Concatenate":
            return lambda *parts: np.concatenate(parts, node.axis)
        case "Reshape" if not isinstance(node, keras.Layer):
            return lambda x: x.reshape(node.newshape)
        case "Softmax" if node.axis == -1:
            return _softmax
        case "Sum" if isinstance(node.axis, list | tuple):
            return lambda x: np.add.reduce(x, tuple(node.axis), keepdims=node.keepdims)
        case "ZerosLike":
            return lambda x: np.zeros_like(x, node.dtype)
        case "Repeat":
            return lambda x: x.repeat(node.repeats, node.axis)
        case name if name in _ELEMENTWISE:
            return _ELEMENTWISE[name]
        case "Mean" if isinstance(node.axis, list | tuple):
            axes = tuple(node.axis)
            share = np.float32(1 / np.prod([node.input.shape[axis] or np.nan for axis in axes]))
            return lambda x: np.add.reduce(x, axes, keepdims=node.keepdims) * share
        case "ZeroPadding2D" if _keeps_order(node):
            return _zero_padding(node)
        case "Add" | "Subtract" | "Multiply" as name if _has_two_tensors_of_one_rank(node):
            return _OF_TWO_ARGUMENTS[name]
        case name if name in _OF_TWO_ARGUMENTS and not isinstance(node, keras.Layer):
            return _with_any_constant(_OF_TWO_ARGUMENTS[name], node)
    raise Untranslatable


def _with_any_constant(function: Operation, node: Any) -> Operation:
    """Fill in the second argument of an operation on float32, if that is a constant."""
    arguments, tensors = arguments_of(node), keras.tree.flatten(node.input)
    if len(arguments) != 2 or any(tensor.dtype != "float32" for tensor in tensors):
        raise Untranslatable
    if len(tensors) == 2:
        return function
    if arguments[0] is not tensors[0]:
        raise Untranslatable
    constant = arguments[1]
    if type(node).__name__ != "GetItem":
        if not isinstance(constant, int | float | np.ndarray):
            raise Untranslatable  # such as a weight, which would not follow the training
        constant = np.asarray(constant, np.float32)
    elif isinstance(constant, list):  # Keras reads it as a tuple
        constant = tuple(constant)
    return lambda x: function(x, constant)


def _zero_padding(layer: Any) -> Operation:
    (top, _), (left, _) = layer.padding
    shape = layer.output.shape[1:]

    def pad(x: Array) -> Array:
        padded = np.zeros((len(x), *shape), x.dtype)
        padded[:, top : top + x.shape[1], left : left + x.shape[2]] = x
        return padded

    return pad


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def _dense(layer: Any, value_of: ValueOf) -> Operation:
    kernel, activation = value_of(layer.kernel), _ACTIVATIONS[layer.activation]
    product = np.ndarray.dot if len(layer.input.shape) == 2 else np.matmul  # `dot` is quicker
    if not layer.use_bias:
        return lambda x: activation(product(x, kernel))
    bias = value_of(layer.bias)[None]  # so that a single row needs no broadcasting
    if layer.activation is not keras.activations.relu or len(layer.input.shape) > 2:
        return lambda x: activation(product(x, kernel) + bias)
    # The maximum with an array of the same shape is many times as quick as with a number.
    zeros = np.zeros((max(_MOST_ZEROS // layer.units, 1), layer.units), np.float32)
    row = zeros[:1]

    def dense(x: Array) -> Array:
        sums = x.dot(kernel)
        sums += bias
        return np.maximum(sums, zeros[: len(x)] if 1 < len(x) <= len(zeros) else row, out=sums)

    return dense


def _lookup(layer: Any, features: SparseFeatures, value_of: ValueOf) -> Operation:
    kernel, activation = value_of(layer.kernel), _ACTIVATIONS[layer.activation]
    bias = value_of(layer.bias) if layer.use_bias else _ZERO
    return lambda *values: activation(features.times(kernel, values, np) + bias)


def _layer_norm(layer: Any, value_of: ValueOf) -> Operation:
    gamma, beta, epsilon = value_of(layer.gamma), value_of(layer.beta), layer.epsilon
    # A product with this column is a mean, at a third of the cost of np.mean.
    average = np.full((len(gamma), 1), 1 / len(gamma), np.float32)

    def normalise(x: Array) -> Array:
        centred = x - x @ average
        return centred / np.sqrt((centred * centred) @ average + epsilon) * gamma + beta

    return normalise


def _on_last_axis(layer: Any) -> bool:
    last = ([-1], [len(layer.input.shape) - 1])
    return not layer.rms_scaling and np.ravel(layer.axis).tolist() in last


def _keeps_order(node: Any) -> bool:
    return isinstance(node, keras.Layer) and getattr(node, "data_format", "") != "channels_first"


def _has_two_tensors_of_one_rank(node: Any) -> bool:
    """Rule out constants, and unequal ranks, which Keras's layers broadcast unlike NumPy."""
    tensors = keras.tree.flatten(node.input)
    return len(tensors) == 2 and len(tensors[0].shape) == len(tensors[1].shape)
