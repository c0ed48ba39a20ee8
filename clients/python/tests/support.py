import asyncio

from servers import wait_until


def use(client, key):
    """How many hold `key`, and how many wait for it."""
    return next(((it.holder_count, it.waiter_count) for it in client.show(key)), (0, 0))


def until_use(client, key, holders, waiters):
    wanted = (holders, waiters)
    wait_until(f"{key} to have {wanted} holders and waiters", lambda: use(client, key) == wanted)


async def until_use_async(client, key, holders, waiters):
    await asyncio.to_thread(until_use, client, key, holders, waiters)


def finished(child):
    """What a program printed. It must have succeeded, and complained of nothing."""
    out, err = child.communicate(timeout=60)
    assert (child.returncode, err) == (0, "")
    return out
