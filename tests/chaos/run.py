"""One run: load, faults, healing, and gathering the evidence."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass

import aiohttp
import uvloop

from tests.chaos import checker
from tests.chaos.callers import Callers
from tests.chaos.deployment import Deployment, until
from tests.chaos.faults import Faults
from tests.chaos.reader import Reader
from tests.chaos.records import Effect, Evidence, Landing, Receipt
from tests.chaos.staff import Staff
from tests.chaos.tools import Tools

_SQL_LEDGER = "SELECT id, ref, amount, extract(epoch FROM time)::float8 FROM payments"
# The subject of an order's effect is not its ref, so that is read from its first request.
_EFFECTS = """
SELECT id::text, CASE WHEN subject LIKE 'ref-%' OR subject LIKE 'aim-%' THEN subject ELSE (
    SELECT substring(encode(message, 'escape') FROM '"ref": *"([^"]+)"')
    FROM effect_gateway.payloads WHERE effect_id = id AND revision = 1
) END, state, caller, key FROM effect_gateway.effects
"""
_RECEIPTS = """
SELECT id, type, extract(epoch FROM time)::float8, authority_version, coalesce(caller, (
           SELECT name FROM effect_gateway.revoked_users u WHERE u.id = facts->>'user_id'
       )), effect_id::text, revision, facts->>'state', coalesce(facts->'missing', '[]') <> '[]'
FROM effect_gateway.receipts ORDER BY id
"""
_SUCCESSES = "SELECT count(*) FROM effect_gateway.effects WHERE state = 'succeeded'"
_UNFINISHED = """
SELECT 1 FROM effect_gateway.effects
WHERE state = 'running'
   OR state = 'pending' AND approval IS NOT NULL
   OR state = 'in_doubt' AND tool <> 'none' AND (
       tool = 'receiver' OR terms ? 'undo' OR caller <> ALL(%s)
       AND NOT EXISTS (SELECT FROM effect_gateway.revoked_users u WHERE u.id = user_id)
   )
   OR state = 'succeeded' AND subject = ANY(%s)
LIMIT 1
"""


@dataclass
class Result:
    evidence: Evidence
    breaches: dict[str, list[str]]
    seconds: float
    longest_freeze_seconds: float

    @property
    def broken(self):
        return {rule: lines for rule, lines in self.breaches.items() if lines}


def run(plan, folder, say=lambda line: None):
    """`folder` gets the configuration, the replicas' logs and the export."""
    return uvloop.run(conduct(plan, folder, say))


async def conduct(plan, folder, say):
    started = time.time()
    http = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=plan.timing.hang_up),
    )
    async with http, Tools(plan) as tools:
        with Deployment(plan, folder, http) as deployment:
            staff = Staff(deployment, tools, await deployment.start(tools.url))
            if "receiver" in plan.tools:
                urls = [replica.url for replica in deployment.replicas]
                await asyncio.to_thread(tools.receiver.start, urls)
            async with asyncio.TaskGroup() as tasks:
                callers = Callers(deployment, staff, tasks)
                faults = Faults(deployment, tools, staff, callers)
                reader = Reader(deployment, staff.token)
                reading = tasks.create_task(reader.follow())
                await callers.enrol()
                correcting = tasks.create_task(callers.redo_dropped_jobs(tools))
                load = tasks.create_task(callers.load() if plan.rate else asyncio.sleep(0))
                await _strike(deployment, callers, faults, say)
                load.cancel()
                say("healing")
                await _heal(deployment, tools, staff, callers)
                for task in (correcting, *callers.open):
                    task.cancel()
                await reader.catch_up()
                reading.cancel()
            await asyncio.gather(*map(deployment.drain, deployment.replicas))
            evidence = Evidence(
                intents=callers.intents,
                landings=await _landings(deployment, tools),
                arrivals=tools.arrivals,
                dropped=tools.dropped,
                failures_under_2xx=tools.failures_under_2xx,
                effects=await _effects(deployment, callers),
                receipts=[Receipt(*row) for row in await deployment.sql(_RECEIPTS)],
                revocations=staff.revocations,
                approve_over=callers.approve_over,
                approvals_needed=callers.approvals_needed,
                users={user.name for user in (*callers.users, *callers.temp_users)},
                reloads=deployment.reloads,
                secrets=tools.secrets,
                budgets=callers.budgets,
                faults_planned=Counter(plan.schedule()),
                faults_struck=faults.struck,
                mishaps=deployment.mishaps,
                silences=faults.silences,
                outages=faults.outages,
                lease_seconds=plan.timing.lease,
                takeover_seconds=plan.timing.takeover,
                minimum_successes=max(plan.effects, len(callers.intents) // 2),
                stream=await reader.compare(),
                signed=reader.signed(),
            )
    breaches = checker.check(evidence)
    return Result(evidence, breaches, time.time() - started, faults.longest_freeze_seconds)


async def _strike(deployment, callers, faults, say):
    """Spread the faults over the effects, and go on until there are enough of both."""
    plan = deployment.plan
    for number, kind in enumerate(plan.schedule(), 1):
        await _reach(deployment, plan.effects * number // (plan.faults + 1))
        if callers.spenders and callers.spenders[-1].exhausted:
            await callers.next_spender()
        say(f"fault {number} of {plan.faults}, after {len(callers.intents)} keys: {kind}")
        await faults.strike(kind, say)
    await _reach(deployment, plan.effects)


async def _reach(deployment, successes):
    """Wait for that many, unless they stop coming."""
    best, since = -1, time.monotonic()
    while (count := (await deployment.sql(_SUCCESSES))[0][0]) < successes:
        if count > best:
            best, since = count, time.monotonic()
        assert time.monotonic() - since < deployment.plan.timing.patience, "no effect succeeds"
        await asyncio.sleep(min(2, max(0.1, (successes - count) / deployment.plan.rate)))


async def _heal(deployment, tools, staff, callers):
    """Give the gateway time to finish. What it leaves unfinished is for the checker to name."""
    plan, patience = deployment.plan, deployment.plan.timing.patience
    revoked = [revocation.caller for revocation in staff.revocations]
    tools.rough = False

    async def quiet():
        if callers.open or tools.yet_to_land:
            return False
        jobs = tools.never_done()
        unfinished = await deployment.sql(_UNFINISHED, revoked, [job.ref for job in jobs])
        # A job may have been dropped, or a correction begun, during the query.
        return not (unfinished or callers.open) and jobs == tools.never_done()

    if not await until(quiet, patience):
        return
    for replica in deployment.replicas:
        for tool in plan.tools:
            callers.start(callers.must_land(callers.aim(tool), [replica]))
    taken = {landing.ref: landing.amount for landing in await _landings(deployment, tools)}
    doubts = {each.ref for each in await _effects(deployment, callers) if each.state == "in_doubt"}
    spent, unsure = Counter(), set()
    for intent in callers.intents:
        spent[intent.caller] += taken.get(intent.ref, 0)
        if intent.ref in doubts:
            unsure.add(intent.caller)
    for spender in callers.spenders:
        if spender.name not in unsure:
            callers.start(callers.spend_the_rest(spender, spent[spender.name]))
    await until(quiet, patience)


async def _effects(deployment, callers):
    # A key that was cancelled before its first use has no subject.
    refs = {(intent.caller, intent.key): intent.ref for intent in callers.intents}
    return [
        Effect(effect_id, subject or refs[caller, key], state)
        for effect_id, subject, state, caller, key in await deployment.sql(_EFFECTS)
    ]


async def _landings(deployment, tools):
    received = await tools.receiver.landings() if "receiver" in deployment.plan.tools else []
    return tools.landings + received + [Landing(*row) for row in await deployment.sql(_SQL_LEDGER)]
