"""effect-gateway check --tool"""

import asyncio
import os
import sys
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing, nullcontext

import typer

from gateway.admin import ticket_keys
from gateway.check import receiver_tool
from gateway.check.config import check_sql_tools_login
from gateway.check.sample import UNIQUE, Finding, Sample
from gateway.check.tool import check_http, check_sql
from gateway.cli import common
from gateway.cli.common import say
from gateway.config.http import HttpTool
from gateway.config.settings import Config
from gateway.config.tools import SqlTool
from gateway.engine.carriers.http import HttpCarrier
from gateway.model.call import Call
from gateway.model.effect import Recovery
from gateway.model.errors import GatewayError
from gateway.model.problems import shown
from gateway.replica import process
from gateway.store.postgres.endpoint import Endpoint
from gateway.tools.sql import SqlSessions

_REASON = "check --tool"
_VERDICTS = {True: "ok", False: "FAILED", None: "note"}


def try_tool(
    config: Config,
    name: str,
    request: str | None,
    headers: list[str],
    data: str,
    read_back: str | None,
    yes: bool,
    bad_data: str | None = None,
) -> None:
    tool = config.tools.get(name)
    if tool is None:
        known = ", ".join(config.tools) or "none"
        raise GatewayError(f"There is no tool {shown(name)}. Configured: {known}.")
    if not isinstance(tool, HttpTool | SqlTool):
        raise GatewayError("Only HTTP and SQL tools can be tried.")
    if request is None:
        example = next((each.match for each in tool.operations.values()), "POST /tasks")
        raise GatewayError(f"Give a sample, such as: --request '{example}' --data '{{...}}'")
    sample = Sample.parse(config, name, request, headers, common.given(data))
    call = asyncio.run(sample.call())
    recovery = call.terms.recovery
    read = None if read_back is None else _read_back(config, name, read_back, headers)
    if read and isinstance(tool, SqlTool):
        raise GatewayError("--read-back is for HTTP tools. A statement is rolled back.")
    needs_database, bad = recovery in (Recovery.RECEIVER, Recovery.TRANSACTION), None
    if bad_data is not None:
        if needs_database:
            raise GatewayError("--bad-data tries a tool's rules, so not a SQL or receiver tool.")
        bad = Sample.parse(config, name, request, headers, common.given(bad_data))
        asyncio.run(bad.call())
        if read and UNIQUE.encode() in sample.request.body and bad.filled("") == bad.request:
            raise GatewayError(f"Put {UNIQUE} in --bad-data too, or the read-back cannot see it.")
    where = tool.url if isinstance(tool, HttpTool) else "the gateway's database"
    say(f"This causes real effects at {where}. Use a test deployment of the tool.")
    if not yes and not (sys.stdin.isatty() and typer.confirm("Go on?", err=True)):
        raise GatewayError("Nothing was sent. To go on without being asked, give --yes.")

    with (
        common.database(config, may_migrate=False) if needs_database else nullcontext() as endpoint
    ):
        if endpoint is not None:
            common.run_at(config, endpoint, check_sql_tools_login)
        passed = asyncio.run(report(findings(sample, call, endpoint, read, bad)))
    verdict = "keeps" if passed else "was not shown to keep"
    subject = f"{call.request.method} {sample.request.path}" if read else call.action
    if passed and recovery is Recovery.RECEIVER and read is None:
        say(f"{call.action} speaks the receiver protocol. Its writes were not checked.")
    elif isinstance(tool, HttpTool) and tool.profile_name and not needs_database:
        verdict = "behaves" if passed else "was not shown to behave"
        say(f"{subject} {verdict} as the profile {tool.profile_name} and the tool's settings say.")
    else:
        say(f'{subject} {verdict} the promise of recovery = "{recovery}".')
    raise typer.Exit(0 if passed else 1)


def _read_back(config: Config, name: str, given: str, headers: list[str]) -> Sample:
    """A read by POST has its body after the path."""
    words = given.split(maxsplit=2)
    body = words.pop() if len(words) == 3 and words[0].upper() == "POST" else ""
    read = Sample.parse(config, name, " ".join(words), headers, os.fsencode(body))
    asyncio.run(read.require_read())
    return read


async def report(found: AsyncGenerator[Finding]) -> bool:
    """Stop at the first failure: a tool that is not what it should be may act on every request."""
    async with aclosing(found):
        async for finding in found:
            print(f"{_VERDICTS[finding.passed]:7}{common.plain(finding.claim)}", flush=True)
            if finding.passed is False:
                if finding.evidence:
                    print(f"{'':7}{common.plain(finding.evidence)}")
                return False
    return True


async def findings(
    sample: Sample,
    call: Call,
    endpoint: Endpoint | None,
    read: Sample | None = None,
    bad: Sample | None = None,
) -> AsyncGenerator[Finding]:
    config, tool = sample.config, sample.config.tools[sample.tool]
    async with AsyncExitStack() as stack:
        if isinstance(tool, SqlTool):
            assert endpoint is not None
            statements = SqlSessions(sample.tool, tool, endpoint)
            stack.push_async_callback(statements.close)
            found = check_sql(sample, statements)
        else:
            assert isinstance(tool, HttpTool)
            carrier = HttpCarrier(sample.tool, tool, config.limits.max_answer_bytes)
            stack.push_async_callback(carrier.close)
            if endpoint is None:
                found = check_http(sample, carrier, read, bad)
            else:
                started = await stack.enter_async_context(process.start(config, endpoint))
                stack.push_async_callback(started.drain)
                running = started.current
                await ticket_keys.register(running.access, actor := common.actor(_REASON))
                found = receiver_tool.run(sample, read, carrier, running, actor)
        async for finding in await stack.enter_async_context(aclosing(found)):
            yield finding
