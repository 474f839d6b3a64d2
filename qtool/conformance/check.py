"""One conformance check, and the assertions that checks are written with."""

import warnings
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import numpy as np

from qtool.errors import MissingPackage, QtoolWarning, describe_error


class Check:
    """One thing that a plugin, or its package, must get right."""

    def __init__(self, subject: str, name: str, test: Callable[[], None]) -> None:
        self.subject = subject
        self.name = name
        self._test = test

    def __str__(self) -> str:
        return f"{self.subject}: {self.name}"

    def run(self) -> None:
        """Run the check. It raises `AssertionError` with the fault and its fix, or `SkipTest`."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", QtoolWarning)  # they are about the kit's own recipes
            try:
                self._test()
            except (Failure, SkipTest):
                raise
            except MissingPackage as error:
                raise SkipTest(str(error)) from error
            except (Exception, SystemExit) as error:
                raise Failure(describe_error(error)) from error


class Failure(AssertionError):
    pass


def expect(condition: object, fault: str, fix: str) -> None:
    if not condition:
        raise Failure(f"{fault}.\nFix: {fix}.")


def expect_array(value: Any, name: str, shape: tuple[int, ...], kind: str) -> None:
    """Expect a finite array of this shape. `kind` is "bool", "int", "float" or a dtype's name."""
    letters = {"bool": "b", "int": "iu", "float": "f"}.get(kind, "")
    is_array = isinstance(value, np.ndarray)
    fits = is_array and (value.dtype.kind in letters or value.dtype.name == kind)
    given = f"{value.dtype} of shape {value.shape}" if is_array else f"a {type(value).__name__}"
    expect(
        fits and value.shape == shape,
        f"{name} is {given}",
        f"Give a NumPy array of {kind}, of shape {shape}",
    )
    expect(np.isfinite(value).all(), f"{name} is not finite", "Look for a division by zero")


def are_equal(first: Any, second: Any) -> bool:
    """Compare nested lists and dicts of arrays."""
    try:
        np.testing.assert_equal(first, second)
    except AssertionError:
        return False
    return True
