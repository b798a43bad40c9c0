"""A SQL tool. Its statement, a second check of authority, the outcome and the receipt commit as
one transaction."""

import time
from datetime import datetime

from gateway.authority.policy.evaluator import PolicyEvaluator
from gateway.config.tools import SqlTool
from gateway.engine.capacity import Slot
from gateway.engine.carriers.interface import Attempt, AttemptResult
from gateway.model import decisions
from gateway.model.call import Call
from gateway.model.changes import outcomes
from gateway.model.changes.outcomes import Outcome
from gateway.model.effect import Effect
from gateway.model.messages import Answer
from gateway.model.probes import LookUp
from gateway.model.problems import Code, Problem
from gateway.model.states import Grounds, State
from gateway.store import effects
from gateway.store.postgres.database import Transaction
from gateway.store.postgres.endpoint import Endpoint
from gateway.store.postgres.errors import StoreError
from gateway.store.schema import privileges
from gateway.tools.redaction import Redactors
from gateway.tools.responses import BodyStream, once
from gateway.tools.sql import SqlSessions, StatementFailed


class SqlCarrier:
    def __init__(
        self,
        name: str,
        tool: SqlTool,
        max_answer_bytes: int,
        endpoint: Endpoint,
        evaluator: PolicyEvaluator,
    ) -> None:
        self.tool, self._max_answer_bytes, self._evaluator = tool, max_answer_bytes, evaluator
        self.redactors = Redactors(tool.credentials)
        self._sessions = SqlSessions(name, tool, endpoint)
        self.database = self._sessions.database

    async def attempt(self, attempt: Attempt) -> AttemptResult:
        call = attempt.call
        assert call is not None
        await attempt.slot.parse(call.parsed)
        try:
            return await self._evaluator.retry_on_new_policy(lambda: self._commit(attempt, call))
        except StatementFailed as failure:
            return AttemptResult(failure.outcome)
        except StoreError as error:
            # Also right where the commit's outcome is unknown: the release is guarded by the same
            # row, so it waits for that commit and gives way to it.
            return AttemptResult(Outcome(State.RELEASED, Grounds.ROLLED_BACK, note=str(error)))

    async def read(self, call: Call, slot: Slot) -> tuple[Answer, BodyStream | None]:
        await slot.parse(call.parsed)
        try:
            async with self.database.transaction(by_index=False) as tx:
                answer = await self._sessions.execute_read_only(
                    tx, call, call.terms.timeout_seconds
                )
        except StatementFailed as failure:
            if failure.outcome.answer is None:
                raise Problem(Code.UNAVAILABLE, failure.outcome.note) from None
            answer = failure.outcome.answer
        slot.hold_answer(len(answer.body))
        return answer, None

    async def look_up(
        self, effect: Effect, probe: LookUp | None, slot: Slot, now: datetime
    ) -> Outcome | None:
        """The effect's own row is all there is to know."""
        return None

    async def close(self) -> None:
        await self._sessions.close()

    async def _commit(self, attempt: Attempt, call: Call) -> AttemptResult:
        claimed, sessions, max_bytes = attempt.effect, self._sessions, self._max_answer_bytes
        async with self.database.transaction(by_index=False) as tx:
            execute = sessions.execute_read_only if call.is_read else sessions.execute
            try:
                answer = await execute(tx, call, attempt.deadline - time.monotonic())
            except StatementFailed as failure:
                if failure.outcome.state is State.FAILED:
                    # The refusal is final, so the rows that caused it must be too.
                    tx.wait_for_standby_on_exit()
                raise
            facts = await self._authorize(tx, call, claimed)
            outcome = Outcome(
                State.SUCCEEDED, Grounds.TOOL_ANSWERED, answer.start(max_bytes), facts=facts
            )
            change = outcomes.settle(claimed, claimed, outcome, tx.now)
            assert change is not None
            # Not with the commit, which must follow only a write that took hold.
            if await effects.write(tx, [change]) != [True]:
                note = "Another replica took the effect over, so this attempt was rolled back."
                raise StatementFailed(Outcome(State.RELEASED, Grounds.ROLLED_BACK, note=note))
        remainder = answer.body[max_bytes:]
        rest = BodyStream(once(remainder), lambda: None) if remainder else None
        return AttemptResult(outcome, rest, recorded=change.after)

    async def _authorize(
        self, tx: Transaction, call: Call, claimed: Effect
    ) -> dict[str, str | None]:
        """The second check. Gives what the receipt says of it."""
        privileges.scope_to_effect(tx, claimed)
        tx.queue_settings()
        evaluation = await self._evaluator.lock_and_read(tx, [call.identity], call.limited_as)
        (decision,) = await evaluation.decide_all([decisions.at_commit(call, claimed)])
        decision = decisions.confirm(decision, claimed)
        if not decision.allow:
            note = decisions.problem(decision, None).detail
            facts = {"policy_digest": evaluation.policy_digest, "rule": decision.rule}
            raise StatementFailed(Outcome(State.RELEASED, Grounds.DENIED, note=note, facts=facts))
        return {"policy_digest": evaluation.policy_digest, "grant_id": decision.grant}
