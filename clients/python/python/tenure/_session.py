"""A client's options, and its native half in each process that uses it."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from typing import Any, Literal, TypedDict

from . import _native
from ._arguments import Seconds
from ._calls import wait_for
from ._errors import Error, Invalid, Unavailable, Unsupported
from ._keys import DefaultKeys
from ._native import Call

_LOG = logging.getLogger("tenure")


class Options(TypedDict, total=False):
    """The keyword arguments of a client."""

    ttl: Seconds
    """How long claims outlast the last renewal: 0.5 to 300 s, and 10 by default."""
    prefix: str
    """Goes in front of every key, reservation id and request id, and is taken off in results."""
    connect_timeout: Seconds
    """How long connecting, and any call but an acquire, waits for an answer: 5 s by default."""
    fallback: Literal["closed", "open", "local"] | None
    """What semaphores do while the provider is unavailable."""
    replicas: int | None
    """For the "local" fallback: how many processes share each semaphore."""
    on_fallback: Callable[[Error], object] | None
    """Called with the cause when a permit falls back, at most once in 10 s."""
    secret: str | None
    """Says who calls a tenures:// cluster, unless the URL has one."""
    secret_file: str | os.PathLike[str] | None
    """The same, from a file. The client follows changes to it."""
    tls_ca: str | os.PathLike[str] | None
    """The PEM file of the CAs to trust, in place of the system's."""
    tls_cert: str | os.PathLike[str] | None
    """The PEM file of a certificate that says who calls."""
    tls_key: str | os.PathLike[str] | None
    """The PEM file of its key."""


class Session:
    """Gives each process a native client of its own, since a fork leaves the driver behind."""

    def __init__(
        self,
        url: str | None,
        *,
        on_fallback: Callable[[Error], object] | None = None,
        **options: Any,
    ) -> None:
        if url is None and not (url := os.environ.get("TENURE_URL")):
            raise Invalid("no URL was given, and TENURE_URL is not set")
        self._options = _native.Options(url, **options)
        self._on_fallback = on_fallback
        self._clients: dict[int, _native.Client] = {}
        self._is_closed = self._is_local = False
        self.default_keys = DefaultKeys()

    def open(self, *, lazy: bool) -> Call[_native.Client]:
        return _native.Client.connect(self._options, lazy).then(self._adopt)

    def _adopt(self, client: _native.Client) -> _native.Client:
        self._is_local = client.capabilities().name == "local"
        # Of two threads that race here after a fork, both get the first one's client.
        return self._clients.setdefault(_native.pid(), client)

    @property
    def client(self) -> _native.Client:
        if (client := self._clients.get(_native.pid())) is not None:
            return client
        if self._is_closed:
            raise Unavailable("the client is closed")
        if self._is_local:
            raise Unsupported(
                "local:// keeps its keys in one process, and this client was made before a fork; "
                "use a server to lock across processes, or make another client here"
            )
        return wait_for(self.open(lazy=True))

    def close(self) -> Call[None]:
        self._is_closed = True
        client = self._clients.get(_native.pid())
        return client.close() if client is not None else Call.done()

    def report_fallback(self, cause: Error) -> None:
        _LOG.warning("semaphores are falling back: %s", cause)
        if self._on_fallback is not None:
            self._on_fallback(cause)
