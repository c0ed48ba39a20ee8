"""How long each feature takes on each provider. A claim's time includes its release."""

import argparse
import asyncio
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress

import servers
import tenure

SPELL = 0.2
"""A call is repeated for this long, and at least three times."""
BUILD_MAX = 2
"""Keys to list are taken for this long, or until there are a million."""
KEYS = [f"order:{number}" for number in range(1000)]

PROVIDERS: dict[str, Callable[[servers.Fleet], str]] = {
    "Cluster": lambda fleet: servers.Cluster(fleet, 3).url,
    "Local": lambda _: "local://",
    "Redis": lambda fleet: f"redis://{servers.redis(fleet).address}",
    "etcd": lambda fleet: f"etcd://{servers.addresses(servers.etcd(fleet, 3))}",
    "ZooKeeper": lambda fleet: f"zookeeper://{servers.addresses(servers.zookeeper(fleet, 3))}",
}


def brief(seconds: float) -> str:
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1e3:.1f} ms" if seconds < 1 else f"{seconds:.1f} s"


def laps(times: list[float]) -> Iterator[None]:
    """Times each turn of the loop that it drives."""
    began = time.perf_counter()
    while len(times) < 3 or time.perf_counter() < began + SPELL:
        start = time.perf_counter()
        yield
        times.append(time.perf_counter() - start)


def timed(call: Callable[[], object]) -> str:
    """The median, or nothing if the provider lacks the feature."""
    times: list[float] = []
    with suppress(tenure.Unsupported):
        for _ in laps(times):
            call()
    return brief(statistics.median(times)) if times else ""


async def timed_async(client: tenure.Client) -> str:
    times: list[float] = []
    for _ in laps(times):
        async with client.lock("key"):
            pass
    return brief(statistics.median(times))


def cycle(claim: AbstractContextManager[object]) -> None:
    with claim:
        pass


def listing(client: tenure.Client) -> str:
    began = time.perf_counter()
    guards: list[tenure.Guard] = []
    while len(guards) < 1000 and time.perf_counter() < began + BUILD_MAX:
        keys = (f"listed:{len(guards)}:{key}" for key in KEYS)
        guards.append(client.lock_all(keys, wait=None).acquire())
    began = time.perf_counter()
    count = sum(1 for _ in client.list("listed:"))
    took = time.perf_counter() - began
    if count != len(guards) * len(KEYS):
        raise AssertionError(f"it listed {count} of {len(guards) * len(KEYS)}")
    client.close()
    return f"{count:,} in {brief(took)}"


def measure(client: tenure.Client) -> Iterator[tuple[str, str]]:
    stock = client.stock()

    @client.locked("order:{id}")
    def locked(id: int) -> None:
        pass

    def detached() -> None:
        handle = client.lock("key", lease=60).detach().handle
        client.extend(handle, 60)
        client.release(handle)

    def buy(cart: list[str]) -> None:
        stock.confirm(stock.reserve(dict.fromkeys(cart, 1)).id)

    yield "lock", timed(lambda: cycle(client.lock("key")))
    yield "lock, asyncio", asyncio.run(timed_async(client))
    yield "decorator", timed(lambda: locked(1))
    yield "1,000 keys", timed(lambda: cycle(client.lock_all(KEYS, wait=60)))
    yield "permit", timed(lambda: cycle(client.semaphore("pool", 9, tenant="acme", quota=3)))
    yield "detached, extended", timed(detached)
    with client.lock("held"):
        yield "re-entry", timed(lambda: cycle(client.lock("held")))
        yield "show", timed(lambda: client.show("held"))
    yield "set 1,000 items", timed(lambda: stock.set(dict.fromkeys(KEYS, 10**12)))
    yield "reserve, confirm", timed(lambda: buy(KEYS[:1]))
    yield "the same, 1,000 items", timed(lambda: buy(KEYS))
    yield "list", listing(client)


def main() -> None:
    argparse.ArgumentParser(prog="scripts/bench-python features", description=__doc__).parse_args()
    rows: dict[str, list[str]] = {}
    for start in PROVIDERS.values():
        with servers.Fleet() as fleet, tenure.connect(start(fleet), connect_timeout=30) as client:
            for row, cell in measure(client):
                rows.setdefault(row, []).append(cell)
    print("| |", " | ".join(PROVIDERS), "|\n|---|" + "---|" * len(PROVIDERS))
    for row, cells in rows.items():
        print(f"| {row} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
