"""The errors and warnings that qtool explains, and suggestions for misspelt names."""

import warnings
from collections.abc import Iterable
from difflib import get_close_matches


class QtoolError(Exception):
    """A failure whose message gives the cause and the fix."""


class InputError(QtoolError):
    """A recipe, flag or file is wrong. The command line exits with status 2."""


class MissingPackage(InputError):
    """An optional package is needed."""


class RunError(QtoolError):
    """A run that had started cannot go on. The command line exits with status 1."""


class Diverged(RunError):
    """The loss or a weight is not finite, so the weights are not worth saving."""


class QtoolWarning(UserWarning):
    """Something that the user should know, and that does not stop the work."""


def warn(message: str) -> None:
    """Issue a `QtoolWarning`, which the command line shows as one line."""
    warnings.warn(message, QtoolWarning, stacklevel=2)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` is most likely a misspelling of."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.lower()[:100], by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Write a sentence that offers the nearest choice, or else all of them."""
    names = sorted(choices)
    if match := nearest(word, names):
        return f"Did you mean `{match}`?"
    return f"Choose from: {', '.join(names)}."
