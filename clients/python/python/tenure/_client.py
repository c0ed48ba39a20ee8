"""The client, for threads and for asyncio."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NoReturn, TypeVar, cast

from ._arguments import Counts, Seconds, counts, names
from ._calls import Asynchronous, Blocking, Stream, operation, wait_for
from ._claim import AsyncClaim, Claim, Terms
from ._decorator import Arguments, F, Keys, decorator
from ._election import AsyncElection, Election
from ._errors import TimedOut
from ._guard import AsyncGuard, AsyncPermit, Guard, Permit
from ._loop import finish
from ._native import Call, Request
from ._records import Capabilities, Change, KeyInfo, SemaphoreInfo, Status
from ._session import Options, Session
from ._stock import AsyncStock, Stock

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

LockClaim = TypeVar("LockClaim")
PermitClaim = TypeVar("PermitClaim")


class _Client(Generic[LockClaim, PermitClaim]):
    _claim: ClassVar[type[Claim[Any] | AsyncClaim[Any]]]

    def __init__(self, url: str | None = None, **options: Unpack[Options]) -> None:
        """Checks the URL, by default `TENURE_URL`, and the options. The first call connects."""
        self._session = Session(url, **options)
        wait_for(self._session.open(lazy=True))

    @classmethod
    def _of(cls, session: Session) -> Self:
        client = cls.__new__(cls)
        client._session = session
        return client

    def lock(self, key: str, *, shared: bool = False, **terms: Unpack[Terms]) -> LockClaim:
        """A claim on `key`: alone, or together with other `shared` claims."""
        request = Request.locks([], [key]) if shared else Request.locks([key], [])
        return cast("LockClaim", self._claim(self._session, request, **terms))

    def lock_all(
        self, keys: Iterable[str], *, shared_keys: Iterable[str] = (), **terms: Unpack[Terms]
    ) -> LockClaim:
        """A claim on all of `keys`, and on `shared_keys` as shared, at once or not at all."""
        request = Request.locks(names(keys), names(shared_keys))
        return cast("LockClaim", self._claim(self._session, request, **terms))

    def semaphore(
        self,
        key: str,
        capacity: int,
        *,
        permits: int = 1,
        tenant: str | None = None,
        quota: int | None = None,
        id: str | None = None,
        **terms: Unpack[Terms],
    ) -> PermitClaim:
        """A claim on `permits` of the semaphore `key`, which admits `capacity`.

        They count against `tenant`, who may hold `quota` at a time. No two live claims on one
        semaphore share an `id`.
        """
        request = Request.permits(key, capacity, permits, tenant, quota, id)
        return cast("PermitClaim", self._claim(self._session, request, **terms))

    def locked(
        self, keys: Keys | None = None, *, shared: bool = False, **terms: Unpack[Terms]
    ) -> Callable[[F], F]:
        """A decorator that runs a plain or async function under a lock.

        `keys` is a template such as "order:{order.id}", several of them, or a function of the same
        arguments. By default it is the file's and the function's name. The label is a template too.
        """
        if keys is None:

            def by_name(function: F) -> F:
                key = self._session.default_keys.of(function)
                return self.locked(lambda *_, **__: key, shared=shared, **terms)(function)

            return by_name
        if not isinstance(keys, str) and not callable(keys):
            keys = list(keys)

        def claim_for(arguments: Arguments) -> Claim[Guard]:
            made = arguments.keys(keys)
            request = Request.locks([], made) if shared else Request.locks(made, [])
            return self._claim_in(arguments, request, terms)

        return self._decorator(claim_for, keys if isinstance(keys, list) else [keys], terms)

    def limited(
        self,
        key: str | Callable[..., str],
        capacity: int | Callable[..., int],
        *,
        permits: int | Callable[..., int] = 1,
        tenant: str | Callable[..., str | None] | None = None,
        quota: int | Callable[..., int | None] | None = None,
        **terms: Unpack[Terms],
    ) -> Callable[[F], F]:
        """A decorator that runs a plain or async function under permits of a semaphore.

        Text is a template, as for `locked`. Each figure may be a function of the same arguments.
        """

        def claim_for(arguments: Arguments) -> Claim[Permit]:
            value = arguments.value
            request = Request.permits(
                value(key), value(capacity), value(permits), value(tenant), value(quota), None
            )
            return self._claim_in(arguments, request, terms)

        return self._decorator(claim_for, [key, tenant], terms)

    def _decorator(
        self,
        claim_for: Callable[[Arguments], Claim[Any]],
        templates: Iterable[object],
        terms: Terms,
    ) -> Callable[[F], F]:
        # Bad terms should fail the import, and not the first call.
        self.lock("unused", **terms)
        return decorator(claim_for, [*templates, terms.get("label")])

    def _claim_in(self, arguments: Arguments, request: Request, terms: Terms) -> Claim[Any]:
        own: Terms = {**terms, "label": arguments.label(terms.get("label"))}
        return Claim(self._session, request, **own)

    def capabilities(self) -> Capabilities:
        """What the provider can do, and what it promises."""
        return self._session.client.capabilities()

    @operation
    def extend(self, handle: str, lease: Seconds) -> Call[float]:
        """Makes a detached claim last at least `lease` more, and gives what is sure to be left."""
        return self._session.client.extend(handle, lease)

    @operation
    def release(self, handle: str) -> Call[None]:
        """Releases a detached claim. Raises `NotHeld` if it has ended."""
        return self._session.client.release(handle)

    @operation
    def check(self, key: str, token: int) -> Call[bool]:
        """Whether that claim has not ended, through a quorum. It is no substitute for fencing."""
        return self._session.client.check(key, token)

    def list(self, prefix: str = "", *, stale: bool = False) -> Stream[KeyInfo]:
        """The keys in use, in order, fetched 1,000 at a time. With `stale` it needs no quorum."""
        return Stream(self._session.client.list(prefix, stale))

    @operation
    def show(self, key: str, *, stale: bool = False) -> Call[builtins.list[KeyInfo]]:
        """The holders and waiters of `key`: one entry for each kind that it is in use as."""
        return self._session.client.show(key, stale)

    @operation
    def watch(self, prefix: str = "") -> Call[Stream[Change]]:
        """The changes to keys from now on. The stream raises an error rather than miss one."""
        return self._session.client.watch(prefix).then(Stream)

    @operation
    def revoke(
        self, key: str, *, token: int | None = None, force: bool = False
    ) -> Call[builtins.list[int]]:
        """Tells the holders of `key`, or the claim with `token`, that they have lost it.

        Gives their tokens. `force` frees the key without waiting for them, and so waives exclusion.
        """
        return self._session.client.revoke(key, token, force)

    @operation
    def status(self) -> Call[Status]:
        """The provider's members and leader. It answers without a quorum too, and says so."""
        return self._session.client.status()

    @operation
    def set_semaphore(
        self, key: str, capacity: int, *, default_quota: int | None = None, quotas: Counts = ()
    ) -> Call[None]:
        """Overrides the figures that callers state, until it is unset. Shrinking evicts nobody."""
        return self._session.client.set_semaphore(key, capacity, default_quota, counts(quotas))

    @operation
    def unset_semaphore(self, key: str) -> Call[None]:
        """Lets callers' figures apply again."""
        return self._session.client.unset_semaphore(key)

    @operation
    def semaphore_info(
        self, key: str, *, tenant: str | None = None, stale: bool = False
    ) -> Call[SemaphoreInfo]:
        """A semaphore's limit, use and waiters: overall, and by tenant or for one `tenant`."""
        return self._session.client.semaphore_info(key, tenant, stale)

    @operation
    def close(self) -> Call[None]:
        """Sends what is pending and ends the session. Guards that are left become lost."""
        return self._session.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a client cannot be pickled; pass its URL, and connect in that process")


class Client(_Client[Claim[Guard], Claim[Permit]], Blocking):
    """One session with a provider. Make one, and share it among threads."""

    _claim = Claim

    def try_lock(self, key: str, *, shared: bool = False, **terms: Unpack[Terms]) -> Guard | None:
        """Takes `key` if that needs no waiting, and otherwise gives None. It jumps no queue."""
        terms.setdefault("wait", 0)
        try:
            return self.lock(key, shared=shared, **terms).acquire()
        except TimedOut:
            return None

    def stock(self) -> Stock:
        """The calls on stock."""
        return Stock(self._session)

    def election(self, name: str) -> Election:
        """The election called `name`."""
        return Election(self._session, name, self.lock)

    def as_async(self) -> AsyncClient:
        """The same session, for asyncio."""
        return AsyncClient._of(self._session)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncClient(_Client[AsyncClaim[AsyncGuard], AsyncClaim[AsyncPermit]], Asynchronous):
    """A `Client` for asyncio. It is tied to no event loop."""

    _claim = AsyncClaim

    async def try_lock(
        self, key: str, *, shared: bool = False, **terms: Unpack[Terms]
    ) -> AsyncGuard | None:
        """Takes `key` if that needs no waiting, and otherwise gives None. It jumps no queue."""
        terms.setdefault("wait", 0)
        try:
            return await self.lock(key, shared=shared, **terms).acquire()
        except TimedOut:
            return None

    def stock(self) -> AsyncStock:
        """The calls on stock."""
        return AsyncStock(self._session)

    def election(self, name: str) -> AsyncElection:
        """The election called `name`."""
        return AsyncElection(self._session, name, self.lock)

    def as_blocking(self) -> Client:
        """The same session, for threads."""
        return Client._of(self._session)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def connect(url: str | None = None, **options: Unpack[Options]) -> Client:
    """Opens a session with the provider that `url`, or else `TENURE_URL`, names.

    It waits out an election, but raises `Unavailable` at once if no server answers.
    """
    session = Session(url, **options)
    wait_for(session.open(lazy=False))
    return Client._of(session)


async def connect_async(url: str | None = None, **options: Unpack[Options]) -> AsyncClient:
    """`connect`, for asyncio."""
    session = Session(url, **options)
    await finish(session.open(lazy=False))
    return AsyncClient._of(session)
