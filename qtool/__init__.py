"""Deep Q-learning from a TOML recipe, on Keras 3.

Importing qtool imports no Keras, sets no seed and chooses no backend. Plugins import from
`qtool.plugin`. Every other module is private.
"""

from importlib.metadata import version as _version

from qtool.api import load, resume, train
from qtool.errors import InputError, QtoolError, QtoolWarning, RunError
from qtool.runs.result import Run
from qtool.runs.trained import TrainedAgent

__version__ = _version("qtool")

__all__ = [
    "InputError",
    "QtoolError",
    "QtoolWarning",
    "Run",
    "RunError",
    "TrainedAgent",
    "load",
    "resume",
    "train",
]
