"""One replica under one caller's load, while another caller goes about its business."""

import asyncio
import itertools
import json
import re
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import trustme

from tests.engine.memory import tool
from tests.support.deployment import Deployment
from tests.support.ports import ReservedPort
from tests.support.waiting import until
from tests.web.mcp.support import STATELESS, is_listening

TOOLS = """
[tools.api]
url = "{url}"
headers = {{ Authorization = "Bearer tool-secret-0123456789" }}
{each}
[tools.tls]
url = "{tls_url}"
ca_file = "ca.pem"
{each}
[tools.model]
url = "{url}"
profile = "openai"
{each}
[tools.mcp]
kind = "mcp"
url = "{url}/mcp"
{each}
[tools.mcp-events]
kind = "mcp"
url = "{url}/mcp-events"
{each}
[tools.stdio]
kind = "mcp"
command = {command}
{each}
[tools.db]
kind = "sql"
[tools.db.operations.rows]
match = "GET /rows"
sql = "select n, md5(n::text) from generate_series(1, :count::integer) n"
"""
_TROUBLED = """
select count(*) from effect_gateway.effects e where tool <> '_run' and (state <> 'succeeded'
    or exists (select from effect_gateway.receipts where effect_id = e.id and type = 'in_doubt'))
"""
_BYSTANDERS_BYTES = (100, 200_000)


@dataclass
class Result:
    answers: Counter  # to the caller that makes the load
    idle_megabytes: float
    peak_megabytes: float
    doubts: int  # effects that did not succeed, or were ever in doubt
    bystander: Counter
    longest_wait_seconds: float  # the bystander's
    stored_megabytes: float


class Site(ExitStack):
    """`each` holds settings for each remote tool."""

    def __init__(self, folder, database_url, each=""):
        super().__init__()
        with ExitStack() as stack:
            port, tls_port = (stack.enter_context(closing(ReservedPort())).number for _ in range(2))
            authority = trustme.CA()
            authority.cert_pem.write_to_path(folder / "ca.pem")
            pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
            pem.write_to_path(folder / "tool.pem")
            command = [sys.executable, "-P", tool.__file__]
            serving = [*command, str(port), str(tls_port), folder / "tool.pem"]
            stack.callback(stack.enter_context(subprocess.Popen(serving)).kill)
            tools = TOOLS.format(
                url=f"http://127.0.0.1:{port}",
                tls_url=f"https://127.0.0.1:{tls_port}",
                command=json.dumps(command),
                each=each,
            )
            self.deployment = stack.enter_context(Deployment(folder, database_url, tools))
            [self.replica] = self.deployment.start()
            until(lambda: is_listening(port))
            self.enter_context(stack.pop_all())

    def run(self, load, count, of_tool="api"):
        """The bystander calls `of_tool`, since that is where it must have room."""
        return asyncio.run(self._run(load, count, of_tool))

    async def call(self, caller, name, size=0, crowd=1, body=b"{}", form="whole", **options):
        """The status, or the gateway's problem. `size` is that of the answer to be asked for."""
        key = options.pop("key", uuid.uuid4().hex)
        headers = {"idempotency-key": key, "content-type": "application/json"}
        if name.startswith(("mcp", "stdio")):
            marks = {"io.modelcontextprotocol/protocolVersion": STATELESS}
            arguments = {"size": size, "crowd": crowd, "body": "@"}
            params = {"name": "act", "arguments": arguments, "_meta": marks}
            asked = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            body = json.dumps(asked).encode().replace(b'"@"', body)
            headers |= {"mcp-protocol-version": STATELESS, "accept": "application/json"}
            headers |= {"mcp-method": "tools/call", "mcp-name": "act"}
            return await self.send(caller, f"/mcp/{name}", body, headers, size)
        path = f"/tools/{name}/{form}?size={size}&crowd={crowd}"
        return await self.send(caller, path, body, headers, size, **options)

    async def send(self, caller, path, body=None, headers=None, size=0, method="POST"):
        headers = {"authorization": f"Bearer {caller.token}", **(headers or {})}
        url, first, received = self.replica.url + path, b"", 0
        async with self._session.request(method, url, data=body, headers=headers) as response:
            async for piece in response.content.iter_any():
                first, received = first or piece, received + len(piece)
        if problem := re.search(rb'"code":"(\w+)"', first):
            return problem[1].decode()
        return str(response.status) if received >= size else "cut short"

    def megabytes(self, name):
        status = Path(f"/proc/{self.replica.process.pid}/status").read_text()
        return int(re.search(rf"{name}:\s*(\d+) kB", status)[1]) * 1024 / 1e6

    async def _run(self, load, count, of_tool):
        caller, other = self.deployment.caller(), self.deployment.caller()
        seen, waits, over = Counter(), [], asyncio.Event()

        async def stand_by():
            for size in itertools.cycle(_BYSTANDERS_BYTES):
                began, body = time.monotonic(), json.dumps("x" * size).encode()
                seen[await self.call(other, of_tool, size, body=body)] += 1
                waits.append(time.monotonic() - began)
                if over.is_set():
                    return
                await asyncio.sleep(0.1)

        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(total=3600)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self._session:
            await self.call(other, of_tool)
            idle, stored = self.megabytes("VmHWM"), self._stored()
            standing_by = asyncio.create_task(stand_by())
            answers = Counter(await load(self, caller, count))
            over.set()
            await standing_by
        [(doubts,)] = self.deployment.sql(_TROUBLED)
        self.deployment.check_logs()
        peak = self.megabytes("VmHWM")
        return Result(answers, idle, peak, doubts, seen, max(waits), self._stored() - stored)

    def _stored(self):
        return self.deployment.sql("select pg_database_size(current_database())")[0][0] / 1e6
