"""Drives native calls from an asyncio event loop, with no thread or task of its own."""

from __future__ import annotations

import asyncio
import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from ._native import Bell, Call

T = TypeVar("T")


class _Exchange:
    """One loop's bell, and what to do when each ticket rings. The loop's reader keeps it alive."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = Bell()
        self.tickets = itertools.count()
        self.answers: dict[int, Callable[[], object]] = {}
        loop.add_reader(self.bell.fileno(), self._ring)

    def _ring(self) -> None:
        for ticket in self.bell.take():
            if answer := self.answers.pop(ticket, None):
                answer()


_EXCHANGES: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_Exchange]]
_EXCHANGES = weakref.WeakKeyDictionary()


def _exchange_of(loop: asyncio.AbstractEventLoop) -> _Exchange:
    known = _EXCHANGES.get(loop)
    if known is None or (exchange := known()) is None:
        exchange = _Exchange(loop)
        _EXCHANGES[loop] = weakref.ref(exchange)
    return exchange


def _wake(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)


async def finish(call: Call[T]) -> T:
    """Awaits `call`. Its result is taken by the awaiting task itself, so a cancel loses none."""
    loop = asyncio.get_running_loop()
    exchange = _exchange_of(loop)
    ticket = next(exchange.tickets)
    try:
        while (result := call.poll(exchange.bell, ticket)) is None:
            woken = loop.create_future()
            exchange.answers[ticket] = partial(_wake, woken)
            await woken
        return result[0]
    finally:
        exchange.answers.pop(ticket, None)
        call.cancel()


class Pending(Generic[T]):
    """Has the loop pass the result of `call`, which cannot fail, to `callback`."""

    def __init__(self, call: Call[T], callback: Callable[[T], object]) -> None:
        self._call, self._callback = call, callback
        self._exchange = _exchange_of(asyncio.get_running_loop())
        self._ticket = next(self._exchange.tickets)
        self._step()

    def _step(self) -> None:
        if (result := self._call.poll(self._exchange.bell, self._ticket)) is None:
            self._exchange.answers[self._ticket] = self._step
        else:
            self._callback(result[0])

    def cancel(self) -> None:
        self._exchange.answers.pop(self._ticket, None)
        self._call.cancel()
