"""The agent: a graph that prepares a callback, is checkpointed, and then books it."""

import os
import uuid
from contextlib import nullcontext
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier
from pathlib import Path
from typing import Literal, TypedDict

import httpx
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.errors import EmptyInputError
from langgraph.graph import START, StateGraph

from effect_client import Client, EffectError
from effect_client.langgraph import key

CRASH = 86
PATIENCE_SECONDS = 90  # reached only when something is broken


class Claim(TypedDict, total=False):
    claim: str
    note: str
    approved: bool
    outcome: str


@dataclass(frozen=True)
class Job:
    claim: str
    folder: Path
    gateway: str
    token: str
    tool: str  # its own address, for the controls
    route: Literal["gateway", "direct, new key", "direct, same key"] = "gateway"
    in_memory: bool = False
    resume: bool = False
    crash: Literal["before the call", "after the call"] | None = None
    note: str | None = None  # as if a model had been asked again
    together: Barrier | None = None


def work(job: Job, report: Connection) -> None:
    """A process's whole life. It sends how the run ended, unless it crashes."""

    def prepare(state: Claim) -> Claim:
        with (job.folder / "preparations").open("a") as log:
            print(state["claim"], file=log)
        bearer = {"Authorization": f"Bearer {job.token}"}
        found = _http().get(f"{job.gateway}/v1/grants", headers=bearer).raise_for_status()
        approved = any(grant["live"] for grant in found.json()["grants"])
        return {"note": "Call back about the claim.", "approved": approved}

    def book(state: Claim) -> Claim:
        if job.crash == "before the call":
            os._exit(CRASH)
        if not state["approved"]:
            return {"outcome": "not approved"}
        if job.together is not None:
            job.together.wait(PATIENCE_SECONDS)
        outcome = _send(job, {"claim": state["claim"], "note": job.note or state["note"]})
        if job.crash == "after the call":
            os._exit(CRASH)
        return {"outcome": outcome}

    graph = StateGraph(Claim).add_sequence([prepare, book]).add_edge(START, "prepare")
    saved = SqliteSaver.from_conn_string(str(job.folder / "checkpoints.db"))
    with nullcontext(InMemorySaver()) if job.in_memory else saved as saver:
        try:
            state = graph.compile(saver).invoke(
                None if job.resume else {"claim": job.claim},
                {"configurable": {"thread_id": job.claim}},
                durability="sync",
            )
            report.send(state["outcome"])
        except EmptyInputError:
            report.send("state lost")
        except EffectError as error:
            report.send(error.code)


def _send(job: Job, callback: dict[str, str]) -> str:
    if job.route == "gateway":
        client = Client(job.gateway, job.token, http=_http())
        answer = client.call("crm", "POST", "/callbacks", key=key("callback"), json=callback)
        if not answer.ok:
            raise RuntimeError(f"The tool answered {answer.status_code}: {answer.text}")
        return "replayed" if answer.replayed else "booked"
    own = key("callback") if job.route == "direct, same key" else str(uuid.uuid4())
    headers = {"Idempotency-Key": own}
    _http().post(f"{job.tool}/direct/callbacks", json=callback, headers=headers).raise_for_status()
    return "booked"


def _http() -> httpx.Client:
    return httpx.Client(timeout=PATIENCE_SECONDS, trust_env=False)
