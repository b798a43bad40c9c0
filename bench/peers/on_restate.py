"""A service whose handler has one step. The ingress deduplicates by Idempotency-Key."""

import restate
from restate.serde import BytesSerde
from tool_call import call_tool

crm = restate.Service("Crm")


@crm.handler(input_serde=BytesSerde(), output_serde=BytesSerde())
async def create_task(context: restate.Context, body: bytes) -> bytes:
    key, options = context.request().headers["x-key"], restate.RunOptions(serde=BytesSerde())
    return await context.run_typed("call", call_tool, options, key, body)


app = restate.app([crm])
