"""What calls give back. Durations are seconds. `src/value.rs` fills the fields in this order."""

from dataclasses import dataclass, field
from typing import Literal

Mode = Literal["exclusive", "shared"]
Kind = Literal["lock", "semaphore", "stock"]
Happened = Literal[
    "queued",
    "granted",
    "downgraded",
    "revoked",
    "released",
    "cancelled",
    "expired",
    "reserved",
    "confirmed",
    "updated",
    "removed",
]


@dataclass(frozen=True, slots=True)
class Origin:
    """The process behind a claim."""

    host: str
    pid: int
    """0 if it is not known."""


@dataclass(frozen=True, slots=True)
class Rival:
    """Another's claim, as one that it holds up sees it."""

    token: int
    holds: bool
    """False if it is itself waiting."""
    age: float
    """How long it has held or waited."""
    label: str | None
    origin: Origin


@dataclass(frozen=True, slots=True)
class Blocker:
    """What stands in a claim's way. `str` gives it in words."""

    key: str
    obstacle: Literal["conflict", "capacity", "quota"]
    used: int | None
    """The permits in use, against a capacity or quota."""
    limit: int | None
    """That capacity or quota."""
    rival: Rival | None
    """The oldest holder in the way, or else an earlier waiter."""
    waiting: int
    """How many other claims wait on the key."""
    _description: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._description


@dataclass(frozen=True, slots=True)
class Leader:
    """Whoever leads an election."""

    value: str
    """What it campaigned with."""
    token: int
    """Each later leader has a larger one."""
    origin: Origin


@dataclass(frozen=True, slots=True)
class ClaimInfo:
    """A claim, as others see it."""

    token: int
    mode: Mode | None
    """None on a semaphore."""
    permits: int | None
    """None on a lock."""
    tenant: str | None
    id: str | None
    """The id that its caller gave a permit."""
    label: str | None
    origin: Origin
    age: float
    """How long it has held or waited."""
    ends_in: float | None
    """When its lease, its revocation or the rest of its minimum hold ends it."""
    detached: bool
    revoked: bool
    lingering: bool
    """Whether its owner is gone, and only its minimum hold keeps it."""


@dataclass(frozen=True, slots=True)
class Usage:
    """The use of a semaphore, or of one tenant's share of it."""

    limit: int | None
    """The capacity or quota in force, if anyone has stated one."""
    set_by: Literal["operator", "callers"] | None
    used: int
    """Permits held."""
    free: int | None
    waiting: int
    """Claims waiting."""


@dataclass(frozen=True, slots=True)
class StockLevel:
    """An item's counts."""

    key: str
    available: int
    """How many can be reserved or subtracted."""
    reserved: int
    """How many are in open reservations."""


@dataclass(frozen=True, slots=True)
class KeyInfo:
    """A key in use."""

    key: str
    kind: Kind
    holders: list[ClaimInfo]
    """The first few, by token."""
    waiters: list[ClaimInfo]
    """The first few, in queue order."""
    holder_count: int
    waiter_count: int
    usage: Usage | None
    """A semaphore's."""
    level: StockLevel | None
    """A stock item's."""


@dataclass(frozen=True, slots=True)
class Change:
    """Something that happened to a key."""

    key: str
    kind: Kind
    what: Happened
    claim: ClaimInfo | None
    """The claim that it happened to."""
    reservation: str | None
    """The reservation that it happened to."""
    level: StockLevel | None
    """A stock item's counts afterwards."""


@dataclass(frozen=True, slots=True)
class SemaphoreLimits:
    """An operator's limits on a semaphore."""

    capacity: int
    default_quota: int | None
    """The quota of each tenant that `quotas` does not name."""
    quotas: dict[str, int]


@dataclass(frozen=True, slots=True)
class SemaphoreInfo:
    """A semaphore's use, overall and by tenant."""

    key: str
    usage: Usage
    tenants: dict[str, Usage]
    """The first by name that hold, wait or have an operator's quota."""
    more_tenants: bool
    limits: SemaphoreLimits | None


@dataclass(frozen=True, slots=True)
class Shortage:
    """An item of which there was too little."""

    wanted: int
    level: StockLevel
    """What is left. While some is reserved, it may yet come back."""


@dataclass(frozen=True, slots=True)
class Reservation:
    """Stock set aside under an id."""

    id: str
    items: dict[str, int]
    state: Literal["reserved", "confirmed", "cancelled", "expired"]
    expires_in: float | None
    """The time that it has left, while it is reserved."""


@dataclass(frozen=True, slots=True)
class Member:
    """One node of a cluster."""

    id: int
    address: str
    voter: bool
    """False while it is a learner."""
    reachable: bool
    """Whether the leader has heard from it lately."""
    lag: int | None
    """How many log entries it is behind the leader."""


@dataclass(frozen=True, slots=True)
class Status:
    """A cluster, as its leader sees it, or as one node does when it has none."""

    cluster: str
    """Its id; empty until it has formed."""
    node: int
    """Whose view this is."""
    leader: int | None
    term: int
    quorum: bool
    """Whether a majority confirmed the leader just now."""
    members: list[Member]
    sessions: int
    claims: int


@dataclass(frozen=True, slots=True)
class Capabilities:
    """What a provider can do, and what it promises. What it lacks is `Unsupported`."""

    name: str
    shared: bool
    multi_key: bool
    semaphores: bool
    operator_limits: bool
    detached: bool
    minimum_hold: bool
    stock: bool
    revoke: bool
    watch: bool
    detects_deadlock: bool
    fair: bool
    survives_failover: bool
