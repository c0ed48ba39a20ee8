"""Fair locks with fencing tokens, semaphores and stock, for threads and for asyncio.

>>> import tenure
>>> client = tenure.connect("local://")
>>> with client.lock("order:42") as guard:
...     guard.is_held()
True
"""

from ._calls import Stream
from ._claim import AsyncClaim, Claim, Terms
from ._client import AsyncClient, Client, connect, connect_async
from ._election import AsyncElection, Election
from ._errors import (
    AlreadyConfirmed,
    Cancelled,
    CapacityFull,
    Deadlock,
    Denied,
    Error,
    Expired,
    Invalid,
    Lost,
    NotAcquired,
    NotFound,
    NotHeld,
    OutcomeUnknown,
    OutOfStock,
    Overloaded,
    TenantQuota,
    TimedOut,
    Unavailable,
    Unsupported,
)
from ._guard import AsyncGuard, AsyncPermit, Guard, Permit, current
from ._native import VERSION, Detached
from ._records import (
    Blocker,
    Capabilities,
    Change,
    ClaimInfo,
    KeyInfo,
    Leader,
    Member,
    Origin,
    Reservation,
    Rival,
    SemaphoreInfo,
    SemaphoreLimits,
    Shortage,
    Status,
    StockLevel,
    Usage,
)
from ._scope import Owner
from ._session import Options
from ._stock import AsyncStock, Stock

__version__ = VERSION

__all__ = [
    "AlreadyConfirmed",
    "AsyncClaim",
    "AsyncClient",
    "AsyncElection",
    "AsyncGuard",
    "AsyncPermit",
    "AsyncStock",
    "Blocker",
    "Cancelled",
    "Capabilities",
    "CapacityFull",
    "Change",
    "Claim",
    "ClaimInfo",
    "Client",
    "Deadlock",
    "Denied",
    "Detached",
    "Election",
    "Error",
    "Expired",
    "Guard",
    "Invalid",
    "KeyInfo",
    "Leader",
    "Lost",
    "Member",
    "NotAcquired",
    "NotFound",
    "NotHeld",
    "Options",
    "Origin",
    "OutOfStock",
    "OutcomeUnknown",
    "Overloaded",
    "Owner",
    "Permit",
    "Reservation",
    "Rival",
    "SemaphoreInfo",
    "SemaphoreLimits",
    "Shortage",
    "Status",
    "Stock",
    "StockLevel",
    "Stream",
    "TenantQuota",
    "Terms",
    "TimedOut",
    "Unavailable",
    "Unsupported",
    "Usage",
    "connect",
    "connect_async",
    "current",
]

# Tracebacks and pickles then name each exception as its users do.
for _name in __all__:
    if isinstance(_class := globals()[_name], type) and issubclass(_class, Error):
        _class.__module__ = __name__
