"""How a native call becomes a plain method, a coroutine or a stream, while being written once."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from . import _native
from ._arguments import Seconds
from ._loop import finish
from ._native import Call

if TYPE_CHECKING:
    from typing_extensions import Self

P = ParamSpec("P")
T = TypeVar("T")


def wait_for(call: Call[T], timeout: Seconds | None = None) -> T:
    """Blocks on `call`, without the GIL. Raises `TimeoutError` after `timeout`."""
    try:
        return call.wait(timeout, threading.get_ident() == threading.main_thread().ident)
    finally:
        call.cancel()


class operation(Generic[P, T]):
    """Marks a method that returns a `Call`.

    A `Blocking` subclass has in its place a method that waits for the call, and an `Asynchronous`
    one a coroutine.
    """

    def __init__(self, start: Callable[Concatenate[Any, P], Call[T]]) -> None:
        self.start = start

    if TYPE_CHECKING:

        @overload
        def __get__(self, instance: Blocking, owner: type) -> Callable[P, T]: ...
        @overload
        def __get__(
            self, instance: Asynchronous, owner: type
        ) -> Callable[P, Coroutine[Any, Any, T]]: ...
        def __get__(self, instance: object, owner: type) -> object: ...


def _install(cls: type, adapt: Callable[[Callable[..., Call[Any]]], Callable[..., Any]]) -> None:
    for name, member in inspect.getmembers(cls, lambda member: isinstance(member, operation)):
        method = functools.update_wrapper(adapt(member.start), member.start)
        # `help` should show what the method gives, and not the call that it waits for.
        signature = inspect.signature(member.start)
        result = signature.return_annotation.removeprefix("Call[").removesuffix("]")
        vars(method)["__signature__"] = signature.replace(return_annotation=result)
        setattr(cls, name, method)


def _blocking(start: Callable[P, Call[T]]) -> Callable[P, T]:
    def method(*args: P.args, **kwargs: P.kwargs) -> T:
        return wait_for(start(*args, **kwargs))

    return method


def _asynchronous(start: Callable[P, Call[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    async def method(*args: P.args, **kwargs: P.kwargs) -> T:
        return await finish(start(*args, **kwargs))

    return method


class Blocking:
    """A class whose operations block their thread."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _install(cls, _blocking)


class Asynchronous:
    """A class whose operations are coroutines."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        _install(cls, _asynchronous)


class Stream(Generic[T]):
    """Items for `for` or `async for`. A read that is interrupted or cancelled loses none."""

    def __init__(self, items: _native.Stream[T]) -> None:
        self._items = items

    def next(self, timeout: Seconds | None = None) -> T:
        """Blocks for the next item. Raises `TimeoutError`, or `StopIteration` at the end."""
        for item in wait_for(self._items.next(), timeout):
            return item
        raise StopIteration

    def close(self) -> None:
        """Ends it, also for a thread or task that is waiting on it. So does dropping it."""
        self._items.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        return self.next()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        for item in await finish(self._items.next()):
            return item
        raise StopAsyncIteration

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
