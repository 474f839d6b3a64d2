"""The Keras side of a run: the model, its compiled gradient update, and its forward pass.

These modules import Keras, so import them only after `qtool.backend.start_keras`.
"""
