"""Saving and restoring an update's variables by name, independently of how they are packed.

The state maps a group to its named arrays. The groups "weights", "target", "average" and one for
each optimizer slot, such as "optimizer.momentum", hold weights with names like "Dense.0/kernel".
"optimizer" holds the optimizer's other variables, and "seeds" the state of the noise generator.
"""

import re
from collections import Counter
from itertools import product
from typing import Any

import keras
import numpy as np

from qtool.errors import InputError
from qtool.experience.records import Array, State
from qtool.learner.model import layers_in
from qtool.learner.packing import can_be_packed, unflatten
from qtool.learner.update import Update, builtin_name

Key = tuple[str, str]
"""A group and a name."""

# What format 1 did, which must never change: it packed the weights up to this size, for these
# optimizers, and stored their slots in this order. Slots in one string alternate weight by weight.
_FORMAT_1_MAX_SIZE = 2**14
_FORMAT_1_SLOTS = {
    **dict.fromkeys(["Adam", "AdamW", "Nadam"], ("momentum velocity", "velocity_hat")),
    **dict.fromkeys(["Lion", "SGD"], ("momentum",)),
    "Adadelta": ("accumulated_grad accumulated_delta_var",),
    "Adagrad": ("accumulator",),
    "Adamax": ("momentum norm",),
    "Ftrl": ("accumulator linear",),
    "RMSprop": ("velocity", "momentum", "average_gradient"),
}


class RecordsSlots(keras.optimizers.Optimizer):  # type: ignore[misc]
    """An optimizer base class that marks each slot variable with its name and its weight."""

    def add_variable_from_reference(
        self, reference_variable: Any, name: str | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        slot = super().add_variable_from_reference(reference_variable, name, *args, **kwargs)
        slot.qtool_slot = name or "slot", reference_variable
        return slot


def get_state(update: Update) -> State:
    state: State = {}
    for (group, name), array in _read(update)[1].items():
        state.setdefault(group, {})[name] = array
    return state


def set_state(update: Update, state: State) -> None:
    values, arrays = _read(update)
    if "variables" in state:
        saved = _read_format_1(update, state, arrays)
    else:
        saved = {(group, name): a for group in state for name, a in state[group].items()}
    for key in arrays | saved:
        then, now = (f"of shape {a[key].shape}" if key in a else "absent" for a in (saved, arrays))
        if then != now:
            raise _mismatch(f": `{key[1]}` ({key[0]}) was {then} and is {now}")
        arrays[key][...] = saved[key]
    for variable in update.variables:
        variable.assign(values[id(variable)])


def _read(update: Update) -> tuple[dict[int, Array], dict[Key, Array]]:
    """Return a copy of each variable's value by the variable's id, and views of those by key."""
    flat, names = update.flat, _weight_names(update)
    values = {id(variable): np.array(variable.numpy()) for variable in update.variables}
    arrays: dict[Key, Array] = {}

    def add(group: str, weight: Any, stored_in: Any) -> None:
        arrays[group, names[id(weight)]] = flat.part(weight, values[id(stored_in)], np)

    for weight in update.weights:
        add("weights", weight, flat.storage_of(weight))
    for group, copy in (("target", update.target), ("average", update.average)):
        for weight in copy.weights:
            add(group, weight, copy.of(flat.storage_of(weight)))
    seen: Counter[object] = Counter()
    for variable in update.optimizer.variables:
        slot, reference = getattr(variable, "qtool_slot", ("", None))
        if weights := [w for w in update.trainable if flat.storage_of(w) is reference]:
            group = f"optimizer.{_stable_name(slot, id(reference), seen)}"
            for weight in weights:
                add(group, weight, variable)
        else:
            arrays["optimizer", _stable_name(variable.name, None, seen)] = values[id(variable)]
    if update.noise_seeds:
        arrays["seeds", "noise"] = values[id(update.noise_seeds.state)]
    return values, arrays


def _weight_names(update: Update) -> dict[int, str]:
    """Name each weight, by its id, after its innermost layer's class and number in that class."""
    layers = [*update.layers, *layers_in(update.layers)]
    layers.sort(key=lambda layer: -len(layers_in([layer])))  # so that the innermost comes last
    owners = {id(variable): layer for layer in layers for variable in layer.variables}
    numbers: dict[str, dict[int, int]] = {}
    seen: Counter[object] = Counter()
    names = {}
    for weight in update.weights:
        layer = owners[id(weight)]
        of_its_class = numbers.setdefault(type(layer).__name__, {})
        prefix = f"{type(layer).__name__}.{of_its_class.setdefault(id(layer), len(of_its_class))}"
        names[id(weight)] = f"{prefix}/{_stable_name(weight.name, prefix, seen)}"
    return names


def _stable_name(name: str, owner: object, seen: Counter[object]) -> str:
    """Drop a name's digits, which may come from a per-process counter, and number any repeats."""
    name = re.sub(r"_?\d+", "", name)
    seen[owner, name] += 1
    return f"{name}.{seen[owner, name] - 1}".removesuffix(".0")


def _read_format_1(update: Update, state: State, arrays: dict[Key, Array]) -> dict[Key, Array]:
    """Name the arrays of format 1: a list, in which each group's small weights were one vector."""
    keys, small = list(arrays), {}
    if slots := _FORMAT_1_SLOTS.get(builtin_name(update.optimizer)):
        names = _weight_names(update)
        trainable = {names[id(weight)]: weight for weight in update.trainable}
        small = {n: w.shape for n, w in trainable.items() if can_be_packed(w, _FORMAT_1_MAX_SIZE)}
        last = [("optimizer", "iteration"), ("optimizer", "learning_rate")]
        last += [(f"optimizer.{s}", n) for some in slots for n in trainable for s in some.split()]
        last += [("optimizer", "variable"), ("seeds", "noise")]  # the first is Nadam's
        keys = [key for key in keys if key not in last] + [key for key in last if key in arrays]
    # The list's items in order. The name "" stands for a group's vector.
    stored = dict.fromkeys((group, "" if name in small else name) for group, name in keys)
    vector_shape = [sum(arrays["weights", name].size for name in small)]
    shapes = [arrays[key].shape if key[1] else vector_shape for key in stored]
    if list(map(list, [*shapes, *small.values()])) != state["shapes"]:
        raise _mismatch("")
    saved: dict[Key, Array] = {}
    for (group, name), array in zip(stored, state["variables"], strict=True):
        parts = [array] if name else unflatten(array, small.values(), np)
        saved.update(zip(product([group], [name] if name else small), parts, strict=True))
    return {key: saved[key] for key in arrays}


def _mismatch(detail: str) -> InputError:
    return InputError(
        f"The network or the optimizer has other weights than when the run was saved{detail}. "
        "Put its code back as it was, or begin a new run."
    )
