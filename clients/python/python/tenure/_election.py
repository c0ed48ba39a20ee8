"""Leader election: a lock whose holder's label is the leader's value."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, TypeVar

from ._calls import Asynchronous, Blocking, Stream, operation
from ._claim import AsyncClaim, Claim, Terms
from ._guard import AsyncGuard, Guard
from ._native import Call
from ._records import Leader
from ._session import Session

if TYPE_CHECKING:
    from typing_extensions import Unpack

C = TypeVar("C")


class _Election(Generic[C]):
    def __init__(self, session: Session, name: str, lock: Callable[..., C]) -> None:
        self._session, self._lock, self.name = session, lock, name

    def campaign(self, value: str, **terms: Unpack[Terms]) -> C:
        """The claim to lead, which by default waits without a limit. Observers see `value`."""
        return self._lock(self.name, label=value, **{"wait": None, **terms})

    @operation
    def leader(self) -> Call[Leader | None]:
        """The leader, if there is one now."""
        return self._session.client.leader(self.name)

    def observe(self) -> Stream[Leader | None]:
        """The leader now, and after each change. It waits out outages, and may skip one."""
        return Stream(self._session.client.observe(self.name))


class Election(_Election[Claim[Guard]], Blocking):
    """An election among the processes that name it. It is the lock of the same name."""


class AsyncElection(_Election[AsyncClaim[AsyncGuard]], Asynchronous):
    """An `Election` for asyncio."""
