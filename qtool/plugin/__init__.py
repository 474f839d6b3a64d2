"""Everything that a plugin imports. None of it imports Keras."""

from qtool.errors import InputError, QtoolWarning, RunError, suggest, warn
from qtool.experience.actions import Actions, greedy_actions, random_actions
from qtool.experience.episodes import VectorInfos
from qtool.experience.records import (
    Array,
    Batch,
    Episode,
    Evaluation,
    Observations,
    Progress,
    State,
    Steps,
    View,
)
from qtool.experience.ring import Ring
from qtool.experience.spaces import Leaf, Spaces
from qtool.extras import require_packages
from qtool.plugin.agent import Agent, Loss, NetworkCall, OutputLayer
from qtool.plugin.base import Metric, Plan, QFunction, Setup, Tensor
from qtool.plugin.callback import Callback, RunContext
from qtool.plugin.environment import Environment, EnvironmentSetup, OtherKind
from qtool.plugin.exploration import EpsilonGreedy, Exploration
from qtool.plugin.hooks import API_VERSION, hookimpl
from qtool.plugin.network import Network
from qtool.plugin.options import Count, Fraction, Options, StepCount, as_written
from qtool.plugin.references import FilePath, Reference, import_reference
from qtool.plugin.replay import Replay
from qtool.plugin.schedule import FractionSchedule, Schedule
from qtool.plugin.shell import Shell

__all__ = [
    "API_VERSION",
    "Actions",
    "Agent",
    "Array",
    "Batch",
    "Callback",
    "Count",
    "Environment",
    "EnvironmentSetup",
    "Episode",
    "EpsilonGreedy",
    "Evaluation",
    "Exploration",
    "FilePath",
    "Fraction",
    "FractionSchedule",
    "InputError",
    "Leaf",
    "Loss",
    "Metric",
    "Network",
    "NetworkCall",
    "Observations",
    "Options",
    "OtherKind",
    "OutputLayer",
    "Plan",
    "Progress",
    "QFunction",
    "QtoolWarning",
    "Reference",
    "Replay",
    "Ring",
    "RunContext",
    "RunError",
    "Schedule",
    "Setup",
    "Shell",
    "Spaces",
    "State",
    "StepCount",
    "Steps",
    "Tensor",
    "VectorInfos",
    "View",
    "as_written",
    "greedy_actions",
    "hookimpl",
    "import_reference",
    "random_actions",
    "require_packages",
    "suggest",
    "warn",
]
