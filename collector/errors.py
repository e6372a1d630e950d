"""The errors that reach users. Each message names the cause and the remedy."""

import difflib
from collections.abc import Iterable


class CollectorError(Exception):
    """Base of every error that the collector raises on purpose."""


class InputError(CollectorError, ValueError):
    """A wrong option, address, configuration, trace or run folder."""


class AddressInUseError(InputError):
    """Another service listens at the Unix socket that one was to listen at."""


class ServiceError(CollectorError):
    """The service could not start, could not be reached, or could not do what was asked."""


class NoServiceError(ServiceError):
    """Nothing listens at the address."""


class RefusedError(ServiceError):
    """The service ended the connection and said why, or is not to be trusted. No retry helps."""


class BusyError(ServiceError):
    """The service has no room for now."""


class ProtocolError(CollectorError):
    """The peer sent something that is not a valid packet."""


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """The remedy for a name that is not among `choices`."""
    known = sorted(choices)
    close = difflib.get_close_matches(wrong, known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
