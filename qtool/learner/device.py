"""The processor that the backend computes on. Both take a GPU by themselves if they find one."""

import keras


def gpu_name() -> str | None:
    """None on a CPU."""
    if keras.backend.backend() == "jax":
        import jax

        device = jax.devices()[0]
        return None if device.platform == "cpu" else device.device_kind
    import tensorflow as tf

    gpus = tf.config.get_visible_devices("GPU")
    details = tf.config.experimental.get_device_details(gpus[0]) if gpus else None
    return None if details is None else details.get("device_name", "GPU")
