"""The recurrent layer of a network with memory.

The cell is made of built-in layers, so that a checkpoint opens without qtool. Unlike in Keras's
own cells, the product with its inputs is a separate layer, which an unroll computes for all steps
at once.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import layers, ops

from qtool.errors import InputError
from qtool.experience.recurrence import MemoryInputs
from qtool.learner.encoder import Inputs, as_rows, one_hot
from qtool.learner.lookup import with_lookups
from qtool.plugin import Array, Tensor
from qtool.plugin.base import NoiseInput
from qtool.recipe.tables import NetworkTable


@dataclass(frozen=True)
class Cell:
    """The symbolic tensors of one step of the recurrent layer."""

    gate_inputs: Tensor
    """What the body's features, the previous action and the previous reward add to the gates."""
    state: Tensor
    next_state: Tensor
    output: Tensor
    """What the agent's head gets: a dense layer on the next state."""


def add_memory(
    features: Tensor,
    inputs: Inputs,
    memory: MemoryInputs,
    settings: NetworkTable,
    *,
    sequence_steps: int,
    rng: np.random.Generator,
) -> Cell:
    """Put a GRU or an LSTM, and a dense layer, after the body's features."""
    parts, units, is_lstm = [features], settings.memory_units, settings.memory == "lstm"
    if action := memory.previous_action:
        parts.append(as_rows(one_hot(inputs[action.name], action)))
    if memory.previous_reward:  # its sign tells as much whatever the rewards' units
        reward = layers.Reshape((1,))(inputs[memory.previous_reward.name])
        sign = ops.sign(reward)
        size = ops.log(layers.Rescaling(1.0, 1.0)(ops.abs(reward)))  # ONNX has no log1p
        parts += [sign, ops.multiply(sign, size)]
    joined = layers.Concatenate()(parts) if len(parts) > 1 else features
    # The bias of the gate that keeps the state. Some units begin by keeping it for a whole
    # sequence, so that a gradient reaches that far (Tallec and Ollivier 2018). Others begin by
    # replacing it, without which the order of the latest steps takes far longer to learn.
    keeping = math.log(sequence_steps) * rng.uniform(-1, 1, units)
    zeros = np.zeros(units)
    biases = [-keeping, keeping, zeros, zeros] if is_lstm else [keeping, zeros, zeros]
    kernel = np.hstack([_glorot(joined.shape[1], units, rng) for _ in biases])
    gate_inputs = _dense(joined, kernel, np.concatenate(biases))
    orthogonal = np.hstack([np.linalg.qr(rng.normal(size=(units, units)))[0] for _ in biases])
    state = inputs[memory.hidden_state.name]
    next_state = (_lstm if is_lstm else _gru)(gate_inputs, state, orthogonal)
    output = next_state[:, :units] if is_lstm else next_state
    # Without a layer between them, a head that needs large outputs saturates a small cell.
    output = layers.Activation("relu")(_dense(output, _glorot(units, units, rng), zeros))
    return Cell(gate_inputs, state, next_state, output)


def _gru(gate_inputs: Tensor, state: Tensor, kernel: Array) -> Tensor:
    """Compute what `keras.layers.GRUCell` does. The gates are update, reset and candidate."""
    units, recurrent = state.shape[1], _dense(state, kernel)
    gates = _sigmoid(ops.add(gate_inputs[:, : 2 * units], recurrent[:, : 2 * units]))
    remembered = ops.multiply(gates[:, units:], recurrent[:, 2 * units :])
    candidate = _tanh(ops.add(gate_inputs[:, 2 * units :], remembered))
    return ops.add(candidate, ops.multiply(gates[:, :units], ops.subtract(state, candidate)))


def _lstm(gate_inputs: Tensor, state: Tensor, kernel: Array) -> Tensor:
    """Compute what `keras.layers.LSTMCell` does. The state is its output h, then its cell c."""
    units = state.shape[1] // 2
    sums = ops.add(gate_inputs, _dense(state[:, :units], kernel))
    write, keep, candidate, show = (sums[:, i * units : (i + 1) * units] for i in range(4))
    kept = ops.multiply(_sigmoid(keep), state[:, units:])
    cell = ops.add(kept, ops.multiply(_sigmoid(write), _tanh(candidate)))
    return layers.Concatenate()([ops.multiply(_sigmoid(show), _tanh(cell)), cell])


def _sigmoid(tensor: Tensor) -> Tensor:
    return layers.Activation("sigmoid")(tensor)


def _tanh(tensor: Tensor) -> Tensor:
    return layers.Activation("tanh")(tensor)


def _glorot(inputs: int, units: int, rng: np.random.Generator) -> Array:
    limit = math.sqrt(6 / (inputs + units))
    return rng.uniform(-limit, limit, (inputs, units))


def _dense(inputs: Tensor, kernel: Array, bias: Array | None = None) -> Tensor:
    layer = layers.Dense(kernel.shape[1], use_bias=bias is not None, kernel_initializer="zeros")
    outputs = layer(inputs)
    layer.set_weights([kernel] if bias is None else [kernel, bias])
    return outputs


@dataclass(frozen=True)
class Stages:
    """A network with memory, cut into three models on the same layers."""

    memory: MemoryInputs
    body: keras.Model
    """Maps all inputs but the hidden state, and `body_noise`, to the gate inputs."""
    cell: keras.Model
    """Maps the gate inputs and the hidden state to the next hidden state."""
    head: keras.Model
    """Maps the next hidden state and `head_noise` to the agent's outputs."""
    body_noise: list[NoiseInput]
    head_noise: list[NoiseInput]


def cut_into_stages(
    memory: MemoryInputs,
    cell: Cell,
    inputs: Inputs,
    outputs: Mapping[str, Tensor],
    noise: tuple[list[NoiseInput], list[NoiseInput]],
) -> Stages:
    of_the_body, of_the_head = ({n.tensor.name: n.tensor for n in own} for own in noise)
    seen = {name: tensor for name, tensor in inputs.items() if tensor is not cell.state}
    every = [*inputs.values(), *of_the_body.values(), *of_the_head.values()]
    return Stages(
        memory,
        with_lookups(keras.Model(seen | of_the_body, cell.gate_inputs)),
        _after(cell.gate_inputs, [cell.state], cell.next_state, every),
        _after(cell.next_state, [*of_the_head.values()], dict(outputs), every),
        *noise,
    )


def _after(cut: Tensor, others: list[Tensor], made: Any, inputs: list[Tensor]) -> keras.Model:
    """Make a model from a tensor inside a graph, and from some of its inputs, to later tensors.

    `keras.Model([cut], made)` would corrupt the whole, and in Keras 3.13 `keras.Function`
    cannot begin inside a graph. So the graph is cloned, with a new input in the tensor's place.
    """
    layers.Identity()(start := keras.Input(cut.shape[1:], dtype=cut.dtype))  # it must be in use

    def call(operation: Any, *arguments: Any, **keywords: Any) -> Any:
        is_cut = keras.Operation.output.fget(operation) is cut
        return start if is_cut else operation(*arguments, **keywords)

    whole = keras.Model(every := [start, *inputs], made)
    clone = keras.models.clone_model(whole, every, lambda same: same, call)
    with suppress(ValueError):  # Keras 3.13 raises none, and lists the missing inputs instead
        part = keras.Model([start, *others], clone.output)
        used = [each.output for each in part.operations if isinstance(each, layers.InputLayer)]
        if {*map(id, used)} <= {*map(id, part.inputs)}:
            return part
    raise InputError(
        "With network.memory, the network's `output` and the agent's `head` may use only the "
        "features that they are given, and no tensor from before the recurrent layer. Remove "
        "that connection, or use env.history instead."
    )
