"""Re-entry: which owner, if any, the running code claims for."""

from __future__ import annotations

import asyncio
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import ParamSpec, TypeVar

from . import _native

P = ParamSpec("P")
T = TypeVar("T")

_INNERMOST: ContextVar[Scope | None] = ContextVar("tenure.scope", default=None)


def runner() -> object:
    """The task or thread that is running, in this process."""
    loop = asyncio._get_running_loop()
    running = threading.current_thread() if loop is None else asyncio.current_task(loop) or loop
    return _native.pid(), running


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _generator() -> FrameType | None:
    """The innermost generator that is running, other than those that `contextmanager` enters."""
    for frame in _frames():
        if frame.f_code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR):
            driver = frame.f_back
            if driver is None or driver.f_code.co_name not in ("__enter__", "__aenter__"):
                return frame
    return None


class Scope:
    """The body of a `with` or of a locked function, from its making until `end`.

    Tasks, `to_thread` and forks copy the context, and must not pass for the owner. So a scope
    counts only for the runner that began it. A generator that yields inside one leaves its runner
    to other work, such as a pool's next job, so its scope counts only while it runs.
    """

    __slots__ = ("generator", "guard", "outer", "owner", "runner")

    def __init__(self, owner: _native.Owner | None, guard: object = None) -> None:
        around = Scope.running()
        self.outer: Scope | None = next(Scope._open(), None)
        self.owner: _native.Owner | None = owner or (around.owner if around else None)
        self.guard: object = guard or (around.guard if around else None)
        self.runner, self.generator = runner(), _generator()
        _INNERMOST.set(self)

    @staticmethod
    def _open() -> Iterator[Scope]:
        """This runner's scopes that have not ended, from the innermost."""
        scope = _INNERMOST.get()
        while scope is not None:
            if scope.runner is not None:
                if scope.runner != runner():
                    return
                yield scope
            scope = scope.outer

    @staticmethod
    def running() -> Scope | None:
        # The newest in each generator, and outside any.
        newest = {scope.generator: scope for scope in reversed(list(Scope._open()))}
        if newest.keys() <= {None}:
            return newest.get(None)
        return next((newest[frame] for frame in _frames() if frame in newest), newest.get(None))

    def end(self) -> None:
        # A generator may end it in another context than it began in, which a reset would refuse.
        self.runner = self.owner = self.guard = self.generator = None
        if _INNERMOST.get() is self:
            _INNERMOST.set(self.outer)


class Owner:
    """Whoever may re-enter a lock: never a thread or a task, unless it is given one of these.

    The body of a `with`, or of a locked function, has an owner. A thread or task that is started
    there has none, and would wait for the lock like anyone else.
    """

    __slots__ = ("_native",)

    def __init__(self) -> None:
        self._native = _native.Owner(None)

    @classmethod
    def current(cls) -> Owner:
        """The owner of the running body. Outside any, a new one, which holds nothing."""
        owner, scope = cls(), Scope.running()
        if scope is not None and scope.owner is not None:
            owner._native = scope.owner
        return owner

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Makes this the owner of the locks that are claimed inside a `with`."""
        scope = Scope(self._native)
        try:
            yield
        finally:
            scope.end()

    def call(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Calls `work` in its scope: `pool.submit(owner.call, work, argument)`."""
        with self.scope():
            return work(*args, **kwargs)

    async def run(self, work: Awaitable[T]) -> T:
        """Awaits a coroutine in its scope: `asyncio.create_task(owner.run(work()))`."""
        with self.scope():
            return await work
