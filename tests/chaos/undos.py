"""Taking effects back. The operator and the effect's own agent ask, again and again."""

import asyncio
import random
import time
from contextlib import suppress
from dataclasses import dataclass

from tests.chaos.deployment import NO_ANSWER
from tests.chaos.records import UNDO, Call, Intent

# The tool turned it away, or its outcome is not known yet.
_ASK_AGAIN = {"in_progress", "outcome_unknown", "tool_unreachable", "unavailable"}


@dataclass
class Undoing:
    first: Intent
    effect_id: str  # of the first
    undo: Intent
    tokens: list[str]  # of those who ask


class Undos:
    def __init__(self, deployment, staff, callers):
        self._deployment, self._staff, self._callers = deployment, staff, callers

    def intend(self, first, agent=None):
        """For an effect that has landed. With `agent`, that asks as well as the operator."""
        # No caller's revocation, budget or need of approval holds for the operator's undo.
        undo = Intent(first.ref + UNDO, "operator", first.tool, "", first.amount, must_land=True)
        self._callers.intents.append(undo)
        effect_id = next(call.effect_id for call in first.calls if call.landing_id)
        tokens = [self._staff.token, agent.token] if agent else [self._staff.token]
        return Undoing(first, effect_id, undo, tokens)

    async def see_through(self, undoing):
        """Ask until it is undone, and once more. Then retry the first key."""
        undo, replicas, pause = undoing.undo, self._deployment.replicas, 0.05
        chance = random.Random(f"{self._deployment.plan.seed} {undo.ref}")

        async def ask():
            return await self.ask(undoing, chance.choice(undoing.tokens), chance.choice(replicas))

        undo.stuck = True
        while True:
            calls = await asyncio.gather(*(ask() for _ in range(chance.randint(1, 2))))
            await self._staff.look(undoing.first, undoing.effect_id)
            if any(call.ended and call.problem not in _ASK_AGAIN for call in calls):
                break
            if calls[0].problem == "outcome_unknown" and undo.tool == "none":
                await self._staff.resolve(undo, calls[0].effect_id)
            await asyncio.sleep(pause * chance.uniform(0.5, 1.5))
            pause = min(pause * 2, 1)
        undo.stuck = False
        await ask()
        await self._callers.insist(undoing.first, chance=chance)

    async def ask(self, undoing, token, replica):
        undoing.undo.calls.append(call := Call(undoing.undo.amount, time.time()))
        with suppress(*NO_ANSWER):
            async with self._deployment.http.post(
                f"{replica.url}/v1/effects/{undoing.effect_id}/undo",
                headers={"authorization": f"Bearer {token}"},
            ) as answer:
                await answer.read()
                call.ended, call.status = time.time(), answer.status
                call.problem = answer.headers.get("effect-problem")
                call.effect_id = answer.headers.get("effect-id")
                # Any other state is no last word, since the gateway goes on by itself.
                call.state = answer.headers["effect-state"] if answer.ok else None
        return call
