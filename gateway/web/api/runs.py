"""/v1/runs"""

from typing import Annotated

from fastapi import Query, Request
from pydantic import BaseModel, Field

from gateway.admin import runs
from gateway.admin.runs import RunPage, RunStory, RunView
from gateway.admin.views import EffectView
from gateway.engine.runs import Claim
from gateway.model import steps
from gateway.model.changes.runs import Ending, task
from gateway.model.problems import Code, Problem
from gateway.model.states import State
from gateway.store.search import Filter
from gateway.web import asgi
from gateway.web.api.routing import Body, TheAccess, Who, make_router, replica_of

router = make_router("runs")

_Worker = Annotated[str, Field(description="A UUID that the worker makes up for this attempt.")]


class Held(Body):
    id: str
    worker: _Worker


class Enter(Held):
    function: str | None = Field(default=None, description="With it, any worker can finish it.")
    input: str | None = Field(default=None, description="The function's, as JSON text.")
    undo_on_failure: bool = Field(default=False, description="For a function that fails for good.")
    wait_seconds: float = Field(default=0, ge=0, description="While another worker holds it.")


class Offer(Body):
    worker: _Worker
    functions: list[str] = Field(min_length=1, max_length=1000)


class Note(Held):
    step: str
    hint: str | None = None
    note: str = Field(description="JSON text.")


class End(Held):
    ending: Ending
    result: str = Field(default="null", description="JSON text: the result, or the error.")


class PickedUp(BaseModel):
    run: Claim | None


class Noted(BaseModel):
    note: str = Field(description="The step's note. An earlier one stands.")


@router.get("/runs")
async def list_runs(
    access: TheAccess,
    who: Who,
    state: State | None = None,
    caller: str | None = None,
    user: str | None = None,
    before: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> RunPage:
    """Newest first. An agent sees only its own."""
    where = Filter(caller or None, state=state, before=before or None, user=user or None)
    return await runs.find(access, who, where, limit)


@router.get("/runs/{run_id:path}")
async def show_run(
    access: TheAccess,
    who: Who,
    run_id: str,
    caller: str | None = None,
    user: str | None = None,
    after: Annotated[int, Query(ge=0, lt=2**63)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 1000,
) -> RunStory:
    """A run with its steps in order, by its own id or its effect's."""
    return await runs.show(access, who, run_id, caller or None, after, limit, user or None)


@router.post("/runs/claim")
async def claim(request: Request, who: Who, body: Enter) -> Claim:
    """Start a run, take it over, or find it finished. `in_progress` while another holds it."""
    replica = replica_of(request)
    if replica.draining:
        raise Problem(Code.UNAVAILABLE, "This gateway is shutting down. Ask another.")
    to_run = task(
        body.function, body.input, body.undo_on_failure, replica.config.limits.max_nesting
    )
    trace_id = asgi.trace_id(request.scope)
    return await replica.runs.claim(who, body.id, body.worker, to_run, trace_id, body.wait_seconds)


@router.post("/runs/pick-up")
async def pick_up(request: Request, who: Who, body: Offer) -> PickedUp:
    """Take over one of the caller's unfinished runs of these functions, if there is one."""
    return PickedUp(run=await replica_of(request).runs.pick_up(who, body.worker, body.functions))


@router.post("/runs/heartbeat")
async def heartbeat(request: Request, who: Who, body: Held) -> dict[str, str]:
    """Renew the worker's lease."""
    await replica_of(request).runs.heartbeat(who, body.id, body.worker)
    return {"status": "ok"}


@router.post("/runs/note")
async def note(request: Request, who: Who, body: Note) -> Noted:
    """Close a step that had no effect with what the worker saw there, for later attempts."""
    step_ref = steps.checked(body.id, body.step, body.worker, body.hint)
    return Noted(note=await replica_of(request).runs.note(who, step_ref, body.note))


@router.post("/runs/end")
async def end(request: Request, who: Who, body: End) -> RunView:
    """End the worker's attempt."""
    run = await replica_of(request).runs.end(who, body.id, body.worker, body.ending, body.result)
    return RunView.of(EffectView.of(run))
