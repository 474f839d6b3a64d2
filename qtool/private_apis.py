"""Every use of a private API of TensorFlow or Keras."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_importing_tensorflow() -> Iterator[None]:
    """On JAX, Keras would spend seconds on importing TensorFlow to see if a shape is one of its."""
    from keras.src.utils.module_utils import tensorflow

    known = tensorflow._available
    if "tensorflow" not in sys.modules:
        tensorflow._available = False
    try:
        yield
    finally:
        tensorflow._available = known
