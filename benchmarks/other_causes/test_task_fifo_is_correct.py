"""A correct program that leans on what asyncio promises: callbacks run in the order given to call_soon,
new tasks start in the order made, a lock is fair, and a queue keeps its order.

Source: the asyncio documentation
"""

import asyncio


async def run():
    loop, calls, starts, turns, lock, queue = (
        asyncio.get_running_loop(),
        [],
        [],
        [],
        asyncio.Lock(),
        asyncio.Queue(),
    )
    for number in range(4):
        loop.call_soon(calls.append, number)

    async def work(number):
        starts.append(number)
        async with lock:
            await asyncio.sleep(0)
            turns.append(number)
            queue.put_nowait(number)

    await asyncio.gather(*(work(number) for number in range(4)))
    assert calls == starts == turns == [await queue.get() for _ in range(4)] == [0, 1, 2, 3]


def test_fixed():
    asyncio.run(run())
