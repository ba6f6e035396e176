"""A slow reader puts an old value into the cache after a writer has invalidated it.

The cached decorator awaits the function and then stores its result, whatever has
happened meanwhile. The reader needs one round trip and the writer three, so the
reader is nearly always done first.

Source: aio-libs/aiocache#95
Racy: aiocache==0.12.2
Fixed: aiocache==0.12.2
Window: decorators.py: result = await f(*args, **kwargs)
Window: decorators.py: await self.set_in_cache(key, result)
Window: memory.py: self._cache[key] = value
Window: memory.py: if self._cache.pop(key, None) is not None:
Window: test_aiocache_price.py: return await ask(port, "get")
Window: test_aiocache_price.py: return int(await reader.readline())
Window: test_aiocache_price.py: await price.cache.delete("price")
Forced by: resuming the reader from its read only after the writer has deleted the key.
"""

import asyncio
import contextlib

from aiocache import cached


async def start_database():
    row = {"price": 10}

    async def answer(reader, writer):
        with contextlib.closing(writer):
            command = (await reader.readline()).strip()
            if command != b"get":
                row["price"] = int(command)
            writer.write(b"%d\n" % row["price"])

    return await asyncio.start_server(answer, "127.0.0.1", 0)


async def ask(port, command):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(f"{command}\n".encode())
        return int(await reader.readline())


async def run(guard):
    async with await start_database() as database:
        port = database.sockets[0].getsockname()[1]

        @cached(key="price", timeout=None)
        async def price():
            return await ask(port, "get")

        async def show():
            async with guard:
                assert await price() in (10, 11)

        async def raise_price():
            async with guard:
                wanted = await ask(port, "get") + 1
                await ask(port, wanted)
                assert await ask(port, "get") == wanted
                await price.cache.delete("price")

        await asyncio.gather(show(), raise_price())
        assert await price() == 11


def test_racy():
    asyncio.run(run(contextlib.nullcontext()))


def test_fixed():
    asyncio.run(run(asyncio.Lock()))
