"""Each peer's one step: the same call to the tool, on connections that stay open."""

import functools
import os

import aiohttp


@functools.cache
def _session():
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


async def call_tool(key: str, body: bytes) -> bytes:
    headers = {"content-type": "application/json", "x-key": key}
    async with _session().post(os.environ["TOOL_URL"], data=body, headers=headers) as answer:
        answer.raise_for_status()
        return await answer.read()
