"""A `kind` that is the user's own `file.py:Name`."""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import create_model

from qtool.errors import InputError
from qtool.plugin.base import Tensor
from qtool.plugin.network import Network
from qtool.plugin.options import Options
from qtool.plugin.references import import_reference
from qtool.plugin.registry import CONTRACTS


def load_own(reference: str, category: str | None) -> tuple[Any, type[Options]]:
    """The plugin, or the optimizer's class, and its options."""
    found = import_reference(reference)
    if category is None:
        if "BaseOptimizer" not in [base.__name__ for base in getattr(found, "__mro__", ())]:
            raise InputError("It must name a subclass of `keras.optimizers.Optimizer`.")
        return found, _options_of(found, without=("learning_rate", "name"))
    contract = CONTRACTS[category]
    if contract is Network and inspect.isfunction(found):
        found = _as_a_network(found)
    if not (isinstance(found, type) and issubclass(found, contract)):
        raise InputError(
            f"It must name a subclass of `qtool.plugin.{contract.__name__}`"
            + {
                "networks": ", or a function from a Keras tensor to features.",
                "environments": ". A Gymnasium environment is named by env.id instead.",
            }.get(category, ".")
        )
    if missing := sorted(getattr(found, "__abstractmethods__", ())):
        raise InputError(f"`{found.__name__}` must define {' and '.join(missing)}.")
    options = found.Options or Options
    if not (isinstance(options, type) and issubclass(options, Options)):
        raise InputError("Its `Options` must be a subclass of `qtool.plugin.Options`.")
    return found, options


def _as_a_network(build: Callable[..., Tensor]) -> type[Network]:
    first, *_ = [*inspect.signature(build).parameters, None]
    if first is None:
        raise InputError("The function must take a Keras tensor, and return features made of it.")

    class FromFunction(Network):
        Options = _options_of(build, without=(first,))

        def picture(self, image: Tensor) -> Tensor:
            is_alone = len(self.setup.spaces.leaves) == 1
            return image if is_alone else super().picture(image)

        def body(self, encoded: Tensor) -> Tensor:
            return build(encoded, **dict(self.options))

    return FromFunction


def _options_of(function: Callable[..., Any], *, without: tuple[str, ...]) -> type[Options]:
    """A key for each named parameter."""
    fields: dict[str, Any] = {
        name: (_type_of(p.default), ... if p.default is p.empty else p.default)
        for name, p in inspect.signature(function).parameters.items()
        if name not in without and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    return create_model("OwnOptions", __base__=Options, **fields)


def _type_of(default: Any) -> Any:
    return type(default) if type(default) in (bool, float, str) else Any
