"""Which carrier serves each kind of tool."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gateway.authority.policy.evaluator import PolicyEvaluator
from gateway.config.http import HttpTool
from gateway.config.mcp import McpTool
from gateway.config.settings import Config
from gateway.config.tools import SqlTool
from gateway.engine.carriers.http import HttpCarrier
from gateway.engine.carriers.interface import Carrier, Carriers
from gateway.engine.carriers.mcp import McpCarrier
from gateway.engine.carriers.receiver import ReceiverCarrier
from gateway.engine.carriers.sql import SqlCarrier
from gateway.engine.carriers.ticket_signer import TicketSigner
from gateway.model.effect import Recovery
from gateway.store.mcp_mailbox import Mailbox
from gateway.store.postgres.database import Database

_PLAIN = (Recovery.NONE, Recovery.RESEND, Recovery.PROBE, Recovery.REPEAT)

# Given a tool's name and all that its carrier is made from, it finds that carrier or makes it.
Keep = Callable[[str, object, Callable[[], Carrier]], Carrier]


class ToolCarriers:
    def __init__(
        self,
        config: Config,
        gateway_name: str,
        database: Database,
        evaluator: PolicyEvaluator,
        signer: TicketSigner,
        keep: Keep,
    ) -> None:
        self.mcp: dict[str, McpCarrier] = {}  # they also relay what is no call
        self.databases: list[Database] = []  # of SQL tools
        self._own: dict[str, Carrier] = {}
        found: dict[tuple[str, Recovery], Carrier] = {}
        max_bytes = config.limits.max_answer_bytes

        for name, tool in config.tools.items():
            make: partial[Any]
            match tool:
                case HttpTool():
                    make = partial(HttpCarrier, name, tool, max_bytes)
                case McpTool():
                    make = partial(_with_mailbox, name, tool, max_bytes, database)
                case SqlTool():
                    make = partial(SqlCarrier, name, tool, max_bytes, database.endpoint, evaluator)
            carrier = self._own[name] = keep(name, make.args, make)
            if isinstance(carrier, SqlCarrier):
                found[name, Recovery.TRANSACTION] = carrier
                self.databases.append(carrier.database)
            if isinstance(carrier, HttpCarrier | McpCarrier):
                found.update({(name, recovery): carrier for recovery in _PLAIN})
                found[name, Recovery.RECEIVER] = ReceiverCarrier(carrier, gateway_name, signer)
            if isinstance(carrier, McpCarrier):
                self.mcp[name] = carrier
        self.all: Carriers = found

    def unlike(self, later: "ToolCarriers") -> set[str]:
        """The tools that have another carrier there, or none."""
        return {name for name, each in self._own.items() if later._own.get(name) is not each}


def _with_mailbox(name: str, tool: McpTool, max_bytes: int, database: Database) -> McpCarrier:
    return McpCarrier(name, tool, max_bytes, Mailbox(database))
