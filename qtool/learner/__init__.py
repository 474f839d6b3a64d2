"""The Keras side of a run: the model, its compiled update, and acting on its weights.

These modules import Keras, so import them only after `qtool.backend.start_keras`.
"""
