"""What a run leaves behind for the checker. Times are those of this machine's clock."""

from collections import Counter
from dataclasses import dataclass, field

# After an effect's ref, this names its undo in every ledger.
UNDO = "-undo"


@dataclass(slots=True)
class Call:
    """One request, and what its caller was told."""

    amount: int
    sent: float
    ended: float | None = None  # None where no answer came
    status: int | None = None
    problem: str | None = None
    state: str | None = None
    effect_id: str | None = None
    landing_id: int | None = None  # the ledger entry that a success named
    caller: str | None = None
    key: str | None = None
    taken_by: str | None = None  # the state of another request's effect, which has its business key

    @property
    def succeeded(self):
        refused = self.state in ("failed", "released")  # by a rule, whatever the status
        return self.status is not None and 200 <= self.status < 300 and not refused


@dataclass(slots=True)
class Intent:
    """One key of one caller or user. `ref` travels in the payload, and names it in every ledger.

    An undo is one too. Its calls are the requests for it.
    """

    ref: str
    caller: str
    tool: str
    key: str
    amount: int
    calls: list[Call] = field(default_factory=list)
    stuck: bool = False  # its caller kept asking, and has no final answer
    must_land: bool = False  # it has every right to succeed, as after healing or a correction
    approvals_sent: dict[str, float] = field(default_factory=dict)  # each person's first
    approved: bool = False
    rejected: bool = False
    cancel_sent: bool = False
    cancelled: bool = False
    operation: str | None = None  # with `order`, for one of orders.py
    order: str | None = None
    looks: list[tuple[float, float, str | None]] = field(default_factory=list)  # see `Staff.look`


@dataclass(frozen=True, slots=True)
class Landing:
    """An entry in a tool's own ledger: the effect happened."""

    id: int
    ref: str
    amount: int
    time: float


@dataclass(frozen=True, slots=True)
class DroppedJob:
    """A tool answered that it had accepted the call, and never carried it out."""

    ref: str
    amount: int
    effect_id: str


@dataclass(frozen=True, slots=True)
class Reload:
    """Every replica had said by then that it uses this secret for its tools."""

    secret: int  # each is greater than the last
    returned: float


@dataclass(frozen=True, slots=True)
class Revocation:
    caller: str  # or user
    returned: float
    sql_landings: frozenset[int]  # the caller's, read from the ledger as soon as it returned


@dataclass(frozen=True, slots=True)
class Silence:
    """The replica that was running `ref` was killed, frozen or cut off."""

    ref: str
    time: float


@dataclass(frozen=True, slots=True)
class Outage:
    """The database was away for at least this span."""

    began: float
    ended: float


@dataclass(frozen=True, slots=True)
class Receipt:
    id: int
    type: str
    time: float
    authority_version: int
    caller: str | None = None
    effect_id: str | None = None
    revision: int | None = None
    state: str | None = None
    lacks_approvals: bool = False


@dataclass(frozen=True, slots=True)
class Signed:
    """A line of the export that records a change to an effect."""

    effect_id: str
    type: str
    state: str


@dataclass(frozen=True, slots=True)
class Effect:
    """The gateway's last word on a key."""

    id: str
    ref: str
    state: str


@dataclass
class Stream:
    """Each receipt is given by a digest."""

    followed: list[bytes]  # what a reader got from the API, through the faults
    exported: list[bytes]
    complaint: str | None  # of `receipts verify`


@dataclass
class Evidence:
    intents: list[Intent] = field(default_factory=list)
    landings: list[Landing] = field(default_factory=list)
    arrivals: Counter = field(default_factory=Counter)  # requests that reached a tool, by ref
    dropped: list[DroppedJob] = field(default_factory=list)
    failures_under_2xx: int = 0
    effects: list[Effect] = field(default_factory=list)
    receipts: list[Receipt] = field(default_factory=list)  # in the order of writing
    signed: list[Signed] = field(default_factory=list)
    revocations: list[Revocation] = field(default_factory=list)
    approve_over: dict[str, int] = field(default_factory=dict)  # by caller
    approvals_needed: dict[str, int] = field(default_factory=dict)  # by caller, if more than one
    users: set[str] = field(default_factory=set)
    reloads: list[Reload] = field(default_factory=list)
    secrets: dict[str, int] = field(default_factory=dict)  # by ref, the oldest that a tool got
    budgets: dict[str, int] = field(default_factory=dict)  # by caller, for each month in UTC
    faults_planned: Counter = field(default_factory=Counter)
    faults_struck: Counter = field(default_factory=Counter)
    mishaps: list[str] = field(default_factory=list)  # a replica ended badly, say
    silences: list[Silence] = field(default_factory=list)
    outages: list[Outage] = field(default_factory=list)
    lease_seconds: float = 1
    takeover_seconds: float = 2  # a bound on the median
    minimum_successes: int = 0
    stream: Stream | None = None
