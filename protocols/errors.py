"""Ways in which a command ends early, and the messages that go with them."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError


class UsageError(ValueError):
    """A mistake in what was asked for. The command line prints it as one line and exits with status 2."""


class Failure(RuntimeError):
    """Work that was properly asked for went wrong. The command line exits with status 1."""


class Diverged(Failure):
    """Training produced numbers that are not finite."""


class Stopped(BaseException):
    """A signal asked the process to stop, and the work so far has been saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def unknown(kind: str, name: str, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with the likeliest spelling."""
    options = sorted(known)
    spellings = {option.lower(): option for option in options}
    close = get_close_matches(name.lower(), spellings, n=1)
    hint = f"did you mean '{spellings[close[0]]}'?" if close else f"choose from: {', '.join(options)}"
    return UsageError(f"unknown {kind} '{name}'; {hint}")


def first_problem(error: ValidationError, prefix: str = "") -> str:
    """One line out of pydantic's report."""
    problem = error.errors()[0]
    place = ".".join(str(part) for part in problem["loc"] if isinstance(part, str))
    message = problem["msg"].removeprefix("Value error, ")
    if not place:
        return message
    given = "" if problem["type"] == "missing" else f" = {problem['input']!r}"
    return f"{prefix}{place}{given}: {message}"
