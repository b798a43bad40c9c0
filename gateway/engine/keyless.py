"""Keys for the calls that an API's SDK sends without one, which its profile names.

Such a request is its own business key, so the SDK's retry meets the first effect. It is a new
intent only once that effect has failed, or the API shows that its work was undone.
"""

from msgspec.structs import replace

from gateway.engine.capacity import Slot, aside
from gateway.engine.carriers.http import HttpCarrier
from gateway.engine.carriers.interface import Carriers
from gateway.engine.perform import Performer, Reply
from gateway.model import expressions
from gateway.model.answers.classifier import Parts
from gateway.model.call import Call
from gateway.model.effect import Effect, Recovery
from gateway.model.messages import Request
from gateway.model.problems import Code, Problem
from gateway.model.states import State


class KeylessCalls:
    def __init__(self, performer: Performer, carriers: Carriers) -> None:
        self._performer, self._carriers = performer, carriers

    async def perform(self, call: Call, slot: Slot) -> Reply:
        """It is admitted first, so only a caller who may have the replay makes us ask the tool."""
        assert call.intent is not None
        last: Effect | None
        try:
            reply = await self._performer.perform(call, slot)
            if not reply.replayed:
                return reply
            if reply.rest is not None:
                reply.rest.close()
            last = reply.effect
        except Problem as problem:
            if problem.code is not Code.RESULT_UNAVAILABLE:
                raise
            last = problem.effect
        assert last is not None
        slot.answer.clear()
        await slot.parse(call.parsed)
        if last.state is State.FAILED or await self._is_undone(call, last, slot):
            call = replace(call, intent=replace(call.intent, undone=last.id))
        return await self._performer.perform(call, slot)

    async def _is_undone(self, again: Call, done: Effect, slot: Slot) -> bool:
        carrier, request = self._carriers[again.tool, Recovery.NONE], again.request
        assert isinstance(carrier, HttpCarrier)
        calls = carrier.tool.calls_like(request, again.content)
        if calls is None or (undone := calls.undone) is None:
            return False
        path = request.path.rstrip("/").rsplit("/", undone.levels_up)[0]
        look_up = Request("GET", path, "", request.headers, b"")
        seconds, user = again.terms.timeout_seconds, again.identity.user_name
        answer = await carrier.fetch(look_up, seconds, slot.answer, user)
        slot.answer.clear()
        if answer is not None:
            parts = Parts(done, answer, None)
            if await aside(len(answer.body), lambda: expressions.holds(undone.when, parts)):
                return True
            if expressions.holds(undone.not_when, parts):
                return False
        raise Problem(
            Code.UNAVAILABLE,
            f"The same request has succeeded before, and GET {path} did not show whether this is "
            "a retry of it. Nothing was sent. Try again, or give a new call an Idempotency-Key.",
        )
