"""The HTTP and MCP tools. They keep a ledger, and misbehave by script or by seeded chance."""

import asyncio
import random
import socket
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from aiohttp import web

from tests.chaos import mcp
from tests.chaos.plan import RULED, SECRET, declined
from tests.chaos.receiver import ReceiverTool
from tests.chaos.records import UNDO, DroppedJob, Landing


class Conduct(Enum):
    NORMAL = auto()
    BUSY = auto()  # 429, and nothing happens
    CUT_BEFORE = auto()
    CUT_AFTER = auto()
    ERROR_BEFORE = auto()
    ERROR_AFTER = auto()
    LANDS_LATE = auto()  # after the gateway's timeout and within `settle_seconds`, or at `proceed`
    ANSWERS_LATE = auto()
    HOLDS_ANSWER = auto()  # until the script says `proceed`
    REFUSES_UNDER_2XX = auto()
    FAILS_UNDER_2XX = auto()  # after it has acted
    DROPS_JOB = auto()  # 202, and nothing happens


_BY_CHANCE = [each for each in Conduct if each not in (Conduct.NORMAL, Conduct.HOLDS_ANSWER)]
_CHANCE = 0.01
# The receiver library says itself whether it committed, so its tool has no part in these.
_MISLEADING = (Conduct.REFUSES_UNDER_2XX, Conduct.FAILS_UNDER_2XX, Conduct.DROPS_JOB)
_NEVER_ACTS = (Conduct.BUSY, Conduct.CUT_BEFORE, Conduct.ERROR_BEFORE, Conduct.REFUSES_UNDER_2XX)
# As a search does, it also finds what is another effect's.
_STRANGER = {"id": 0, "upstream_key": "another"}


@dataclass
class Script:
    """How the first request for one ref is treated. Later ones are treated well."""

    conduct: Conduct
    reached: asyncio.Event = field(default_factory=asyncio.Event)
    proceed: asyncio.Event = field(default_factory=asyncio.Event)


class Tools:
    def __init__(self, plan):
        self.landings = []
        self.landed = set()  # their refs
        self.arrivals = Counter()
        self.secrets = {}  # by ref, the oldest
        self.dropped = []
        self.failures_under_2xx = 0
        self.yet_to_land = 0
        self.rough = plan.rough
        self.receiver = ReceiverTool()
        self._plan = plan
        self._scripts = {}
        self._by_upstream_key = {}  # the first landing
        self._remembered = {}  # by upstream key, the status and body to replay

    async def __aenter__(self):
        app = web.Application()
        app.router.add_post("/{tool}/payments", self._serve)
        app.router.add_post("/{tool}/{operation:refund|pay_out|cancel|resume|note}", self._serve)
        app.router.add_post("/{tool}/customers/{customer}/callbacks", self._serve)
        app.router.add_get("/{tool}/payments/{key}", self._look_up)
        app.router.add_post("/receiver/_effects/probe", self.receiver.probe)
        app.router.add_route("*", "/{tool:mcp-.*}", self._serve_mcp)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        # libuv accepts one connection for each descriptor in a turn. With one, a busy harness falls
        # behind, calls time out in the backlog, and their re-sends keep it full.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            for _ in range(32):
                await web.SockSite(self._runner, listener.dup(), backlog=2048).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()
        await asyncio.to_thread(self.receiver.close)

    def script(self, ref, conduct=Conduct.NORMAL):
        self._scripts[ref] = Script(conduct)
        return self._scripts[ref]

    def never_done(self):
        """The dropped jobs that no other request has made up for."""
        return [job for job in self.dropped if job.ref not in self.landed]

    async def _serve(self, request):
        try:
            payload = await request.json()
        except ConnectionError:
            return web.Response(status=400)  # its sender was killed in mid-request
        return await self._act(request, payload)

    async def _serve_mcp(self, request):
        async def call(name, arguments):
            if name == "act":
                return await self._act(request, arguments)
            landing = self._by_upstream_key.get(arguments["key"])
            found = [{"id": landing.id, "upstream_key": arguments["key"]}] if landing else []
            return web.json_response({"items": [_STRANGER, *found]})

        return await mcp.serve(request, call)

    async def _act(self, request, payload):
        ref = payload["ref"]
        self.arrivals[ref] += 1
        secret = int(request.headers["x-secret"].removeprefix(SECRET))
        self.secrets[ref] = min(secret, self.secrets.get(ref, secret))
        script = self._script_for(ref)
        conduct = script.conduct
        script.reached.set()
        if conduct is Conduct.DROPS_JOB and ("order" in payload or ref.endswith(UNDO)):
            conduct = Conduct.NORMAL  # later calls, under other keys, would rest on a false record
        if request.match_info["tool"] == "receiver":
            conduct = Conduct.NORMAL if conduct in _MISLEADING else conduct
            if conduct not in (Conduct.BUSY, Conduct.ERROR_BEFORE):
                # These two strike between its permit and its commit, where only a probe can tell.
                answer = await self.receiver.pay(
                    request,
                    ref,
                    payload["amount"],
                    dies=conduct is Conduct.CUT_BEFORE,
                    commit_after_seconds=self._plan.timing.slow_tool
                    * (conduct is Conduct.LANDS_LATE),
                )
        elif conduct not in _NEVER_ACTS:
            if conduct is Conduct.LANDS_LATE:
                self.yet_to_land += 1
                with suppress(TimeoutError):
                    await asyncio.wait_for(script.proceed.wait(), self._plan.timing.slow_tool)
                self.yet_to_land -= 1
            answer = self._commit(request, ref, payload["amount"], conduct is Conduct.DROPS_JOB)
        match conduct:
            case Conduct.BUSY:
                return web.Response(status=429)
            case Conduct.REFUSES_UNDER_2XX | Conduct.FAILS_UNDER_2XX:
                self.failures_under_2xx += 1
                error = "internal" if conduct is Conduct.FAILS_UNDER_2XX else "ratelimited"
                return web.json_response(_failure(error))
            case Conduct.ERROR_BEFORE | Conduct.ERROR_AFTER:
                return web.Response(status=504)
            case Conduct.CUT_BEFORE | Conduct.CUT_AFTER:
                if request.transport:
                    request.transport.abort()
                return web.Response(status=500)
            case Conduct.ANSWERS_LATE:
                await asyncio.sleep(self._plan.timing.slow_tool)
            case Conduct.HOLDS_ANSWER:
                await script.proceed.wait()
        return answer

    def _script_for(self, ref):
        arrival = self.arrivals[ref]
        if ref in self._scripts:
            return self._scripts[ref] if arrival == 1 else Script(Conduct.NORMAL)
        chance = random.Random(f"{self._plan.seed} {ref} {arrival}")
        unlucky = self.rough and chance.random() < _CHANCE
        return Script(chance.choice(_BY_CHANCE) if unlucky else Conduct.NORMAL)

    def _commit(self, request, ref, amount, drops):
        tool, key = request.match_info["tool"], request.headers["idempotency-key"]
        if key in self._remembered:
            status, body = self._remembered[key]
            return web.json_response(body, status=status, headers={"idempotent-replayed": "true"})
        if tool != "repeat" and declined(amount):
            status, body = 200 if tool in RULED else 402, _failure("declined")
            self.failures_under_2xx += status == 200
        elif drops:
            self.dropped.append(DroppedJob(ref, amount, request.headers["effect-id"]))
            status, body = 202, {"ok": True, "id": None}
        else:
            landing = Landing(len(self.landings) + 1, ref, amount, time.time())
            self.landings.append(landing)
            self.landed.add(ref)
            self._by_upstream_key.setdefault(key, landing)
            status, body = 200, {"ok": True, "id": landing.id}
        # Only these tools look at the key. In the others, every second request shows.
        if tool.endswith("resend"):
            self._remembered[key] = status, body
        return web.json_response(body, status=status)

    async def _look_up(self, request):
        landing = self._by_upstream_key.get(request.match_info["key"])
        return web.json_response({"id": landing.id}) if landing else web.Response(status=404)


def _failure(error):
    return {"ok": False, "error": error, "id": None}
