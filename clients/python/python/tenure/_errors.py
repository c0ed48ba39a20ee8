"""One exception for each kind of error."""

from __future__ import annotations

from ._records import Blocker, Shortage

_BY_KIND: dict[str, type[Error]] = {}


class Error(Exception):
    """Why a call failed. Its class is for programs, and its message for people."""

    kind: str = "unknown"
    """A stable name, fit for a metric's label."""
    retryable: bool = False
    """Whether the call took no effect, and may succeed if it is made again."""
    blocker: Blocker | None = None
    """The holder or waiter in the way of a failed acquire."""

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind = kind
            _BY_KIND[kind] = cls


class NotAcquired(Error):
    """Others were in the way throughout the wait."""


class TimedOut(NotAcquired, TimeoutError, kind="timed_out"):
    """The lock was not free within the wait."""


class CapacityFull(NotAcquired, kind="capacity_full"):
    """The semaphore had no room within the wait, or can never have."""


class TenantQuota(NotAcquired, kind="tenant_quota"):
    """The tenant was at its quota throughout the wait, or asked for more than its quota."""


class OutOfStock(Error, kind="out_of_stock"):
    """There is less of an item than was asked for."""

    shortage: Shortage | None = None
    """The item, and what is left of it."""


class Expired(Error, kind="expired"):
    """The reservation ran out, and its stock went back."""


class Cancelled(Error, kind="cancelled"):
    """The reservation was cancelled, and its stock went back."""


class AlreadyConfirmed(Error, kind="already_confirmed"):
    """The reservation was confirmed, so it cannot be cancelled or extended."""


class NotFound(Error, LookupError, kind="not_found"):
    """There is no such item or reservation."""


class Deadlock(Error, kind="deadlock"):
    """Waiting would have closed a cycle."""


class Lost(Error, kind="lost"):
    """The client can no longer be sure that it holds."""


class NotHeld(Error, kind="not_held"):
    """The claim has ended."""


class Unavailable(Error, kind="unavailable"):
    """The provider could not be reached, or has no quorum. Nothing took effect."""


class OutcomeUnknown(Error, kind="outcome_unknown"):
    """The request may or may not have taken effect. Retry it under the same id."""


class Invalid(Error, ValueError, kind="invalid"):
    """The input is wrong. Nothing changed."""


class Unsupported(Error, kind="unsupported"):
    """This provider cannot do that."""


class Denied(Error, kind="denied"):
    """The caller may not do that."""


class Overloaded(Error, kind="overloaded"):
    """A limit on queues or load was reached. Nothing changed."""


def error_of(
    kind: str, message: str, retryable: bool, blocker: Blocker | None, shortage: Shortage | None
) -> Error:
    """The exception for an error of the Rust client's."""
    error = _BY_KIND.get(kind, Error)(message)
    error.kind, error.retryable, error.blocker = kind, retryable, blocker
    if isinstance(error, OutOfStock):
        error.shortage = shortage
    return error
