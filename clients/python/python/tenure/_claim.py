"""Claims that are yet to be made."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, Generic, Literal, TypedDict, TypeVar, cast, overload

from . import _native
from ._arguments import Seconds
from ._calls import Asynchronous, Blocking, operation, wait_for
from ._errors import Error, Invalid
from ._guard import AsyncGuard, AsyncHeld, AsyncPermit, BlockingHeld, Guard, Held, Permit
from ._loop import finish
from ._native import Call, Detached
from ._records import Blocker
from ._scope import Owner, Scope, runner
from ._session import Session

G = TypeVar("G", Guard, Permit)
A = TypeVar("A", AsyncGuard, AsyncPermit)


class Terms(TypedDict, total=False):
    """The keyword arguments of every claim."""

    wait: Seconds | None
    """The limit on the wait: 3 s by default. 0 is a try, and None has no limit."""
    lease: Seconds | None
    """Ends the claim this long after the grant, unless it is extended."""
    hold_at_least: Seconds | None
    """Keeps others out for this long after the grant, even past a release or a crash."""
    label: str | None
    """Shown to those who wait behind it, or inspect the key."""
    on_wait: Callable[[Blocker], object] | None
    """Called by the waiting thread or task, with what is in the way, if the claim has to queue."""
    on_lost: Literal["cancel", "finish"]
    """Whether a loss cancels the body of an `async with`, as by default, or lets it end."""
    owner: Owner | None
    """Whose locks it re-enters, in place of the running body's."""


class _Claim:
    def __init__(
        self,
        session: Session,
        request: _native.Request,
        *,
        wait: Seconds | None = _native.WAIT_DEFAULT,
        lease: Seconds | None = None,
        hold_at_least: Seconds | None = None,
        label: str | None = None,
        on_wait: Callable[[Blocker], object] | None = None,
        on_lost: str = "cancel",
        owner: Owner | None = None,
    ) -> None:
        if on_lost not in ("cancel", "finish"):
            raise Invalid(f'on_lost is {on_lost!r}; it must be "cancel" or "finish"')
        wait = None if wait == math.inf else wait
        self._terms = _native.Terms(wait, lease, hold_at_least, label, on_wait is not None)
        self._session, self._request, self._owner = session, request, owner
        self._on_wait, self._cancels = on_wait, on_lost == "cancel"
        self._entered = _Entered()

    @operation
    def detach(self, *, request_id: str | None = None) -> Call[Detached]:
        """Makes a claim that outlives this process. It needs a lease, and never re-enters.

        A retry with the same `request_id`, from any process, gets the same claim.
        """
        call = self._session.client.detach(self._request, self._terms, request_id)
        return call.then(lambda detached: detached, self._hear)

    def _hear(self, notice: Blocker | Error) -> None:
        if isinstance(notice, Error):
            self._session.report_fallback(notice)
        elif self._on_wait is not None:
            self._on_wait(notice)

    def _start(self, kinds: tuple[type[Held], type[Held]], *, for_body: bool) -> Call[Any]:
        scope = Scope.running()
        owner = scope.owner if scope is not None else None
        if self._owner is not None:
            owner = self._owner._native
        elif for_body or owner is None:
            # Each body has an owner of its own, so two that run side by side exclude each other.
            owner = _native.Owner(owner)
        client = self._session.client

        def wrap(hold: _native.Hold) -> Held:
            if hold.permit is None:
                return kinds[0](hold, client, owner, self._cancels)
            return kinds[1](hold, client, None, self._cancels)

        return client.acquire(self._request, self._terms, owner).then(wrap, self._hear)

    async def _enter_async(self, frame: FrameType) -> AsyncHeld:
        held: AsyncHeld = await finish(self._start((AsyncGuard, AsyncPermit), for_body=True))
        try:
            return self._entered.add(frame, await held.__aenter__())
        except BaseException:
            held._discard()
            raise

    async def __aexit__(
        self, kind: object, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        held = cast("AsyncHeld", self._entered.take(sys._getframe(1)))
        await held.__aexit__(kind, raised, traceback)


H = TypeVar("H", bound=Held)


class _Entered:
    """The guards of the `with` statements that are inside one claim.

    A claim can be shared as a `threading.Lock` is, and Python does not tell `__exit__` which
    statement is ending. Its frame does, even in a generator that has moved to another thread.
    """

    def __init__(self) -> None:
        self._by_frame: dict[FrameType, list[tuple[object, Held]]] = {}

    def add(self, frame: FrameType, held: H) -> H:
        self._by_frame.setdefault(frame, []).append((runner(), held))
        return held

    def take(self, frame: FrameType) -> Held:
        if frame not in self._by_frame:
            # `ExitStack` and its like enter and exit from different frames.
            entered, running = list(self._by_frame.copy().items()), runner()
            own = [entry for entry in entered if entry[1] and entry[1][-1][0] == running]
            if not own and len(entered) != 1:
                raise RuntimeError("this thread or task did not enter the claim that it is leaving")
            frame = (own or entered)[-1][0]
        inside = self._by_frame[frame]
        _, held = inside.pop()
        if not inside:
            del self._by_frame[frame]
        return held


class Claim(_Claim, Blocking, Generic[G]):
    """A claim that is made by `with`, `async with`, `acquire` or `detach`, each time anew.

    `with` raises `Lost` at its end unless the claim held throughout. Inside, the same locks can be
    claimed again.
    """

    def acquire(self) -> G:
        """Makes the claim. Keep the result until its `release`, or use it in a `with`."""
        return cast("G", wait_for(self._start((Guard, Permit), for_body=False)))

    def __enter__(self) -> G:
        held: G = wait_for(self._start((Guard, Permit), for_body=True))
        try:
            return self._entered.add(sys._getframe(1), held.__enter__())
        except BaseException:
            held._discard()
            raise

    def __exit__(
        self, kind: object, raised: BaseException | None, traceback: TracebackType | None
    ) -> None:
        cast("BlockingHeld", self._entered.take(sys._getframe(1))).__exit__(kind, raised, traceback)

    @overload
    async def __aenter__(self: Claim[Guard]) -> AsyncGuard: ...
    @overload
    async def __aenter__(self: Claim[Permit]) -> AsyncPermit: ...
    async def __aenter__(self) -> AsyncHeld:
        return await self._enter_async(sys._getframe(1))


class AsyncClaim(_Claim, Asynchronous, Generic[A]):
    """A `Claim` for asyncio. A task that is cancelled at any point leaves no holder or waiter."""

    async def acquire(self) -> A:
        """Makes the claim. Keep the result until its `release`, or use it in an `async with`."""
        return cast("A", await finish(self._start((AsyncGuard, AsyncPermit), for_body=False)))

    async def __aenter__(self) -> A:
        return cast("A", await self._enter_async(sys._getframe(1)))
