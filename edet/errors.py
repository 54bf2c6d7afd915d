"""Errors that the user can act on. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class EdetError(Exception):
    """Bad input or a failed run, with a message that names the cause."""


class StoppedError(EdetError):
    """The user or a scheduler asked training to stop."""


class MissingDataError(EdetError):
    """Files of a data set are not where they should be."""

    def __init__(self, spec: str, what: str, advice: str = "") -> None:
        super().__init__(spec, what, advice)
        self.what = what

    def __str__(self) -> str:
        return "{}: {}. {}".format(*self.args).strip()


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence naming the choice nearest to a mistyped `word`, or all of them if none is near."""
    options = sorted(choices)
    nearest = get_close_matches(word, options, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(options)}."
