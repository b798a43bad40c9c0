"""/v1/policy. Auditors read and explain; operators also activate and compile."""

from typing import Any

from fastapi import Request, Response
from pydantic import BaseModel, Field

from gateway.admin import explain, policies
from gateway.admin.policies import PolicyVersion, PolicyView
from gateway.authority.access import OPERATORS
from gateway.authority.policy import bundles
from gateway.authority.policy.compiler import Source
from gateway.model.decisions import Phase
from gateway.model.problems import invalid
from gateway.model.request import exact_json
from gateway.web.api.routing import Body, Reasoned, TheAccess, Who, make_router, read_body

router = make_router("policy")

_BUNDLE = {
    media_type: {"schema": {"type": "string", "format": "binary"}}
    for media_type in ("application/gzip", "application/octet-stream")
}


class Chosen(Body):
    files: dict[str, str] | None = Field(
        default=None,
        description="Rego and data, by file name. The gateway compiles them with `opa`.",
        examples=[{"policy.rego": "package effects\n\ndecision := data.gateway.grants.decision"}],
    )
    version: str | None = Field(
        default=None, description="Instead of `files`: the start of a digest, or `default`."
    )

    def policy(self) -> Source | str | None:
        if self.files is None:
            return self.version
        if self.version is not None:
            raise invalid("Give `files` or `version`, not both.")
        return {name: text.encode() for name, text in self.files.items()}


class Activate(Chosen, Reasoned):
    pass


class Explain(Chosen):
    caller: str
    target: str = Field(examples=["/tools/crm/customers/7/callbacks"])
    method: str = "POST"
    headers: dict[str, str] = {}
    body: Any = Field(default=None, description="JSON; a string is taken as the body's own text.")
    phase: Phase | None = None
    time: str | None = Field(default=None, examples=["2031-01-31T17:00Z"])
    claims: dict[str, Any] | None = None
    user: str | None = None
    approved_by: str | None = None


class Explanation(BaseModel):
    policy: str
    input: dict[str, Any]
    decision: dict[str, Any]


@router.get("/policy")
async def active_policy(access: TheAccess, who: Who) -> PolicyView:
    return await policies.show(access, who)


@router.get("/policy/versions")
async def list_versions(access: TheAccess, who: Who) -> dict[str, list[PolicyVersion]]:
    return {"versions": await policies.find(access, who)}


@router.get("/policy/versions/{version}")
async def show_version(access: TheAccess, who: Who, version: str) -> PolicyView:
    return await policies.show(access, who, version)


@router.post("/policy/activate")
async def activate(access: TheAccess, who: Who, body: Activate) -> PolicyVersion:
    """Once this has answered, every replica decides by the policy."""
    if (policy := body.policy()) is None:
        raise invalid("Give `files` or `version`. A bundle goes to /v1/policy/bundle.")
    return await policies.activate(access, body.by(who), policy)


@router.post("/policy/bundle", openapi_extra={"requestBody": {"content": _BUNDLE}})
async def activate_bundle(
    request: Request, access: TheAccess, who: Who, reason: str | None = None
) -> PolicyVersion:
    """Activate the bundle that is this request's body."""
    await access.require(who, OPERATORS)  # before its body is read
    actor = Reasoned(reason=reason).by(who)
    return await policies.activate(access, actor, await read_body(request, bundles.MAX_BYTES))


@router.post("/policy/explain", response_model=Explanation)
async def explain_call(access: TheAccess, who: Who, body: Explain) -> Response:
    """Judge a made-up call, by the active policy unless another is given. Nothing is recorded."""
    sent = "" if body.body is None else body.body
    made_up = explain.MadeUpCall(
        body.caller,
        body.target,
        body.method,
        tuple(body.headers.items()),
        sent.encode() if isinstance(sent, str) else exact_json.canonical(sent),
        body.phase,
        body.time,
        exact_json.canonical(body.claims) if body.claims else None,
        body.approved_by,
        body.user,
    )
    explained = await explain.explain(access, who, made_up, body.policy())
    return Response(explained, media_type="application/json")
