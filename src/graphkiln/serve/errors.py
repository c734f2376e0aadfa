"""The refusals that only a server makes, and the status that each error has in the protocols."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from graphkiln.errors import GraphkilnError, InputError, ModelError, UnsupportedError

log = logging.getLogger(__name__)


class NotFoundError(GraphkilnError):
    """A request names a model, version, region or path that the server does not have."""


class SignatureError(InputError):
    """A request names a signature that the model does not have."""


class UnavailableError(GraphkilnError):
    """The request is sound, and may succeed later or on another server."""


class DeadlineError(GraphkilnError):
    """A request waited for longer than it may."""


class TooLargeError(GraphkilnError):
    """A request is past a size limit."""

    @classmethod
    def of(cls, what: str, limit: int) -> "TooLargeError":
        return cls(f"{what} is larger than the limit of {limit:,} bytes, which --max-request-bytes sets.")


class UnauthenticatedError(GraphkilnError):
    """A request lacks the server's token."""


class WrongMethodError(GraphkilnError):
    """A path was asked for with an HTTP method that it does not take."""


class Refusal(NamedTuple):
    http_status: int
    grpc_code: str
    message: str


_STATUSES: dict[type[Exception], tuple[int, str]] = {
    SignatureError: (400, "FAILED_PRECONDITION"),
    InputError: (400, "INVALID_ARGUMENT"),
    UnauthenticatedError: (401, "UNAUTHENTICATED"),
    NotFoundError: (404, "NOT_FOUND"),
    WrongMethodError: (405, "UNIMPLEMENTED"),
    TooLargeError: (413, "RESOURCE_EXHAUSTED"),
    UnsupportedError: (501, "UNIMPLEMENTED"),
    UnavailableError: (503, "UNAVAILABLE"),
    DeadlineError: (504, "DEADLINE_EXCEEDED"),
}
_MESSAGE_END = 400  # A message may quote a name of any length from the request, and gRPC sends it as a header.


def refusal(error: Exception) -> Refusal:
    """What a client is told of an error. Of one that no user caused, only the log has the details."""
    if not isinstance(error, GraphkilnError):
        log.error("Failed to answer a request.", exc_info=error)
        return Refusal(500, "INTERNAL", "Internal error. The server's log has the details.")
    message = printable(str(error))
    if len(message) > 2 * _MESSAGE_END:
        message = f"{message[:_MESSAGE_END]}...{message[-_MESSAGE_END:]}"
    return Refusal(*_statuses(error), message)


def status_code(error: Exception) -> str:
    return _statuses(error)[1]


def _statuses(error: Exception) -> tuple[int, str]:
    return next((statuses for kind, statuses in _STATUSES.items() if isinstance(error, kind)), (500, "INTERNAL"))


def printable(text: str) -> str:
    """`text` as valid Unicode, which a file name or a string from JSON need not be."""
    return text.encode(errors="backslashreplace").decode()


@contextmanager
def blame(subject: str) -> Iterator[None]:
    """Say which model an error is about."""
    try:
        yield
    except GraphkilnError as error:
        raise type(error)(f"Cannot serve {subject}. {error}") from None
    except OSError as error:
        raise ModelError(f"Cannot serve {subject}. {error.filename}: {error.strerror}.") from None
