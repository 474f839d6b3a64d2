"""The built-in plugins. They use the public API alone, and import Keras only when they build."""
