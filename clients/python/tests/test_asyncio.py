import asyncio
import contextlib
import gc
import inspect
import os
import random
import sys
from pathlib import Path

import pytest

import tenure
from servers import wait_until
from support import until_use_async, use


def test_many_tasks_take_turns(cluster, prefix):
    tokens = []

    async def work(claim):
        async with claim as guard:
            before = len(tokens)
            await asyncio.sleep(0)
            assert len(tokens) == before
            tokens.append(guard.token)

    async def main():
        async with await tenure.connect_async(cluster.url, prefix=prefix) as client:
            claim = client.lock("k", wait=None)
            await asyncio.gather(*(work(claim) for _ in range(500)))

    asyncio.run(main())
    assert tokens == sorted(set(tokens))
    assert len(tokens) == 500


def test_a_cancelled_waiter_leaves_the_queue(aio, other):
    async def main():
        async with other.lock("k"):
            task = asyncio.create_task(aio.lock("k", wait=None).acquire())
            await until_use_async(other, "k", 1, 1)
            task.cancel()
            await until_use_async(other, "k", 1, 0)
            assert task.cancelled()

    asyncio.run(main())


def test_a_cancel_at_any_point_leaves_no_claim(aio, other):
    chance = random.Random(1)

    async def work(key):
        async with aio.lock(key, wait=None):
            await asyncio.sleep(0.001)

    async def main():
        tasks = []
        for number in range(400):
            tasks.append(asyncio.create_task(work(f"k{number % 7}")))
            await asyncio.sleep(chance.choice([0, 0, 0.001, 0.003]))
            chance.choice(tasks[-4:]).cancel()
        await asyncio.wait(tasks)
        assert any(task.cancelled() for task in tasks)
        assert not any(task.exception() for task in tasks if not task.cancelled())
        # The tasks, and so their tracebacks, are still alive.
        for number in range(7):
            await until_use_async(other, f"k{number}", 0, 0)

    asyncio.run(main())


def test_a_cancel_that_follows_the_grant_releases_it(aio, client, other):
    async def main():
        guard = other.lock("k").acquire()
        task = asyncio.create_task(aio.lock("k", wait=None).acquire())
        await until_use_async(other, "k", 1, 1)
        # These block the loop, so the task has not seen its grant.
        guard.release()
        client.lock("behind the grant").acquire().release()
        assert use(other, "k") == (1, 0)
        task.cancel()
        await until_use_async(other, "k", 0, 0)

    asyncio.run(main())


def test_a_loss_cancels_the_body_and_its_nested_ones(aio, other):
    async def body():
        async with aio.lock("a"), aio.lock("b"):
            other.revoke("a")
            await asyncio.Event().wait()

    async def main():
        with pytest.raises(tenure.Lost, match="revoked"):
            await body()
        if sys.version_info >= (3, 11):
            assert asyncio.current_task().cancelling() == 0
        for key in "ab":
            await until_use_async(other, key, 0, 0)

    asyncio.run(main())


def test_a_body_may_be_left_to_finish(aio, other):
    steps = []

    async def main():
        async with aio.semaphore("s", 1, on_lost="finish") as permit:
            other.revoke("s")
            steps.append(type(await permit.lost()))
            await aio.status()
            steps.append("finished")

    with pytest.raises(tenure.Lost):
        asyncio.run(main())
    assert steps == [tenure.Lost, "finished"]


def test_an_early_release_cancels_nothing(aio):
    async def main():
        async with await aio.try_lock("k") as guard:
            lost = asyncio.create_task(guard.lost())
            assert await asyncio.create_task(aio.try_lock("k")) is None
            await guard.release()
            assert await lost is None
            return await aio.check("k", guard.token)

    assert asyncio.run(main()) is False


def test_a_watch_survives_a_cancelled_read(aio):
    async def main():
        with await aio.watch("k") as changes:
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(changes), 0.01)
            await aio.stock().add({"k": 2})
            assert (await anext(changes)).level == tenure.StockLevel("k", 2, 0)
            rest = asyncio.ensure_future(anext(changes, "ended"))
            await asyncio.sleep(0)
        assert await rest == "ended"
        assert [key.key async for key in aio.list()] == ["k"]

    asyncio.run(main())


def test_one_client_serves_many_loops_and_leaks_nothing(aio, pool):
    async def cycle():
        async with aio.lock("k", wait=None) as guard:
            return guard.token

    def sockets():
        gc.collect()
        own = set()
        for file in Path("/proc/self/fd").iterdir():
            # Other threads may still be closing the connections of earlier tests.
            with contextlib.suppress(FileNotFoundError):
                own.add(os.readlink(file))
        with open("/proc/net/unix") as table:
            return own & {f"socket:[{line.split()[6]}]" for line in table}

    before = sockets()
    assert len(set(pool.map(lambda _: asyncio.run(cycle()), range(50)))) == 50
    wait_until("the loops' sockets to close", lambda: sockets() <= before)


def test_both_clients_have_the_same_calls():
    for blocking in tenure.Client, tenure.Stock, tenure.Election, tenure.Claim, tenure.Permit:
        twin = getattr(tenure, f"Async{blocking.__name__}")
        public = [{name for name in dir(it) if name[0] != "_"} for it in (blocking, twin)]
        assert public[0] ^ public[1] <= {"as_async", "as_blocking", "add_lost_callback"}
    assert inspect.iscoroutinefunction(tenure.AsyncStock.get)
    assert inspect.signature(tenure.Stock.get).return_annotation == "StockLevel"
