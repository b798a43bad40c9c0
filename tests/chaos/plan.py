"""What one run does."""

import random
from dataclasses import dataclass

# Each HTTP or MCP tool is named after its recovery mode.
TOOLS = ("sql", "none", "resend", "probe", "repeat", "receiver", "mcp-resend", "mcp-probe")
# These have rules for what they say under a 2xx. The others rely on the defaults.
RULED = ("resend", "repeat", "mcp-probe")
# These also have the operations of orders.py.
KEYED = ("sql", "resend", "probe")
# A probe tool that allows almost no time to settle. Only one aimed fault calls it.
HASTY_PROBE = "hasty"
# With the number of the last reload after it, the gateway sends this to every HTTP and MCP tool.
SECRET = "secret-of-reload-"
APPROVE_OVER = 900
MAX_AMOUNT = 1000


def declined(amount):
    """Every tool but `repeat` refuses these, so that some effects fail."""
    return amount % 50 == 13


@dataclass(frozen=True)
class Timing:
    """All in seconds."""

    lease: float = 1
    timeout: float = 1.5
    attach: float = 1
    settle: float = 6
    longest_freeze: float = 5
    slow_tool: float = 2
    hang_up: float = 4
    # Until recovery begins, typically. Twice the lease is the promise; this suits a busy machine.
    takeover: float = 15
    # Only a broken gateway runs into this one.
    patience: float = 60

    def __post_init__(self):
        # A probe and an operator are right only if nothing lands after the deadline plus `settle`.
        # A request can wait in a frozen replica and then in a slow tool.
        assert self.longest_freeze + self.slow_tool < self.timeout + self.settle


@dataclass(frozen=True)
class Plan:
    seed: int
    kinds: tuple[str, ...]  # of fault
    faults: int
    effects: int = 0  # the load goes on until this many have landed
    rate: float = 0  # new keys a second
    tools: tuple[str, ...] = TOOLS
    replicas: int = 3
    rough: bool = True  # tools misbehave now and then, and authority varies, between faults too
    timing: Timing = Timing()
    plants: tuple[str, ...] = ()

    def schedule(self):
        """Rounds of every kind, each round in its own order."""
        shuffler, order = random.Random(self.seed), []
        while len(order) < self.faults:
            order += shuffler.sample(self.kinds, len(self.kinds))
        return order[: self.faults]
