"""The agents. They repeat keys with equal and changed payloads, and note all they are told."""

import asyncio
import json
import random
import time
import uuid
from collections import Counter
from contextlib import suppress

from tests.chaos import mcp, orders
from tests.chaos.deployment import NO_ANSWER
from tests.chaos.plan import APPROVE_OVER, KEYED, MAX_AMOUNT, declined
from tests.chaos.records import Call, Intent
from tests.chaos.staff import GROUP
from tests.chaos.undos import Undos

_FINAL = {
    "denied",
    "unauthenticated",
    "cancelled",
    "payload_mismatch",
    "budget_exhausted",
    "undone",
}
_SETTLED = {"succeeded", "failed"}
# Keeps an outage from piling up more retries than the harness can make.
_MAX_OPEN_INTENTS = 600
# This many unanswered calls at each of two replicas mean a machine that cannot keep up.
_CROWD = 24
_SPENDER_SHARE = 0.05
_UNDO_SHARE = 0.04
_ORDER_SHARE = 0.15  # of the keys of tools that have such operations


class Callers:
    def __init__(self, deployment, staff, tasks):
        self.intents = []
        self.approve_over, self.approvals_needed, self.budgets = {}, {}, {}
        self.spenders, self.temps = [], []
        self.users, self.temp_users = [], []
        self.undos = Undos(deployment, staff, self)
        self.open = set()
        self._deployment, self._staff, self._tasks = deployment, staff, tasks
        self._plan = deployment.plan
        self._by_name, self._by_ref = {}, {}
        self._correcting = set()
        self._unanswered = Counter()
        self._aimed = 0

    async def enrol(self):
        self.steady = [await self._enrol("steady") for _ in range(3)]
        await self.next_temp()
        # It also calls for nobody, with the same keys.
        agent = self.steady[0]
        await self._staff.link(agent)
        await self._staff.allow_undos(agent, {*self._plan.tools, "probe"})
        self.users = [self._new_user() for _ in range(3)]
        self.next_temp_user()
        await self._staff.enrol_approvers()
        self.treasurer = await self._enrol_held("treasurer", approvers=GROUP, approvals=2)
        self.approvals_needed[self.treasurer.name] = 2
        if self._plan.rough:
            self.clerk = await self._enrol_held("clerk")
            await self.next_spender()

    def next_temp_user(self):
        self.temp_users.append(self._new_user())

    async def next_temp(self):
        """The caller whom the next revocation hits. Earlier ones go on calling now and then."""
        self.temps.append(await self._enrol("temp"))

    async def next_spender(self):
        # It lasts for a few seconds, so that budgets run out during faults.
        limit = round(MAX_AMOUNT * (5 + self._plan.rate * _SPENDER_SHARE))
        self.spenders.append(await self._enrol("spender", budgets=[f"body.amount={limit}/month"]))
        self.budgets[self.spenders[-1].name] = limit

    async def load(self):
        """Start new keys at the plan's rate, until cancelled."""
        due = time.monotonic()
        for number in range(10**7):
            due = max(due + 1 / self._plan.rate, time.monotonic() - 0.1)
            await asyncio.sleep(due - time.monotonic())
            while len(self.open) >= _MAX_OPEN_INTENTS or self._crowded():
                await asyncio.sleep(0.02)
            chance = random.Random(f"{self._plan.seed} {number}")
            caller, tool = self._pick_caller(chance), chance.choice(self._plan.tools)
            amount = chance.randrange(1, MAX_AMOUNT) if self._plan.rough else 1
            ref = f"ref-{number:07}"
            if self._plan.rough and tool in KEYED and chance.random() < _ORDER_SHARE:
                self.start(chance.choice(orders.HABITS)(orders.Order(self, ref, tool, chance)))
            else:
                self.start(self._behave(self.intend(ref, caller, tool, amount), chance))

    async def redo_dropped_jobs(self, tools):
        """Until cancelled. A record can become false at any time, since a 202 can come late."""
        while True:
            for job in tools.never_done():
                if job not in self._correcting and await self._staff.is_succeeded(job.effect_id):
                    self._correcting.add(job)
                    self.start(self._redo(job))
            await asyncio.sleep(0.5)

    def aim(self, tool, caller=None, amount=1, **more):
        """An intent whose calls a fault makes itself."""
        self._aimed += 1
        return self.intend(f"aim-{self._aimed:07}", caller or self.steady[0], tool, amount, **more)

    def start(self, work):
        task = self._tasks.create_task(work)
        self.open.add(task)
        task.add_done_callback(self.open.discard)
        return task

    async def insist(self, intent, replicas=None, chance=None, verdicts=None, **how):
        """Ask until the answer is final, fetching a person if need be. Returns the last call."""
        chance = chance or random.Random(f"{self._plan.seed} {intent.ref}")
        verdict = chance.choice(verdicts or self._verdicts(intent))
        intent.stuck, pause = True, 0.05
        while True:
            replica = chance.choice(replicas or self._deployment.replicas)
            call = await self.call(intent, replica, **how)
            is_settled = call.state in _SETTLED and call.problem in (None, "result_unavailable")
            if call.problem in _FINAL or is_settled or call.taken_by == "succeeded":
                break
            if call.problem == "approval_pending":
                if verdict is None:
                    break
                await verdict(intent, call.effect_id)
                if verdict == self._staff.approve_alone:
                    verdict = None  # it asks once more, and nobody else comes
            elif call.problem == "outcome_unknown" and intent.tool == "none":
                if not self._plan.rough:
                    break  # such a run has no operator, so the doubt is the final answer
                await self._staff.resolve(intent, call.effect_id)
            await asyncio.sleep(pause * chance.uniform(0.5, 1.5))
            pause = min(pause * 2, 1)
        intent.stuck = False
        return call

    async def call(self, intent, replica, amount=None, by=None, plainly_under=None):
        """`plainly_under` is a key, under which it goes to the operation with no business key."""
        caller = by or self._by_name[intent.caller]
        call = Call(amount or intent.amount, time.time(), caller=caller.name)
        intent.calls.append(call)
        members = [("ref", intent.ref), ("caller", intent.caller), ("amount", call.amount)]
        members += [("order", intent.order)] if intent.order else []
        # An equal payload need not be the same bytes.
        payload = dict(members if len(intent.calls) % 2 else reversed(members))
        path, key = "payments", intent.key
        if intent.tool == "none":
            # This one has a business key, and is called as by an SDK that makes up its own.
            path, key = f"customers/{intent.ref}/callbacks", str(uuid.uuid4())
        elif plainly_under:
            key = plainly_under
        elif intent.operation:
            path = intent.operation
            key = str(uuid.uuid4()) if path == orders.SHARED else key
        call.key = key
        self._unanswered[replica] += 1
        headers = {"authorization": f"Bearer {caller.token}"}
        if is_mcp := intent.tool.startswith("mcp-"):
            payload, more = mcp.call(payload, key, len(intent.calls))
            url = f"{replica.url}/mcp/{intent.tool}"
        else:
            url, more = f"{replica.url}/tools/{intent.tool}/{path}", {"idempotency-key": key}
        with suppress(*NO_ANSWER):
            async with self._deployment.http.post(
                url, json=payload, headers=headers | more
            ) as answer:
                if is_mcp:
                    mcp.note(call, payload, await answer.read())
                else:
                    _note(call, answer, await answer.read())
        if path == "refund" and call.problem == "payload_mismatch":
            # All that it says is of another request's effect.
            call.problem, call.taken_by, call.state, call.effect_id = (
                "taken",
                call.state,
                None,
                None,
            )
        self._unanswered[replica] -= 1
        caller.exhausted |= call.problem == "budget_exhausted"
        return call

    async def _behave(self, intent, chance):
        def once(amount=None):
            return self.call(intent, chance.choice(self._deployment.replicas), amount)

        def insist():
            return self.insist(intent, chance=chance)

        changed, habit = intent.amount + 1, chance.random()
        caller = self._by_name[intent.caller]
        is_user = caller.grant is None  # the database would not say whose unused key it cancelled
        if habit < 0.08 and self._plan.rough:
            await once()  # and never again, so that recovery has to come from the gateway
        elif habit < 0.10 and self._plan.rough and intent.tool != "none" and not is_user:
            await asyncio.gather(once(), self._cancel(intent, chance))
        elif habit < 0.16:
            await asyncio.gather(once(), insist())
        elif habit < 0.20 and self._plan.rough and intent.tool != "none":
            await asyncio.gather(once(changed), insist())
        else:
            # A business key is bound only by what has happened.
            last = await insist()
            is_bound = last.landing_id is not None or intent.tool != "none"
            if habit < 0.36:
                await asyncio.sleep(chance.uniform(0, 2))
                await once(changed if habit < 0.26 and is_bound else None)
            elif habit > 1 - _UNDO_SHARE and self._plan.rough and last.landing_id is not None:
                await self._undo(intent, caller)

    async def _undo(self, intent, caller):
        if self._staff.was_dropped(intent):
            return  # a late 202 may put it in conflict, and then no undo is sent
        has_grant = caller is self.steady[0] or caller in self.users
        await self.undos.see_through(self.undos.intend(intent, caller if has_grant else None))

    async def _redo(self, job):
        intent = self._by_ref[job.ref]
        await self._staff.correct(job)
        self._correcting.remove(job)
        is_steady = self._by_name[intent.caller] in (*self.steady, *self.users)
        # A changed payload may have won the key, and a cancellation may yet void it.
        intent.must_land |= is_steady and job.amount == intent.amount and not intent.cancel_sent
        await self.insist(intent)

    async def _cancel(self, intent, chance):
        """Race the call. Whatever the answer says of the key must be the truth."""
        await asyncio.sleep(chance.uniform(0, 0.02))
        intent.cancel_sent = True
        with suppress(*NO_ANSWER):
            async with self._deployment.http.post(
                f"{chance.choice(self._deployment.replicas).url}/v1/effects/cancel",
                json={"tool": intent.tool, "key": intent.key},
                headers={"authorization": f"Bearer {self._by_name[intent.caller].token}"},
            ) as answer:
                intent.cancelled = answer.ok and answer.headers["effect-state"] == "cancelled"

    async def spend_the_rest(self, spender, spent):
        """Whatever did not land must have been refunded, and only once."""
        rest = self.budgets[spender.name] - spent
        for amount in (rest - 1, 1) if declined(rest) else (rest,):
            if amount > 0:
                await self.must_land(self.aim("sql", spender, amount))
        await self.insist(self.aim("sql", spender))

    async def must_land(self, intent, replicas=None):
        intent.must_land = True
        await self.insist(intent, replicas)

    def _crowded(self):
        return sum(calls >= _CROWD for calls in self._unanswered.values()) >= 2

    def _pick_caller(self, chance):
        share = chance.random() if self._plan.rough else 1
        if share < _SPENDER_SHARE:
            return self.spenders[-1]
        if share < 0.17:
            return chance.choice([self.clerk, self.treasurer])
        temps = chance.choice([self.temps, self.temp_users])
        if share < 0.29:
            return temps[-1]
        if share < 0.30:
            return chance.choice(temps)
        return chance.choice(self.users if share < 0.5 else self.steady)

    def _verdicts(self, intent):
        staff = self._staff
        if intent.caller in self.approvals_needed:
            return [staff.approve_together] * 3 + [staff.approve_alone, staff.reject]
        return [staff.approve] * 3 + [staff.reject, None]

    def intend(self, ref, caller, tool, amount, key=None, **more):
        # Different callers and users have the same keys, which must not meet.
        intent = Intent(ref, caller.name, tool, key or f"key-{next(caller.keys)}", amount, **more)
        self.intents.append(intent)
        self._by_ref[ref] = intent
        return intent

    async def _enrol(self, kind, **terms):
        caller = await self._staff.enrol(kind, **terms)
        self._by_name[caller.name] = caller
        return caller

    async def _enrol_held(self, kind, **terms):
        caller = await self._enrol(kind, approve_over={"body.amount": APPROVE_OVER}, **terms)
        self.approve_over[caller.name] = APPROVE_OVER
        return caller

    def _new_user(self):
        user = self._staff.new_user(self.steady[0])
        self._by_name[user.name] = user
        return user


def _note(call, answer, body):
    call.ended, call.status = time.time(), answer.status
    call.problem = answer.headers.get("effect-problem")
    call.state = answer.headers.get("effect-state")
    call.effect_id = answer.headers.get("effect-id")
    if call.succeeded and answer.headers.get("effect-resolved-by") != "operator":
        document = json.loads(body)
        call.landing_id = (document["rows"][0] if "rows" in document else document)["id"]
