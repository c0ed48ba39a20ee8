"""Lock cycles a second from Python: Tenure beside kazoo on ZooKeeper, in interleaved turns."""

import argparse
import asyncio
import os
import platform
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial

from kazoo.client import KazooClient

import servers
import tenure

Lock = Callable[[str], AbstractContextManager[object]]
Turn = Callable[[float], float]


def in_threads(lock: Lock, workers: int, keys: int, seconds: float) -> float:
    """Cycles a second. Each thread makes its lock once, which spares kazoo a check of its path."""
    claims = [lock(f"/bench/{keys}/{worker % keys}") for worker in range(workers)]
    holders: dict[int, int] = {}
    ready = threading.Barrier(workers)

    def work(worker: int) -> tuple[int, float, float]:
        with claims[worker]:
            pass
        ready.wait()
        began, cycles = time.perf_counter(), 0
        while time.perf_counter() < began + seconds:
            with claims[worker]:
                if holders.setdefault(worker % keys, worker) != worker:
                    raise AssertionError("two threads held one lock")
                del holders[worker % keys]
            cycles += 1
        return cycles, began, time.perf_counter()

    with ThreadPoolExecutor(workers) as pool:
        cycles, began, ended = zip(*pool.map(work, range(workers)), strict=True)
    return float(sum(cycles) / (max(ended) - min(began)))


def in_tasks(client: tenure.AsyncClient, workers: int, seconds: float) -> float:
    async def work(worker: int) -> int:
        claim, cycles = client.lock(f"task/{worker}"), 0
        while time.perf_counter() < began + seconds:
            async with claim:
                cycles += 1
        return cycles

    async def all_work() -> int:
        return sum(await asyncio.gather(*map(work, range(workers))))

    began = time.perf_counter()
    return asyncio.run(all_work()) / (time.perf_counter() - began)


def summary(rates: list[float]) -> str:
    return f"{statistics.median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f})"


def compare(name: str, sides: list[Turn], turns: int, seconds: float) -> None:
    rates: list[list[float]] = [[] for _ in sides]
    order = list(zip(sides, rates, strict=True))
    for _ in range(turns):
        for side, own in order:
            own.append(side(seconds))
        order.reverse()
    ours, *theirs = rates
    cells = [name, summary(ours), "", ""]
    for peer in theirs:
        cells[2:] = summary(peer), f"{statistics.median(ours) / statistics.median(peer):.1f}"
    print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench-python", description=__doc__)
    parser.add_argument("--turns", type=int, default=5, help="for each figure (default: 5)")
    parser.add_argument("--seconds", type=float, default=1.5, help="of a turn (default: 1.5)")
    parser.add_argument(
        "--warm", type=float, default=20, help="seconds, for the JVMs (default: 20)"
    )
    options = parser.parse_args()

    with servers.Fleet() as fleet:
        cluster, ensemble = servers.Cluster(fleet, 3), servers.zookeeper(fleet, 3)
        client = fleet.enter_context(tenure.connect(cluster.url))
        kazoo = KazooClient(ensemble[0].address)
        kazoo.start()
        fleet.callback(kazoo.close)
        fleet.callback(kazoo.stop)
        locks: list[Lock] = [partial(client.lock, wait=None), kazoo.Lock]
        in_threads(locks[1], 16, 16, options.warm)
        in_threads(locks[0], 16, 16, 1)

        print(f"Python {platform.python_version()}, {os.cpu_count()} cores\n")
        print("| cycles/s | Tenure | kazoo | ratio |\n|---|---|---|---|")
        rows = {
            "1 thread": (1, 1),
            "16 threads, a key each": (16, 16),
            "16 threads, one key": (16, 1),
        }
        for name, (workers, keys) in rows.items():
            sides: list[Turn] = [partial(in_threads, lock, workers, keys) for lock in locks]
            compare(name, sides, options.turns, options.seconds)
        tasks = partial(in_tasks, client.as_async(), 256)
        compare("256 asyncio tasks, a key each", [tasks], options.turns, options.seconds)


if __name__ == "__main__":
    main()
