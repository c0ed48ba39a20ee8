"""Threads and asyncio tasks sell from one count, which only the lock keeps right.

It uses TENURE_URL, or local:// without it.
"""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

import tenure

client = tenure.connect(os.environ.get("TENURE_URL", "local://"))
shelf = {"ticket": 40}


@client.locked("shelf:{item}", wait=30)
def buy(item: str) -> None:
    left = shelf[item]
    time.sleep(0.001)
    shelf[item] = left - 1


async def buy_async(item: str) -> int:
    async with client.lock(f"shelf:{item}", wait=30) as guard:
        left = shelf[item]
        await asyncio.sleep(0.001)
        shelf[item] = left - 1
        return guard.token


async def rush() -> list[int]:
    return await asyncio.gather(*(buy_async("ticket") for _ in range(20)))


with ThreadPoolExecutor(20) as pool:
    purchases = [pool.submit(buy, "ticket") for _ in range(20)]
    tokens = asyncio.run(rush())
for purchase in purchases:
    purchase.result()

print(f"40 buyers left {shelf['ticket']} of 40 tickets. A task's last token was {max(tokens)}.")
