"""The replicas' gateway.toml."""

from tests.chaos.plan import HASTY_PROBE, KEYED, RULED, SECRET
from tests.chaos.records import UNDO
from tests.support.issuer import AUDIENCE

_INSERT = (
    'sql = "insert into payments (ref, caller, amount) values (:ref, :caller, :amount) '
    'returning id"'
)
_SERVER = """
[server]
name = "chaos"
database_url = "${{DATABASE_URL}}"
sql_tools_database_url = "${{TOOLS_DATABASE_URL}}"
lease_seconds = {timing.lease}
attach_seconds = {timing.attach}

[oidc.corp]
issuer = "{issuer_url}"
audience = "{audience}"
caller_claim = "act.sub"

[tools.sql]
kind = "sql"
timeout_seconds = {timing.timeout}
[tools.sql.operations.pay]
match = "POST /payments"
subject = "body.ref"
{insert}
{undo}
"""

_HTTP_TOOL = """
[tools.{name}]
url = "{url}/{name}"
timeout_seconds = {timing.timeout}
settle_seconds = {settle}
backoff_seconds = 0.1
headers = {{ X-Secret = "{secret}" }}
{recovery}
{rules}
[tools.{name}.operations.act]
subject = "body.ref"
{operation}
{undo}
"""
_RULES = """
released_when = "body.error == 'ratelimited'"
failed_when = "body.error == 'declined'"
succeeded_when = "body.ok"
"""
_PROBE = (
    'recovery = "probe"\nprobe = { request = "GET /payments/{upstream_key}", found = "status" }'
)
_RECOVERY = {
    "none": 'recovery = "none"',
    "resend": 'recovery = "resend"\ndedup_window_seconds = 86400\n'
    'replay_header = "Idempotent-Replayed"',
    "probe": _PROBE,
    HASTY_PROBE: _PROBE,
    "repeat": 'recovery = "repeat"',
    "receiver": 'recovery = "receiver"',
}
_MCP_RECOVERY = {
    "mcp-resend": 'kind = "mcp"\nrecovery = "resend"\ndedup_window_seconds = 86400',
    "mcp-probe": 'kind = "mcp"\nrecovery = "probe"\n'
    'probe = { tool = "find", arguments = { key = "{upstream_key}" }, found = "body.items" }',
}
_CALLBACK = 'match = "POST /customers/{customer}/callbacks"\nkey = ["path.customer"]'
_OPERATIONS = {"none": _CALLBACK, **dict.fromkeys(_MCP_RECOVERY, "")}

# An undo is one more entry in its tool's ledger, so every fault and rule of an effect meets it too.
_UNDO_REF = "{body.ref}" + UNDO
_UNDO_BODY = f'{{ ref = "{_UNDO_REF}", caller = "{{body.caller}}", amount = "{{body.amount}}" }}'
_UNDO = f'undo = {{ request = "POST /payments", body = {_UNDO_BODY} }}'
_UNDOS = {
    "none": _UNDO.replace("/payments", f"/customers/{_UNDO_REF}/callbacks"),
    **dict.fromkeys(_MCP_RECOVERY, f'undo = {{ tool = "act", arguments = {_UNDO_BODY} }}'),
}

# Two users' calls to this are one and the same request to the gateway.
_NOTE = """
[tools.probe.operations.note]
match = "POST /note"
subject = "body.ref"
ignore = ["body.ref", "body.caller"]
"""

_BY_ORDER = """
[tools.{name}.operations.refund]
match = "POST /refund"
key = ["body.order"]
{work}
[tools.{name}.operations.pay_out]
match = "POST /pay_out"
key = ["body.order"]
key_scope = "tool"
{work}
[tools.{name}.operations.cancel]
match = "POST /cancel"
key = ["body.order"]
subject = "body.order"
superseded_by = ["resume"]
ignore = ["body.ref"]
{work}
[tools.{name}.operations.resume]
match = "POST /resume"
subject = "body.order"
{work}
"""


def configuration(timing, tools_url, issuer_url, reloads):
    """Each reload changes the secret of every HTTP and MCP tool, and replaces a spare tool."""
    server = _SERVER.format(
        timing=timing, issuer_url=issuer_url, audience=AUDIENCE, insert=_INSERT, undo=_UNDO
    )
    spare = f'[tools.spare-{reloads}]\nurl = "{tools_url}/spare"\n'
    by_order = "".join(_BY_ORDER.format(name=n, work=_INSERT * (n == "sql")) for n in KEYED)
    return server + _tools(timing, tools_url, f"{SECRET}{reloads}") + by_order + _NOTE + spare


def _tools(timing, tools_url, secret):
    return "".join(
        _HTTP_TOOL.format(
            name=name,
            url=tools_url,
            timing=timing,
            settle=0.2 if name == HASTY_PROBE else timing.settle,
            secret=secret,
            recovery=recovery,
            undo=_UNDOS.get(name, _UNDO),
            rules=_RULES * (name in RULED),
            operation=_OPERATIONS.get(name, 'match = "POST /payments"'),
        )
        for name, recovery in (_RECOVERY | _MCP_RECOVERY).items()
    )
