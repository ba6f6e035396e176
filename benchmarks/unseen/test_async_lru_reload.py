"""A cache is cleared while one of its calls is in flight, and the caller waits for ever.

cache_clear forgets the running task. The task's callback then raises KeyError
before it has passed the result on.

Source: aio-libs/async-lru#503
Racy: async-lru==2.0.3
Fixed: async-lru==2.0.4
Window: __init__.py: self.__tasks.clear()
Window: __init__.py: self.__tasks.remove(task)
Window: test_async_lru_reload.py: template.cache_clear()
Window: test_async_lru_reload.py: return await asyncio.to_thread((folder / name).read_text)
Window: test_async_lru_reload.py: await asyncio.to_thread(hashlib.pbkdf2_hmac, "sha256", b"new", b"config", 40_000)
Forced by: delivering the file's text only after the reload has cleared the cache.
"""

import asyncio
import hashlib

from async_lru import alru_cache


async def run(folder, timeout):
    (folder / "index.html").write_text("hello")

    @alru_cache
    async def template(name):
        return await asyncio.to_thread((folder / name).read_text)

    async def reload_config():
        await asyncio.to_thread(hashlib.pbkdf2_hmac, "sha256", b"new", b"config", 40_000)
        template.cache_clear()

    async with asyncio.timeout(timeout):
        page, _ = await asyncio.gather(template("index.html"), reload_config())
    assert page == "hello"


def test_racy(tmp_path):
    asyncio.run(run(tmp_path, timeout=3))


def test_fixed(tmp_path):
    asyncio.run(run(tmp_path, timeout=20))
