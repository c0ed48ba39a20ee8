"""Held locks and permits, and the bodies that run under them."""

from __future__ import annotations

import asyncio
import logging
import sys
import threading
import warnings
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, cast

from . import _native
from ._arguments import Seconds
from ._calls import Asynchronous, Blocking, operation, wait_for
from ._errors import Error, Lost, NotHeld
from ._loop import Pending, finish
from ._native import Call
from ._records import Mode
from ._scope import Scope

if TYPE_CHECKING:
    from typing_extensions import Self

_LOG = logging.getLogger("tenure")
# The body was protected to its end, so a release that fails takes nothing from its result.
_UNCONFIRMED = "the release after a finished body was not confirmed: %s"


class Held:
    """What guards and permits have in common."""

    def __init__(
        self, hold: _native.Hold, client: object, owner: _native.Owner | None, cancels: bool
    ) -> None:
        self._hold, self._owner, self._cancels = hold, owner, cancels
        # The exit closes only clients that are still referred to.
        self._client = client
        self._scope: Scope | None = None

    def is_held(self) -> bool:
        """Whether it is sure to hold now. It reads the clock, so it is right after a pause."""
        return self._hold.is_held()

    def verify(self) -> None:
        """Raises `Lost` if it is lost, and `NotHeld` if it was released."""
        if not self._hold.is_held():
            raise self._hold.loss() or NotHeld("the claim has been released")

    def time_left(self) -> float:
        """The seconds until it is lost, unless it is renewed or extended first. Then 0."""
        return self._hold.time_left()

    def deadline(self) -> float:
        """That moment, in seconds on Linux's `CLOCK_BOOTTIME`. 0 once it no longer holds."""
        return self._hold.deadline()

    @operation
    def deadline_after(self, known: float) -> Call[float]:
        """Waits until its deadline has moved past `known`, and gives it. Raises `Lost`."""
        return self._hold.deadline_after(known)

    @operation
    def extend(self, lease: Seconds) -> Call[None]:
        """Makes its lease end no sooner than `lease` from now. `NotHeld` if it is lost."""
        return self._hold.extend(lease)

    @operation
    def release(self) -> Call[None]:
        """Releases it, and waits for the confirmation. `NotHeld` if it no longer held."""
        return self._hold.release()

    def _begin(self) -> None:
        if self._scope is not None:
            raise RuntimeError("it is in a `with` already; to re-enter, make another claim")
        try:
            self.verify()
        except BaseException:
            self._hold.abandon()
            raise
        self._scope = Scope(self._owner, self)

    def _end(self, raised: BaseException | None) -> Call[None] | None:
        """Gives the claim up after a body, and returns the release if that is to be waited for."""
        try:
            loss = self._hold.loss()
            if loss is not None and raised is None:
                raise loss
            # A cancellation or Ctrl-C should not have to wait for the provider.
            is_urgent = raised is not None and not isinstance(raised, Exception)
            return None if is_urgent or not self._hold.is_held() else self._hold.release()
        finally:
            self._hold.abandon()
            if self._scope is not None:
                self._scope.end()
                self._scope = None

    def _discard(self) -> None:
        """Gives the claim up, if its body never began."""
        self._end(GeneratorExit())

    def __del__(self) -> None:
        if self._hold.is_held() and not sys.is_finalizing():
            message = f"{self!r} was dropped, and so released; keep it, or use `with`"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} token={self._hold.token} held={self.is_held()}>"


class BlockingHeld(Held, Blocking):
    def lost(self, timeout: Seconds | None = None) -> Lost | None:
        """Waits until it is lost, and gives the reason. None once released, or after `timeout`."""
        try:
            return wait_for(self._hold.lost(), timeout)
        except TimeoutError:
            return None

    def add_lost_callback(self, callback: Callable[[Lost], object]) -> None:
        """Calls `callback` with the reason, on a thread of its own, if it is lost or once it is."""
        lost = self._hold.lost()

        def watch() -> None:
            if (loss := wait_for(lost)) is not None:
                callback(loss)

        threading.Thread(target=watch, name="tenure-lost", daemon=True).start()

    def __enter__(self) -> Self:
        self._begin()
        return self

    def __exit__(
        self, kind: object, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if (release := self._end(raised)) is not None:
            try:
                wait_for(release)
            except Error as error:
                _LOG.debug(_UNCONFIRMED, error)


class _Canceller:
    """Cancels the running task when a claim is lost, in the manner of `asyncio.timeout`."""

    def __init__(self, hold: _native.Hold, task: asyncio.Task[object]) -> None:
        self._task = task
        self._loss: Lost | None = None
        if sys.version_info >= (3, 11):
            self._cancels_before = task.cancelling()
        self._pending = Pending(hold.lost(), self._cancel)

    def _cancel(self, loss: Lost | None) -> None:
        if loss is not None and self._task.cancel():
            self._loss = loss

    def stop(self) -> Lost | None:
        """Gives the loss, if nothing else has cancelled the task."""
        self._pending.cancel()
        if sys.version_info >= (3, 11):
            if self._loss is not None and self._task.uncancel() > self._cancels_before:
                return None
        return self._loss


class AsyncHeld(Held, Asynchronous):
    _canceller: _Canceller | None = None

    async def lost(self) -> Lost | None:
        """Waits until it is lost, and gives the reason. None once it is released."""
        return await finish(self._hold.lost())

    async def __aenter__(self) -> Self:
        self._begin()
        if self._cancels and (task := asyncio.current_task()) is not None:
            self._canceller = _Canceller(self._hold, task)
        return self

    async def __aexit__(
        self, kind: object, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        canceller, self._canceller = self._canceller, None
        loss = canceller.stop() if canceller is not None else None
        release = self._end(raised)
        if loss is not None and isinstance(raised, asyncio.CancelledError):
            raise loss from raised
        if release is not None:
            try:
                await finish(release)
            except Error as error:
                _LOG.debug(_UNCONFIRMED, error)


class _Locks(Held):
    @property
    def token(self) -> int:
        """The fencing number: any later conflicting grant has a larger one."""
        return cast("int", self._hold.token)

    def token_of(self, key: str) -> int | None:
        """The token for one of its keys, until it is released. A re-entered key keeps its first."""
        return self._hold.token_of(key)

    def mode_of(self, key: str) -> Mode | None:
        """How one of its keys is held, until it is released."""
        return self._hold.mode_of(key)

    @operation
    def downgrade(self) -> Call[None]:
        """Makes its locks shared. Treat them so from the call on, even if it fails."""
        return self._hold.downgrade()


class _Permits(Held):
    id: str
    """The id that its caller gave it, or else one that no other permit of its provider has."""
    key: str
    tenant: str | None
    permits: int
    capacity: int
    """The capacity that it was judged by, which may be an operator's or a fallback's."""

    def __init__(
        self, hold: _native.Hold, client: object, owner: _native.Owner | None, cancels: bool
    ) -> None:
        super().__init__(hold, client, owner, cancels)
        assert hold.permit is not None
        self.id, self.key, self.tenant, self.permits, self.capacity = hold.permit

    @property
    def token(self) -> int | None:
        """Its number among the provider's claims. A degraded permit has none."""
        return self._hold.token

    def is_degraded(self) -> bool:
        """Whether a fallback granted it, so that other processes do not count it."""
        return self._hold.token is None


class Guard(_Locks, BlockingHeld):
    """Held locks, renewed in the background. It can be lost at any moment, and never comes back."""


class AsyncGuard(_Locks, AsyncHeld):
    """A `Guard` for asyncio."""


class Permit(_Permits, BlockingHeld):
    """Held permits of a semaphore. They are renewed, lost and released as a `Guard` is."""


class AsyncPermit(_Permits, AsyncHeld):
    """A `Permit` for asyncio."""


def current() -> Guard | AsyncGuard | Permit | AsyncPermit:
    """The guard or permit of the innermost `with`, or locked function, that is running."""
    scope = Scope.running()
    if scope is None or scope.guard is None:
        raise NotHeld("this code runs under no claim; a new thread or task is outside its maker's")
    return cast("Guard | AsyncGuard | Permit | AsyncPermit", scope.guard)
