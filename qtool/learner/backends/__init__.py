"""All that differs between the backends: a driver for each, and what makes each fast."""

from qtool.backend import choose_backend
from qtool.learner.backends.driver import Driver


def driver_class() -> type[Driver]:
    """Import the driver of the backend that Keras runs on."""
    match choose_backend(None):
        case "jax":
            from qtool.learner.backends.jax_driver import JaxDriver

            return JaxDriver
        case "tensorflow":
            from qtool.learner.backends.tensorflow_driver import TensorFlowDriver

            return TensorFlowDriver
        case "torch":
            from qtool.learner.backends.torch_driver import TorchDriver

            return TorchDriver
