"""A query's result is set on a future that its caller's deadline has cancelled.

The connection's thread posts set_result to the loop with no look at the future, so
a query that ends after its caller gave up raises InvalidStateError in the loop.

Source: omnilib/aiosqlite#80
Racy: aiosqlite==0.15.0
Fixed: aiosqlite==0.16.0
Window: core.py: get_loop(future).call_soon_threadsafe(future.set_result, result)
Window: core.py: result = function()
Window: core.py: return await future
Window: test_aiosqlite_deadline.py: async with asyncio.timeout(0.05):
Window: test_aiosqlite_deadline.py: await db.execute("insert into outbox values ('ping')")
Forced by: holding the connection's thread before it posts the insert's result until the deadline has passed.
"""

import asyncio
import contextlib

import aiosqlite


async def run():
    errors = []
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: errors.append(context))
    async with aiosqlite.connect(":memory:") as db:
        await db.execute("create table outbox (message)")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.05):
                await db.execute("insert into outbox values ('ping')")
        assert await db.execute_fetchall("select count(*) from outbox") == [(1,)]
    db.join(20)
    assert errors == []


def test_racy():
    asyncio.run(run())


def test_fixed():
    asyncio.run(run())
