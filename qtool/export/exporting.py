"""Export a checkpoint as ONNX, and verify that the file gives the same Q-values."""

from pathlib import Path
from typing import Any

import numpy as np

from qtool.backend import choose_backend, prepare_for_keras, start_keras
from qtool.errors import InputError, warn
from qtool.extras import require_packages
from qtool.plugin import Array, Leaf
from qtool.runs import checkpoint
from qtool.runs.atomic import check_can_write, replacing
from qtool.runs.loading import Consent, import_own_layers, load_model

_ROWS = 16
_TOLERANCE = 1e-3
"""Relative to the largest Q-value. Rounding errors are far smaller, conversion bugs far larger."""


def export_checkpoint(
    path: Path, out: Path, *, policy: bool, consent: Consent, moved: dict[str, Any]
) -> dict[str, Any]:
    """Write the file. Return its inputs, its outputs, and its largest difference from Keras."""
    description = checkpoint.read_description(path)
    check_can_write("-o", out, ".onnx")
    needed = "tf2onnx", "onnx", "onnxruntime", "tensorflow"
    require_packages("`qtool export`", {name: name for name in needed})
    prepare_for_keras(backend := choose_backend("tensorflow"))  # tf2onnx reads no other
    import_own_layers(path, description.recipe, consent, moved)
    start_keras(backend)
    from qtool.export import conversion

    rng, leaves, memory = np.random.default_rng(0), description.spaces.leaves, description.memory
    frames = {leaf.name: _samples(leaf, description.history, rng) for leaf in leaves}
    frames |= {leaf.name: _samples(leaf, 1, rng) for leaf in (memory.leaves if memory else ())}
    q_function = conversion.in_float32(load_model(path), list(frames))
    expected = list(map(np.array, q_function(*frames.values())))
    try:
        onnx = conversion.wrap(conversion.to_onnx(q_function, frames), description, policy=policy)
        found = conversion.network_outputs(onnx, frames, description.spaces.actions.count)
        differences = [float(np.abs(a - b).max()) for a, b in zip(found, expected, strict=True)]
        for name, off, right in zip(
            ("Q-values", "hidden state"), differences, expected, strict=False
        ):
            if not off <= _TOLERANCE * max(np.abs(right).max(), 1e-3):
                raise ValueError(f"its {name} would be off by up to {off:.3g}")
    except Exception as error:  # neither library has a base class for its errors
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"{path} cannot be converted to ONNX: {reason}. "
            "Build the network from operations that tf2onnx and onnxruntime support."
        ) from error
    with replacing(out) as partial:
        partial.write_bytes(onnx.SerializeToString())
    if description.preprocessing:
        warn(
            f"{out} has only the network. A program that uses it must repeat the recipe's "
            f"preprocessing: {'; '.join(description.preprocessing)}."
        )
    return {
        "inputs": list(map(conversion.describe, onnx.graph.input)),
        "outputs": list(map(conversion.describe, onnx.graph.output)),
        "difference": differences[0],
    }


def _samples(leaf: Leaf, history: int, rng: np.random.Generator) -> Array:
    """Draw a batch of random observations within a leaf's bounds."""
    low, high = leaf.bounds
    low = np.where(np.isfinite(low), low, np.minimum(high, 1) - 2)
    high = np.where(np.isfinite(high), high, np.maximum(low, -1) + 2)
    rows = (_ROWS, history) if history > 1 else (_ROWS,)
    if leaf.dtype == "float32":
        values: Array = rng.uniform(low, high, (*rows, low.size))
    else:
        values = rng.integers(low.astype(int), high.astype(int), (*rows, low.size), endpoint=True)
    return values.reshape(*rows, *leaf.shape).astype(leaf.dtype)
