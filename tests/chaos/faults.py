"""The faults. Each aims a call of its own at the dangerous moment, beside the general load.

Each returns whether it struck, as seen from outside, and leaves every process running. One that
missed is tried again. What the gateway owes once it has struck is never tried again: see `_demand`.
"""

import asyncio
import itertools
import random
import signal
import time
from collections import Counter
from contextlib import asynccontextmanager

from tests.chaos import orders
from tests.chaos.deployment import until
from tests.chaos.plan import HASTY_PROBE, MAX_AMOUNT
from tests.chaos.records import Outage, Silence
from tests.chaos.tools import Conduct
from tests.support.relay import COMMIT, CUT_AFTER, CUT_BEFORE, FREEZE, PASS

KINDS = (
    "kill_replica",
    "freeze_before_send",
    "freeze_during_call",
    "freeze_holding_lock",
    "partition_replica",
    "rolling_restart",
    "kill_database",
    "promote_standby",
    "cut_tool_before_commit",
    "cut_tool_after_commit",
    "time_out_tool",
    "fail_under_2xx",
    "drop_job",
    "cut_database_before_commit",
    "cut_database_after_commit",
    "delay_claim",
    "revoke",
    "contest_key",
    "reload",
    "revoke_user",
    "share_key",
    "approve_alone",
    "repeat_undo",
    "kill_during_undo",
)
# A fault misses when its call does not get as far as it was aimed, as after another fault.
_TRIES = 8

_OWNER = "SELECT id FROM effect_gateway.owners WHERE pid = %s AND ended_at IS NULL"
_DECLARED_DEAD = "SELECT 1 FROM effect_gateway.owners WHERE id = %s AND ended_at IS NOT NULL"
_HOLDS_LOCK = """
SELECT 1 FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'advisory' AND granted AND mode = 'ShareLock' AND application_name LIKE %s
"""
_WAITS_FOR_LOCK = """
SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted AND mode = 'ExclusiveLock'
"""
_RUNS = "SELECT 1 FROM effect_gateway.effects WHERE subject = %s AND owner = %s"
_CUT_SHORT = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep'"


class Faults:
    def __init__(self, deployment, tools, staff, callers):
        self.struck = Counter()
        self.silences, self.outages = [], []
        self.longest_freeze_seconds = 0
        self._deployment, self._tools = deployment, tools
        self._staff, self._callers = staff, callers
        self._plan, self._timing = deployment.plan, deployment.plan.timing
        self._chance = random.Random(self._plan.seed)
        self._order_numbers = itertools.count(1)

    async def strike(self, kind, say):
        for _ in range(_TRIES):
            self._victim, *self._others = self._chance.sample(
                self._deployment.replicas, self._plan.replicas
            )
            struck = await getattr(self, kind)()
            self._victim.relay.clear_traps()
            await self._deployment.all_ready()
            if struck:
                self.struck[kind] += 1
                return
            say(f"{kind} missed")

    async def kill_replica(self):
        """Between a tool's commit and its answer, and at a SQL tool's commit. No caller returns."""
        _, trap, call = self._call_trapped("sql", COMMIT, skip=1)
        if not await self._reaches(lambda: trap.sprung, call):
            return False
        intent, script, _ = await self._hold_call()
        self.silences.append(Silence(intent.ref, time.time()))
        status = await self._victim.end(signal.SIGKILL)
        trap.release(self._chance.choice([PASS, CUT_BEFORE]))
        script.proceed.set()
        await self._victim.start()
        return script.reached.is_set() and status == -signal.SIGKILL

    async def freeze_before_send(self):
        """It wakes with a committed claim for a key that others have since carried out.

        It stops before it hears of the commit, so its last check of the lease is still ahead.
        """
        owner = await self._owner()
        intent, trap, call = self._call_trapped(HASTY_PROBE, COMMIT)
        if not await self._reaches(lambda: trap.sprung, call):
            return False
        async with self._frozen() as woke:
            trap.release()
            redo = self._callers.start(self._callers.insist(intent, self._others))
            await self._demand_death(owner)
            # No later freeze may catch a call to this tool, which leaves no time for one.
            await self._demand(redo.done, f"{intent.ref} was not finished for its frozen owner")
        await self._finish(call)
        return woke.is_set()

    async def freeze_during_call(self):
        """It wakes with an answer that is no longer its own to settle."""
        owner = await self._owner()
        intent, script, call = await self._hold_call()
        async with self._frozen() as woke:
            self.silences.append(Silence(intent.ref, time.time()))
            script.proceed.set()
            self._follow_up(intent, call)
            await self._demand_death(owner)
        return script.reached.is_set() and woke.is_set()

    async def freeze_holding_lock(self):
        """A revocation has to get through while it is still frozen."""
        owner, temp = await self._owner(), self._callers.temps[-1]
        intent, trap, call = self._call_trapped(self._tool(), COMMIT, caller=temp)
        if not await self._reaches(lambda: trap.sprung, call):
            return False
        async with self._frozen():
            trap.release(FREEZE)  # the commit travels with the write, and would end the lock
            if not await self._deployment.sql(_HOLDS_LOCK, f"%{owner}"):
                return False
            revocation = self._revoke(temp)
            await self._demand(revocation.done, "a frozen replica held up a revocation")
        await self._after_revocation(temp, revocation, intent, call)
        return True

    async def partition_replica(self):
        """It runs on, with an answer to settle, while its traffic to the database stands still."""
        owner = await self._owner()
        intent, script, call = await self._hold_call()
        with self._victim.relay.stalled():
            self.silences.append(Silence(intent.ref, time.time()))
            script.proceed.set()
            self._follow_up(intent, call)
            await self._demand_death(owner)
        return script.reached.is_set()

    async def rolling_restart(self):
        """Each replica gets SIGTERM with a call under way."""
        held = []
        for replica in self._deployment.replicas:
            self._victim = replica
            intent, script, call = await self._hold_call()
            held.append(script.reached.is_set())
            asyncio.get_running_loop().call_later(0.3, script.proceed.set)
            self._follow_up(intent, call)
            await self._deployment.drain(replica)
            await replica.start()
        return all(held)

    async def kill_database(self):
        """An answer arrives while it is away, and has to be kept until it is back."""
        intent, script, call = await self._hold_call()
        held = script.reached.is_set()
        database = self._deployment.database
        await asyncio.to_thread(database.kill)
        began = time.time()
        script.proceed.set()
        self._follow_up(intent, call)
        # Every lease runs out meanwhile.
        await asyncio.sleep(self._chance.uniform(1, 2) * self._timing.lease)
        await asyncio.to_thread(database.start)
        self.outages.append(Outage(began, max(began, database.last_away)))
        return held

    async def promote_standby(self):
        """The primary dies with commits that the standby never got, some of them visible."""
        primary, standby = self._deployment.database, await self._deployment.add_standby()
        await asyncio.sleep(0.3)
        await asyncio.to_thread(primary.stall_replication)
        self._callers.start(self._callers.insist(self._callers.aim(self._tool())))
        waiting = await until(lambda: self._deployment.sql(_CUT_SHORT), 5)
        await asyncio.sleep(0.2)
        await asyncio.to_thread(primary.kill)
        began = time.time()
        await self._deployment.switch_to(standby)
        self.outages.append(Outage(began, max(began, standby.last_away)))
        return waiting

    async def cut_tool_before_commit(self):
        return await self._misbehave(Conduct.CUT_BEFORE)

    async def cut_tool_after_commit(self):
        return await self._misbehave(Conduct.CUT_AFTER)

    async def time_out_tool(self):
        return await self._misbehave(Conduct.ANSWERS_LATE, Conduct.LANDS_LATE)

    async def fail_under_2xx(self):
        return await self._misbehave(Conduct.REFUSES_UNDER_2XX, Conduct.FAILS_UNDER_2XX)

    async def drop_job(self):
        return await self._misbehave(Conduct.DROPS_JOB)

    async def cut_database_before_commit(self):
        return await self._cut_commits(CUT_BEFORE)

    async def cut_database_after_commit(self):
        return await self._cut_commits(CUT_AFTER)

    async def delay_claim(self):
        """A claim reaches the database after another replica has finished the same key."""
        # The claim of a business key holds its lock, so no rival could pass it.
        intent, trap, call = self._call_trapped(self._tool().replace("none", "probe"))
        if not await self._reaches(lambda: trap.sprung, call):
            return False
        rival = await self._callers.call(intent, self._others[0])
        trap.release()
        await self._finish(call)
        return rival.succeeded

    async def contest_key(self):
        """Another request asks for a business key whose effect has landed, and is unsettled."""
        order = self._order()
        first, rival = order.intend("refund"), order.intend("refund")
        script = self._tools.script(first.ref, Conduct.HOLDS_ANSWER)
        call = self._callers.start(self._callers.call(first, self._victim))
        struck = await self._reaches(script.reached.is_set, call)
        await self._callers.call(rival, self._others[0])
        script.proceed.set()
        for intent in (first, rival):
            self._follow_up(intent, call)
        # So that a run with no load has each of these too.
        for habit in orders.HABITS:
            self._callers.start(habit(self._order()))
        return struck

    async def reload(self):
        """Each replica gets SIGHUP, and new secrets for its tools, with a call under way."""
        held = []
        for replica in self._deployment.replicas:
            self._victim = replica
            held.append(await self._hold_call())
        await self._deployment.reload()
        for (intent, script, call), replica in zip(held, self._deployment.replicas, strict=True):
            script.proceed.set()
            self._follow_up(intent, call)
            later = self._callers.aim(self._chance.choice(self._http_tools()))
            self._callers.start(self._callers.must_land(later, [replica]))
        return all(script.reached.is_set() for _, script, _ in held)

    async def share_key(self):
        """Users and their agent send one key and one request. The first has landed, unsettled."""
        callers = self._callers
        same = {"key": f"shared-{next(self._order_numbers)}", "operation": "note"}
        everyone = (*callers.users, callers.steady[0])
        first, *rest = (callers.aim("probe", each, **same) for each in everyone)
        script = self._tools.script(first.ref, Conduct.HOLDS_ANSWER)
        call = callers.start(callers.call(first, self._victim))
        struck = await self._reaches(script.reached.is_set, call)
        for intent in rest:
            callers.start(callers.must_land(intent))
        script.proceed.set()
        self._follow_up(first, call)
        return struck

    async def approve_alone(self):
        """Two calls need two approvals each. One gets them, and one gets one person's twice."""
        callers, staff = self._callers, self._staff
        alone, both = (callers.aim(self._tool(), callers.treasurer, MAX_AMOUNT) for _ in range(2))
        both.must_land = True
        callers.start(callers.insist(both, verdicts=[staff.approve_together]))
        await self._finish(callers.start(callers.insist(alone, verdicts=[staff.approve_alone])))
        return alone.approved

    async def repeat_undo(self):
        """While the tool has an undo and has not acted on it, another asks at another replica."""
        undos = self._callers.undos
        # The tool `probe` would act twice, and no business key guards its undo.
        if not (begun := await self._begin_undo("probe", Conduct.LANDS_LATE)):
            return False
        undoing, script = begun
        await self._staff.look(undoing.first, undoing.effect_id)

        async def names_an_undo():
            return (await undos.ask(undoing, undoing.tokens[-1], self._others[0])).effect_id

        await until(names_an_undo, self._timing.slow_tool)
        script.proceed.set()
        self._callers.start(undos.see_through(undoing))
        return script.reached.is_set()

    async def kill_during_undo(self):
        """Between the tool's commit of an undo and its answer."""
        owner, tool = await self._owner(), self._chance.choice(self._http_tools())
        if not (begun := await self._begin_undo(tool, Conduct.HOLDS_ANSWER)):
            return False
        undoing, script = begun
        struck = script.reached.is_set() and await self._deployment.sql(
            _RUNS, undoing.undo.ref, owner
        )
        if struck:
            await self._victim.end(signal.SIGKILL)
        script.proceed.set()
        self._callers.start(self._callers.undos.see_through(undoing))
        if struck:
            await self._victim.start()
        return struck

    async def revoke(self):
        return await self._revoke_in_a_call(self._callers.temps[-1])

    async def revoke_user(self):
        return await self._revoke_in_a_call(self._callers.temp_users[-1])

    async def _begin_undo(self, tool, conduct):
        """Get a user's effect done, and the operator's undo of it as far as the tool."""
        callers, user = self._callers, self._chance.choice(self._callers.users)
        first = callers.aim(tool, user)
        self._tools.script(first.ref)
        call = callers.start(callers.call(first, self._victim))
        if (await call).landing_id is None:
            self._follow_up(first, call)
            return None
        undoing = callers.undos.intend(first, user)
        script = self._tools.script(undoing.undo.ref, conduct)
        asking = callers.start(callers.undos.ask(undoing, self._staff.token, self._victim))
        await self._reaches(script.reached.is_set, asking)
        # The gateway goes on after it has answered that the undo is under way.
        await until(script.reached.is_set, self._timing.slow_tool)
        return undoing, script

    async def _revoke_in_a_call(self, temp):
        """While the call stands between its check of authority and its commit."""
        tool = self._tool()
        # For a SQL tool also while its own transaction is about to commit.
        if tool == "sql" and self._toss():
            intent, trap, call = self._call_trapped(tool, COMMIT, skip=1, caller=temp)
        else:
            intent, trap, call = self._call_trapped(tool, caller=temp)
        if not await self._reaches(lambda: trap.sprung, call):
            return False
        revocation = self._revoke(temp)

        async def returned_or_waits():
            return revocation.done() or await self._deployment.sql(_WAITS_FOR_LOCK)

        struck = await until(returned_or_waits, self._timing.patience)
        trap.release()
        await self._after_revocation(temp, revocation, intent, call)
        return struck

    async def _misbehave(self, *conducts):
        """Once for each HTTP tool."""
        aimed = [self._call_tool(each, tool) for each in conducts for tool in self._http_tools()]
        for intent, _, call in aimed:
            self._follow_up(intent, call)
        return all([await self._reaches(script.reached.is_set, call) for _, script, call in aimed])

    async def _cut_commits(self, verdict):
        """For each tool, the commit that admits a call and the one that settles it."""
        sprung = []
        for tool, skip in [(tool, skip) for tool in self._plan.tools for skip in (0, 1)]:
            intent, trap, call = self._call_trapped(tool, COMMIT, skip=skip, then=verdict)
            sprung.append(await self._reaches(lambda trap=trap: trap.sprung, call))
            self._follow_up(intent, call)
        return all(sprung)

    async def _hold_call(self):
        """Get a call as far as the tool's commit, with its answer held back."""
        for _ in range(_TRIES):
            intent, script, call = self._call_tool(Conduct.HOLDS_ANSWER)
            if await self._reaches(script.reached.is_set, call):
                break
            script.proceed.set()
            await self._victim.wait_ready()
        return intent, script, call

    def _call_tool(self, conduct, tool=None):
        intent = self._callers.aim(tool or self._chance.choice(self._http_tools()))
        script = self._tools.script(intent.ref, conduct)
        return intent, script, self._callers.start(self._callers.call(intent, self._victim))

    def _call_trapped(self, tool, *patterns, caller=None, **trapping):
        """Trap the write that first holds the call's ref, or what `patterns` match after it."""
        intent = self._callers.aim(tool, caller)
        self._tools.script(intent.ref)
        trap = self._victim.relay.trap(intent.ref.encode(), *patterns, **trapping)
        return intent, trap, self._callers.start(self._callers.call(intent, self._victim))

    async def _reaches(self, condition, call):
        while not (condition() or call.done()):
            await asyncio.sleep(0.002)
        return condition()

    def _follow_up(self, intent, call):
        async def again():
            await call
            await self._callers.insist(intent)

        self._callers.start(again())

    async def _finish(self, task):
        await asyncio.wait([task], timeout=self._timing.patience)

    def _revoke(self, temp):
        return self._callers.start(self._staff.revoke(temp, self._toss(), self._others[0]))

    async def _after_revocation(self, temp, revocation, intent, call):
        await revocation
        self._follow_up(intent, call)
        self._callers.start(self._callers.insist(self._callers.aim(self._tool(), temp)))
        if temp.grant:
            await self._callers.next_temp()
        else:
            self._callers.next_temp_user()

    @asynccontextmanager
    async def _frozen(self):
        """Yields an event that is set if the replica woke.

        After too long a freeze it could send later than the tools' settings allow, so it is killed.
        """
        woke, start = asyncio.Event(), time.monotonic()
        self._victim.process.send_signal(signal.SIGSTOP)
        yield woke
        if (seconds := time.monotonic() - start) <= self._timing.longest_freeze:
            self._victim.process.send_signal(signal.SIGCONT)
            self.longest_freeze_seconds = max(self.longest_freeze_seconds, seconds)
            woke.set()
        else:
            await self._victim.end(signal.SIGKILL)
            await self._victim.start()

    async def _owner(self):
        while not (rows := await self._deployment.sql(_OWNER, self._victim.process.pid)):
            await self._victim.wait_ready()
        return rows[-1][0]

    async def _demand(self, condition, failure):
        # Half, so that the staff's own patience outlasts it.
        if not await until(condition, self._timing.patience / 2):
            self._deployment.mishaps.append(failure)

    async def _demand_death(self, owner):
        failure = f"the silent owner {owner} was not declared dead"
        await self._demand(lambda: self._deployment.sql(_DECLARED_DEAD, owner), failure)

    def _order(self):
        ref = f"aim-order-{next(self._order_numbers)}"
        return orders.Order(self._callers, ref, "probe", random.Random(f"{self._plan.seed} {ref}"))

    def _tool(self):
        return self._chance.choice(self._plan.tools)

    def _http_tools(self):
        return [tool for tool in self._plan.tools if tool != "sql"]

    def _toss(self):
        return self._chance.random() < 0.5
