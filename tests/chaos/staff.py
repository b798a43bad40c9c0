"""The people around the gateway: an operator and two approvers, who use its API."""

import asyncio
import itertools
import random
import time
from contextlib import suppress
from dataclasses import dataclass, field

from tests.chaos.deployment import NO_ANSWER
from tests.chaos.records import Revocation

REFUSED = False
GROUP = "finance"
_TOKEN_SECONDS = 86400


@dataclass
class Caller:
    """Or a user, for whom an agent calls."""

    name: str
    token: str
    grant: str | None  # a user has none
    keys: itertools.count = field(default_factory=itertools.count)
    exhausted: bool = False


class Staff:
    def __init__(self, deployment, tools, token):
        self.token = token
        self.revocations = []
        self.approvers = []
        self._deployment, self._tools = deployment, tools
        self._timing = deployment.plan.timing
        self._numbers = itertools.count(1)
        self._chance = random.Random(deployment.plan.seed)

    async def enrol(self, kind, **terms):
        """A new caller with one grant. After a lost answer it starts again under a new name."""
        async with asyncio.timeout(self._timing.patience):
            while True:
                name, token = await self._add_caller(kind)
                terms |= {"caller": name, "action": "*"}
                if grant := await self._once("POST", "/v1/grants", terms):
                    return Caller(name, token, grant["id"])

    async def enrol_approvers(self):
        for _ in range(2):
            added = await self._add_caller("approver", role="approver", groups=[GROUP])
            self.approvers.append(Caller(*added, None))

    async def link(self, agent):
        """Let it act for users."""
        subject = {"issuer": "corp", "subject": agent.name}
        await self._insist("POST", f"/v1/callers/{agent.name}/link", subject)

    def new_user(self, agent):
        name, expiry = f"user-{next(self._numbers)}", int(time.time()) + _TOKEN_SECONDS
        token = self._deployment.issuer.token(name, act={"sub": agent.name}, exp=expiry)
        return Caller(name, token, None)

    async def allow_undos(self, agent, tools):
        for tool in tools:
            action = f"{tool}.{'pay' if tool == 'sql' else 'act'}.undo"
            await self._insist("POST", "/v1/grants", {"caller": agent.name, "action": action})

    async def revoke(self, caller, whole_caller, replica):
        path = f"/v1/callers/{caller.name}" if whole_caller else f"/v1/grants/{caller.grant}"
        path, body = (path, {}) if caller.grant else ("/v1/users", {"user": caller.name})
        assert await self._insist("POST", f"{path}/revoke", body, replica) is not REFUSED
        returned = time.time()
        rows = await self._deployment.sql("SELECT id FROM payments WHERE caller = %s", caller.name)
        self.revocations.append(Revocation(caller.name, returned, frozenset(r[0] for r in rows)))

    async def approve(self, intent, effect_id, approver=None):
        name, token = (approver.name, approver.token) if approver else ("operator", None)
        intent.approvals_sent.setdefault(name, time.time())
        path = f"/v1/effects/{effect_id}/approve"
        if await self._insist("POST", path, {}, token=token) is not REFUSED:
            intent.approved = True

    async def approve_alone(self, intent, effect_id):
        """One of the two, who tries to count twice."""
        await asyncio.gather(*(self.approve(intent, effect_id, self.approvers[0]) for _ in "12"))

    async def approve_together(self, intent, effect_id):
        await self.approve_alone(intent, effect_id)
        await asyncio.sleep(self._chance.uniform(0, 0.3))
        await self.approve(intent, effect_id, self.approvers[1])

    async def reject(self, intent, effect_id):
        if await self._insist("POST", f"/v1/effects/{effect_id}/reject", {}) is not REFUSED:
            intent.rejected = True
        # It must come too late.
        late = self.approvers[0].token
        await self._insist("POST", f"/v1/effects/{effect_id}/approve", {}, token=late)

    async def resolve(self, intent, effect_id):
        """Settle a doubt as a careful person would: wait until nothing can land, then look."""
        effect = await self._insist("GET", f"/v1/effects/{effect_id}")
        if effect is REFUSED or effect["state"] != "in_doubt":
            return
        if intent.ref not in self._tools.landed:
            await asyncio.sleep(self._timing.timeout + self._timing.settle)
        finding = "succeeded" if intent.ref in self._tools.landed else "not-executed"
        resolution = {"as": finding, "attempt": effect["attempt"], "reason": "read the ledger"}
        await self._insist("POST", f"/v1/effects/{effect_id}/resolve", resolution)

    async def look(self, intent, effect_id):
        """Note when it asked, when it was answered, and the effect's `undone_by`."""
        sent = time.time()
        effect = await self._insist("GET", f"/v1/effects/{effect_id}")
        intent.looks.append((sent, time.time(), effect["undone_by"]))

    def was_dropped(self, intent):
        return any(job.ref == intent.ref for job in self._tools.dropped)

    async def is_succeeded(self, effect_id):
        return (await self._insist("GET", f"/v1/effects/{effect_id}"))["state"] == "succeeded"

    async def correct(self, job):
        """Withdraw a success that the ledger lacks. That is refused if the effect has changed."""
        path = f"/v1/effects/{job.effect_id}"
        effect = await self._insist("GET", path)
        if effect["attempt"] > 1:  # a request other than the dropped one may be on its way
            await asyncio.sleep(self._timing.timeout + self._timing.settle)
        if job.ref in self._tools.landed:
            return
        seen = {"attempt": effect["attempt"], "reason": "its job failed"}
        if effect["conflict"]:  # a frozen replica has reported the 202 late
            acknowledgement = seen | {"as": "succeeded", "conflict": True}
            await self._insist("POST", f"{path}/resolve", acknowledgement)
        correction = seen | {"as": "not-executed", "conflict": False}
        await self._insist("POST", f"{path}/correct", correction)

    async def _add_caller(self, kind, **more):
        async with asyncio.timeout(self._timing.patience):
            while True:
                name = f"{kind}-{next(self._numbers)}"
                if added := await self._once("POST", "/v1/callers", {"name": name, **more}):
                    return name, added["token"]

    async def _insist(self, method, path, body=None, replica=None, token=None):
        async with asyncio.timeout(self._timing.patience):
            while (document := await self._once(method, path, body, replica, token)) is None:
                pass
        return document

    async def _once(self, method, path, body=None, replica=None, token=None):
        """The answer; REFUSED where the effect's state forbids it; None where it told nothing."""
        url = (replica or self._chance.choice(self._deployment.replicas)).url + path
        headers = {"authorization": f"Bearer {token or self.token}"}
        with suppress(*NO_ANSWER):
            async with self._deployment.http.request(
                method, url, json=body, headers=headers
            ) as answer:
                if answer.ok:
                    return await answer.json() if answer.status != 204 else {}
                if answer.status == 409:
                    return REFUSED
                assert answer.status == 503, f"{path}: {answer.status} {await answer.text()}"
        await asyncio.sleep(0.1)
        return None
