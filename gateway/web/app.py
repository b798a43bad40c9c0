"""The ASGI application: the proxy, and FastAPI for everything else."""

import asyncio
from collections.abc import Callable
from functools import cache
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import iter_route_contexts
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.config.mcp import McpTool
from gateway.config.settings import Config
from gateway.engine.capacity import API
from gateway.model.errors import GatewayError
from gateway.model.problems import Code, Problem, invalid
from gateway.model.request.paths import METHODS
from gateway.replica.gauges import Gauges
from gateway.replica.replica import Replica
from gateway.web import asgi, console, docs_page, problems, proxy
from gateway.web import metrics as metrics
from gateway.web.api import (
    authority,
    effects,
    policy,
    recalls,
    receipts,
    reconcile,
    report,
    runs,
    signing_keys,
    tickets,
    users,
    webhooks,
)
from gateway.web.api.routing import problem_response, replica_of
from gateway.web.mcp import inbound
from gateway.web.mcp import proxy as mcp_proxy


def routes() -> FastAPI:
    """All but the proxies and /metrics. Each request brings its replica."""
    api = FastAPI(
        title="Effect Gateway",
        version=version("effect-gateway"),
        description="Tool calls go to `/tools/{tool}/{path}`. These routes are everything else.",
        docs_url=None,
        redoc_url=None,
        exception_handlers={
            GatewayError: _refuse,
            RequestValidationError: _refuse,
            HTTPException: _refuse,
        },
    )
    api.include_router(effects.router)
    api.include_router(runs.router)
    api.include_router(recalls.router)
    api.include_router(authority.router)
    api.include_router(users.router)
    api.include_router(policy.router)
    api.include_router(receipts.router)
    api.include_router(reconcile.router)
    api.include_router(report.router)
    api.include_router(signing_keys.router)
    api.include_router(webhooks.router)
    api.include_router(tickets.router)
    api.include_router(tickets.for_tools)
    console.mount(api)
    render_once = cache(lambda: docs_page.page(api.openapi()))

    @api.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return await asyncio.to_thread(render_once)

    @api.get("/healthz", tags=["platform"])
    async def healthz() -> dict[str, str]:
        """The process is alive. It says nothing of the database."""
        return {"status": "ok"}

    @api.get("/readyz", tags=["platform"])
    async def readyz(request: Request) -> dict[str, str]:
        """It holds its lease, its database has room, and it takes new work."""
        replica = replica_of(request)
        if not replica.ready:
            cause = "cannot write to its database"
            if replica.draining:
                cause = "is shutting down"
            elif not replica.disk.has_space:
                cause += ", which has no room"
            raise Problem(Code.UNAVAILABLE, f"This gateway {cause}.")
        return {"status": "ok"}

    list(iter_route_contexts(api.routes))  # or the first request would hold all up to build them
    return api


def build(api: FastAPI, replica: Replica, gauges: Gauges) -> ASGIApp:
    tools, servers = proxy.Proxy(replica), mcp_proxy.McpProxy(replica)
    scrape = metrics.route(replica, gauges)

    def choose(scope: Scope) -> tuple[ASGIApp, str]:
        path: bytes = scope["raw_path"]
        if path.startswith(proxy.PREFIX):
            return tools, path.split(b"/", 3)[2].decode()
        if path.startswith(mcp_proxy.PREFIX):
            return servers, path.split(b"/", 3)[2].decode()
        if path == metrics.PATH and scope["method"] in ("GET", "HEAD"):
            return scrape, API
        return servers.sign_in.metadata if servers.sign_in.is_for_metadata(scope) else api, API

    return _application(replica, choose)


def build_for_tool(replica: Replica, name: str) -> ASGIApp:
    """For the tool's own port, which has nothing else of the gateway."""
    chosen = proxy.Proxy(replica, only=name), name
    return _application(replica, lambda scope: chosen)


async def closed_port(scope: Scope, receive: Receive, send: Send) -> None:
    """For a request on a connection that has outlasted its port."""
    problem = Problem(Code.UNAVAILABLE, "No tool has this port any more. Nothing was sent.")
    await asgi.send_whole(send, problems.answer(problem), (("connection", "close"),))


def _application(replica: Replica, choose: Callable[[Scope], tuple[ASGIApp, str]]) -> ASGIApp:
    """`choose` also names the tool, whose connections then outlast a reload for this request."""
    under_way = replica.requests

    async def application(scope: Scope, receive: Receive, send: Send) -> None:
        scope["replica"] = replica
        chosen, tool = choose(scope)
        under_way[tool] += 1
        try:
            await chosen(scope, receive, send)
        except asyncio.CancelledError:
            # A stream that outlasts the drain is cut, which is no fault to log.
            if not replica.draining:
                raise
        finally:
            under_way[tool] -= 1
            if not under_way[tool]:
                del under_way[tool]

    return application


def known_actions(config: Config) -> set[str]:
    return {
        f"{name}.{operation}"
        for name, tool in config.tools.items()
        for operation in (
            *tool.operations,
            *(inbound.READING if isinstance(tool, McpTool) else map(str.lower, METHODS)),
        )
    }


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        faults = (
            f"{'.'.join(map(str, fault['loc']))[:100]}: {fault['msg']}"
            for fault in error.errors()[:5]
        )
        error = invalid(f"{'; '.join(faults)}.")
    elif isinstance(error, HTTPException):
        error = Problem(
            Code.NOT_FOUND if error.status_code in (404, 405) else Code.REQUEST_INVALID,
            f"{error.detail}. Tools are at /tools/TOOL/PATH or /mcp/TOOL; /docs lists the other "
            "routes. An SDK that takes no base path needs the tool's own port (`listen`). If a "
            "tool's redirect led here, the call before it was answered: do not repeat that one.",
        )
    return problem_response(error)
