"""Stock: counts that never go negative, and reservations against them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from ._arguments import Counts, Seconds, counts, names
from ._calls import Asynchronous, Blocking, operation
from ._native import Call
from ._records import Reservation, StockLevel
from ._session import Session

T = TypeVar("T")


def _only(results: list[T]) -> T:
    return results[0]


class _Stock:
    def __init__(self, session: Session) -> None:
        self._session = session

    @operation
    def add(self, items: Counts, *, request_id: str | None = None) -> Call[list[StockLevel]]:
        """Raises what is available, creating items as needed. Gives the counts, in key order."""
        return self._session.client.add_stock(counts(items), request_id)

    @operation
    def subtract(self, items: Counts, *, request_id: str | None = None) -> Call[list[StockLevel]]:
        """Lowers what is available, or raises `OutOfStock`. Gives the counts, in key order."""
        return self._session.client.subtract_stock(counts(items), request_id)

    @operation
    def set(self, items: Counts, *, request_id: str | None = None) -> Call[list[StockLevel]]:
        """Replaces what is available, creating items as needed. What is reserved stays."""
        return self._session.client.set_stock(counts(items), request_id)

    @operation
    def remove(self, keys: Iterable[str], *, request_id: str | None = None) -> Call[None]:
        """Deletes items that have nothing reserved."""
        return self._session.client.remove_stock(names(keys), request_id)

    @operation
    def reserve(
        self, items: Counts, *, id: str | None = None, expires_in: Seconds | None = None
    ) -> Call[Reservation]:
        """Sets stock aside, for 15 minutes by default, or raises `OutOfStock`.

        An `id` replaces the random one, and makes a retry safe.
        """
        return self._session.client.reserve(counts(items), id, expires_in)

    @operation
    def confirm(self, id: str, *, request_id: str | None = None) -> Call[bool]:
        """Makes a reservation a sale. False if it was one already.

        Raises `Expired`, `Cancelled` or `NotFound` if it is too late.
        """
        return self._session.client.confirm([id], request_id).then(_only)

    @operation
    def confirm_all(self, ids: Iterable[str], *, request_id: str | None = None) -> Call[list[bool]]:
        """Confirms all of `ids`, or none."""
        return self._session.client.confirm(names(ids), request_id)

    @operation
    def cancel(self, id: str, *, request_id: str | None = None) -> Call[bool]:
        """Gives a reservation's stock back. False if it was back already.

        Raises `AlreadyConfirmed` if it was sold.
        """
        return self._session.client.cancel([id], request_id).then(_only)

    @operation
    def cancel_all(self, ids: Iterable[str], *, request_id: str | None = None) -> Call[list[bool]]:
        """Cancels all of `ids`, or none."""
        return self._session.client.cancel(names(ids), request_id)

    @operation
    def extend(self, id: str, expires_in: Seconds, *, request_id: str | None = None) -> Call[None]:
        """Makes a reservation expire no sooner than `expires_in` from now."""
        return self._session.client.extend_reservations([id], expires_in, request_id)

    @operation
    def extend_all(
        self, ids: Iterable[str], expires_in: Seconds, *, request_id: str | None = None
    ) -> Call[None]:
        """Extends all of `ids`, or none."""
        return self._session.client.extend_reservations(names(ids), expires_in, request_id)

    @operation
    def get(self, key: str, *, stale: bool = False) -> Call[StockLevel]:
        """An item's counts, or `NotFound`. With `stale` it needs no quorum."""
        return self._session.client.get_stock([key], stale).then(_only)

    @operation
    def get_all(self, keys: Iterable[str], *, stale: bool = False) -> Call[list[StockLevel]]:
        """Several items' counts at one moment, in the order asked."""
        return self._session.client.get_stock(names(keys), stale)

    @operation
    def reservation(self, id: str, *, stale: bool = False) -> Call[Reservation]:
        """A reservation that is open, or was settled within the last hour."""
        return self._session.client.reservation(id, stale)


class Stock(_Stock, Blocking):
    """A client's stock calls. Every write takes a batch, and applies to all of it or to none.

    For an hour, a write that is repeated under one `request_id` takes effect once.
    """


class AsyncStock(_Stock, Asynchronous):
    """`Stock` for asyncio."""
