"""A server's responses and the gateway's refusals, fitted to the client that asked. No I/O."""

from typing import Any

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from effect_client.protocol import mcp_meta, model_text
from effect_client.protocol.problems import Next
from gateway.model import jsonrpc, mcp
from gateway.model.effect import Effect
from gateway.model.jsonrpc import Id, Malformed, Members, Message
from gateway.model.messages import JSON_HEADERS, RECORD, RESOLVED_BY, Answer, Headers, header
from gateway.model.problems import Code, Problem
from gateway.model.states import State
from gateway.tools.redaction import MARK
from gateway.web import problems
from gateway.web.mcp import inbound

_ASK_AGAIN = "A call with the very same arguments is safe: it only asks what became of it."
_WORDS = {
    State.SUCCEEDED: model_text.DONE,
    State.FAILED: model_text.REFUSED,
    State.PENDING: model_text.WAITING,
    State.RUNNING: model_text.UNFINISHED,
    State.SUSPENDED: model_text.UNFINISHED,
    State.IN_DOUBT: model_text.UNKNOWN,
}
# An older client ends its session at any other status, and a newer one hides the body.
_KEEP_THEIR_STATUS = (Code.UNAUTHENTICATED, Code.NOT_FOUND)
_BAD_REQUESTS = (400, 404, 405, 406, 413, 415)


class McpClientInfo(msgspec.Struct):
    """As much as is known of the request that is being answered."""

    id: Id | UnsetType | None = UNSET
    method: str | None = None
    version: str = mcp.UNNAMED_VERSION
    keyed_by_arguments: bool = False
    is_step: bool = False  # of a run, which stops at a text that begins with the verdict

    def result(self, members: Members, status: int = 200, added: Headers = ()) -> Answer:
        if mcp.is_stateless(self.version):
            members = jsonrpc.raws({"resultType": "complete"}) | members
        return _answer(jsonrpc.result(self.id, members), status, added)

    def empty_list(self, name: str) -> Answer:
        unshared = {"cacheScope": "private", "ttlMs": 0} if mcp.is_stateless(self.version) else {}
        return self.result(jsonrpc.raws({name: [], **unshared}))

    def passed_on(
        self, answer: Answer, effect: Effect | None = None, replayed: bool = False
    ) -> Answer:
        """The server's response, under this request's id."""
        if effect and (how := header(answer.headers, RESOLVED_BY)):
            raise _resolved(effect, how, answer)
        response = mcp.response_in(answer.body)
        if response is None or answer.status not in (200, *_BAD_REQUESTS):
            raise _turned_away(answer.status, effect)
        meta, added = _own_meta(effect, replayed)
        if MARK in answer.headers:
            meta, added = meta | {mcp_meta.PREFIX + MARK[0]: True}, (*added, MARK)
        if response.result is None:
            error = dict(response.error or {})
            if meta and (bytes(error.get("data", b"{")).startswith(b"{")):
                error["data"] = jsonrpc.raw(_with_meta(jsonrpc.inner(error, "data"), meta))
            status = 200 if replayed else answer.status
            return _answer(replace(response, id=self.id, error=error), status, added)
        result = _with_meta(response.result, meta)
        if "cacheScope" in result:  # another caller may not be allowed to see it
            result["cacheScope"] = jsonrpc.raw("private")
        if "capabilities" in result:
            result["capabilities"] = inbound.without_tasks(jsonrpc.inner(result, "capabilities"))
        if effect and effect.state is State.SUSPENDED:
            if not mcp.is_stateless(self.version):
                detail = f"It waits for an answer that takes the revision {mcp.STATELESS_VERSION}."
                raise Problem(Code.IN_PROGRESS, detail, effect)
            result = mcp.as_asked(result, effect)
        return self.result(result, added=added)

    def refused(self, problem: Problem) -> Answer:
        plain = problems.answer(problem)
        document = msgspec.json.decode(plain.body)
        del document["error"]  # JSON-RPC has its own
        added = tuple(pair for pair in plain.headers if pair[0] != "content-type")
        asked = isinstance(self.id, Id) and self.method is not None
        status = 200 if asked and problem.code not in _KEEP_THEIR_STATUS else plain.status
        if isinstance(problem, Malformed):
            code = problem.error_code
            status = status if code in (jsonrpc.INVALID_PARAMS, jsonrpc.METHOD_NOT_FOUND) else 400
            if code == jsonrpc.METHOD_NOT_FOUND and mcp.is_stateless(self.version):
                status = 404  # which to a client with a session would mean that it has ended
            if problem.code is Code.TOO_LARGE:
                status = plain.status
        elif self.method == mcp.CALL and status == 200:
            meta, _ = _own_meta(problem.effect, problem.members.get("resolved_by") is not None)
            text = {"type": "text", "text": self._words(problem)}
            result = {
                "content": [text],
                "isError": True,
                "_meta": meta | {mcp_meta.PROBLEM: document},
            }
            return self.result(jsonrpc.raws(result), added=added)
        elif problem.code.next is Next.FIX_REQUEST:
            code = jsonrpc.INVALID_REQUEST
        else:
            code = jsonrpc.INTERNAL_ERROR if plain.status >= 500 else plain.status
        error = jsonrpc.error(self.id if asked else None, code, problem.detail, data=document)
        return _answer(error, status, added)

    def _words(self, problem: Problem) -> str:
        """A model cannot choose its key, so whatever it repeats may be a new effect."""
        effect = problem.effect
        words = _WORDS.get(effect.state) if effect else None
        if problem.members.get("business_key"):
            words = model_text.NOT_SENT
        elif effect and effect.undone_by:
            # Without the detail, which may advise sending the first request again.
            return f"{model_text.UNDONE} (effect {effect.id})"
        elif words is None and problem.code is Code.UNAVAILABLE and (not effect or effect.restarts):
            words = model_text.UNFINISHED  # an earlier call under this key may have had its effect
        parts = [words or model_text.NOT_DONE, problem.detail]
        if (said := problem.members.get("tool_answer")) and self.is_step:
            parts.append(f"The tool said: {said}\n{model_text.STILL_UNKNOWN}")
        elif said:
            parts[0] = f"{said}\n\n{parts[0]}"
        if words and self.keyed_by_arguments and problem.code.next is not Next.STOP:
            parts.append(_ASK_AGAIN)
        return " ".join([*parts, f"(effect {effect.id})"] if effect else parts)


def _resolved(effect: Effect, how: str, answer: Answer) -> Problem:
    """It happened, and the tool's own result is lost. A client would reject any other as its."""
    is_found = how == "probe" or RECORD in answer.headers
    found = f" It found: {answer.body[:2000].decode(errors='replace')}" if is_found else ""
    who = "A look-up" if how == "probe" else "An operator"
    detail = f"{who} confirmed that it happened.{found}"
    return Problem(Code.RESULT_UNAVAILABLE, detail, effect, resolved_by=how)


def _turned_away(status: int, effect: Effect | None) -> Problem:
    if status == 404:
        detail = "The server has no such session, or no endpoint at the tool's url."
        return Problem(Code.NOT_FOUND, detail, effect)
    hint = ""
    if status in (401, 403):
        hint = " An operator must check the tool's `headers` or `auth`."
    elif 300 <= status < 400:
        hint = " Redirects are not followed: an operator must correct the tool's `url`."
    return Problem(Code.TOOL_UNREACHABLE, f"The server answered with {status}.{hint}", effect)


def _own_meta(effect: Effect | None, replayed: bool) -> tuple[dict[str, Any], Headers]:
    added = (
        *(effect.headers if effect else ()),
        *([("idempotent-replayed", "true")] if replayed else []),
    )
    meta: dict[str, Any] = (
        {mcp_meta.EFFECT_ID: effect.id, mcp_meta.STATE: effect.state} if effect else {}
    )
    return meta | ({mcp_meta.REPLAYED: True} if replayed else {}), added


def _with_meta(members: Members, meta: dict[str, Any]) -> Members:
    """A server cannot forge the gateway's members of `_meta`."""
    merged = inbound.foreign(jsonrpc.inner(members, "_meta")) | jsonrpc.raws(meta)
    return members | ({"_meta": jsonrpc.raw(merged)} if merged or "_meta" in members else {})


def _answer(message: Message, status: int, added: Headers) -> Answer:
    return Answer(status, (*JSON_HEADERS, *added), message.encode())
