"""A workflow of one step, named by the key, behind plain ASGI."""

import os
import sys

import uvicorn
import uvloop
from dbos import DBOS, SetWorkflowID
from starlette.requests import Request
from starlette.responses import Response
from tool_call import call_tool

DBOS(
    config={
        "name": "bench",
        "system_database_url": os.environ["DATABASE_URL"],
        "log_level": "WARNING",
    }
)
step = DBOS.step()(call_tool)


@DBOS.workflow()
async def create_task(key, body):
    return await step(key, body)


async def app(scope, receive, send):
    request, answer = Request(scope, receive), b""
    if request.method == "POST":
        key, body = request.headers["idempotency-key"], await request.body()
        with SetWorkflowID(key):
            answer = await create_task(key, body)
    await Response(answer, media_type="application/json")(scope, receive, send)


async def main():
    DBOS.launch()  # inside the loop, so that a recovered workflow runs on it
    options = {"lifespan": "off", "log_level": "warning", "timeout_graceful_shutdown": 5}
    await uvicorn.Server(uvicorn.Config(app, port=int(sys.argv[1]), **options)).serve()


uvloop.run(main())
