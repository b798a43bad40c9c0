"""What PostgreSQL holds for the gateway: effects, keys, requests, authority and the log."""

from unittest.mock import patch

import msgspec
from msgspec.structs import replace

from gateway.engine.admission import key_lookups
from gateway.model.decisions import Decision, Rule, deny
from gateway.model.key_records import KeyRecords, Tally
from gateway.model.key_secret import KeySecret
from gateway.model.messages import Answer, Request
from gateway.model.receipts import Type, receipt
from gateway.receipts import leaves
from gateway.store import keys, search
from gateway.store.keys import Use
from tests.model.world import at_once

CALLER, TOOL = "agent", "payments"
# A second caller, whose token and grant are never withdrawn.
OTHER, OTHER_TOKEN = "other", "token-other"
SECRET = KeySecret("simulated")


class Database:
    def __init__(self, world):
        self._world = world
        self.effects = {}  # by key digest
        self.names = {}  # of those, as the tool's ledger has them
        self.added_keys = []
        self.log = []  # receipts, as an export holds them
        self.changes = []  # that took hold
        self.lost_writes = 0
        self._payloads, self._locks = {}, []

    def is_locked(self, uses):
        return any(_clash(held, uses) for held in self._locks)

    def lock(self, uses):
        """Whoever holds one of these keys is evicted, as a frozen transaction would be."""
        self._locks = [held for held in self._locks if not _clash(held, uses)] + [uses]

    def unlock(self, uses):
        """False where its transaction was evicted."""
        before, self._locks = self._locks, [held for held in self._locks if held is not uses]
        return len(before) > len(self._locks)

    def read(self, digests):
        """What is stored under these keys."""
        latest = {key.digest: key for key in self.added_keys if key.digest in digests}
        wanted = {*digests, *(key.effect_key for key in latest.values())}
        found = {own: each for own, each in self.effects.items() if own in wanted}
        tallies = {}
        for own in found:
            added = [key for key in self.added_keys if key.effect_key == own]
            asked = {key.digest for key in added if key.digest in digests}
            tallies[own] = Tally(len(added), any(key.caller is None for key in added), asked)
        return KeyRecords(found, latest, tallies)

    def match(self, call, stored, records):
        """By the gateway's own look-ups, with this in the place of their transaction."""
        if stored is None:
            look_up = key_lookups.matched(self, records, call, None)
        else:
            look_up = key_lookups.recovered(self, records, call, stored)
        if not (call.intent.business or (stored and stored.follows)):
            return at_once(look_up)  # it makes no query, and patching takes time
        with (
            _answering(keys, "read", "superseding", "revived", "holder_at", "was_unshared"),
            _answering(search, "by_ids", "callers_of"),
        ):
            return at_once(look_up)

    def wait_for_standby_on_exit(self):
        """There is none."""

    async def _read(self, digests):
        return self.read(digests)

    async def _was_unshared(self, action):
        return True

    async def _callers_of(self, tool):
        return sorted({each.caller for each in self.effects.values()})

    async def _holder_at(self, digest, turn):
        owns = (
            key.effect_key for key in self.added_keys if (key.digest, key.turn) == (digest, turn)
        )
        return self.effects.get(next(owns, digest))

    def elapsed(self, since):
        return (self._world.now - since).total_seconds()

    async def _by_ids(self, ids):
        return [each for each in self.effects.values() if each.id in ids]

    async def _superseding(self, subjects, actions, after):
        found = [
            each.state == "succeeded"
            for each in self.effects.values()
            if each.action in actions
            and each.subject_key in subjects
            and (each.first_sent_at or each.created_at) > after
            and (each.state not in ("failed", "released", "cancelled") or each.due_at)
        ]
        return any(found) if found else None

    async def _revived(self, effect, is_over=False, or_superseded=False):
        found, last = [], effect if is_over else None
        while effect.follows and (effect.state != "succeeded" or effect is last):
            (effect,) = await self._by_ids([effect.follows])
            if not (effect.replaced or or_superseded):
                break
            found += [effect] * (effect.state == "succeeded" or effect.conflict)
        return found

    def add_keys(self, added):
        used = {(key.digest, key.turn) for key in self.added_keys}
        assert used.isdisjoint((key.digest, key.turn) for key in added), "the primary key"
        self.added_keys += added

    def write(self, change):
        """The one guarded write. False where the row has changed since it was read."""
        after = change.after
        row = self.effects.get(after.key_digest)
        if row is not None and not self.follows(row, after):
            self.lost_writes += 1
            self._world.note(f"loses its write of {change.receipt.type}")
            return False
        self.effects[after.key_digest] = after
        if after.key_digest not in self.names:
            is_used = after.key in self.names.values()
            self.names[after.key_digest] = (
                f"{after.key}#{len(self.names)}" if is_used else after.key
            )
        self._payloads[after.id, after.revision] = change.payload
        self.changes.append(change)
        self._append(change.receipt)
        self._world.note(change)
        return True

    @staticmethod
    def follows(row, after):
        return row.id == after.id and row.revision == after.revision - 1

    def reschedule(self, effect, due_at):
        """It raises no revision, and writes no receipt."""
        row = self.effects[effect.key_digest]
        if row.revision == effect.revision:
            self.effects[effect.key_digest] = replace(row, due_at=due_at)

    def request(self, effect):
        if self.effects[effect.key_digest].erased:
            return None
        return self.request_as_written(effect)

    def request_as_written(self, effect):
        return Request.unpack(self._payloads[effect.id, effect.request_revision])

    def answer(self, effect, revision):
        return Answer.unpack(self._payloads[effect.id, revision])

    def record(self, written):
        """A receipt that changes no effect."""
        self._append(written)
        self._world.note(written)

    def _append(self, written):
        index = len(self.log)
        row = (
            index,
            written.time.isoformat(),
            written.type.value,
            written.caller,
            written.tool,
            written.effect_id,
            written.revision,
            1,
            written.version,
            msgspec.json.encode(written.facts).decode(),
        )
        self.log.append(leaves.entry(index, row).fields)


def _answering(module, *queries):
    return patch.multiple(module, **{name: getattr(Database, f"_{name}") for name in queries})


def _clash(one, other):
    return any(
        one[key] and other[key] and Use.ADD in (one[key], other[key]) for key in one.keys() & other
    )


class Authority:
    """The callers' tokens and grants, the tool's switch, and a policy that reads them."""

    def __init__(self, world, database):
        self._world, self._database = world, database
        self.token, self.grant = "token-0", "grant-0"
        self.paused = self.policy_away = False
        self.needs_approval = world.chance(0.2)
        self.needs = ()
        self.approvers = {}  # each one's groups, by its credential, which is also its name

    def allows(self, token):
        is_granted = token == OTHER_TOKEN or (token == self.token and bool(self.grant))
        return is_granted and not (self.paused or self.policy_away)

    def decide(self, question):
        self._world.note(f"asks the policy: {question.phase}, approved={bool(question.approval)}")
        token = question.call.identity.credential_id
        if token not in (self.token, OTHER_TOKEN):
            return deny(Rule.TOKEN_REVOKED, "The token is revoked.")
        if self.paused:
            return deny(Rule.TOOL_PAUSED, "The tool is paused.")
        if self.policy_away:
            return deny(Rule.POLICY_UNAVAILABLE, "The policy gives no answer.")
        if token == OTHER_TOKEN:
            return self._allow("grant-other")
        if self.grant is None:
            return Decision(False, rule="no_grant")
        return self._allow(self.grant)

    def _allow(self, grant):
        asked = self.needs if self.needs_approval else ()
        return Decision(True, grant, self.needs_approval, approvers=self.needs, needs=asked)

    def withdraw(self):
        match self._world.choose({"grant": 2, "token": 2, "tool": 1, "policy": 1}):
            case "grant" if self.grant:
                self._record(Type.GRANT_REVOKED, grant_id=self.grant)
                self.grant = None
            case "token":
                self._record(Type.TOKEN_ROTATED, revoked_credentials=[self.token])
                self.token = f"token-{self._world.step}"
            case "tool":
                self._record(Type.TOOL_PAUSED)
                self.paused = True
            case "policy":
                self._world.note("the policy stops answering")
                self.policy_away = True

    def give_back(self):
        if self.grant is None:
            self.grant = f"grant-{self._world.step}"
            self._record(Type.GRANT_ADDED, grant_id=self.grant)
        if self.paused:
            self._record(Type.TOOL_RESUMED)
        if self.policy_away:
            self._world.note("the policy answers again")
        self.paused = self.policy_away = False

    def switch_approval(self):
        self.needs_approval = not self.needs_approval
        self._world.note(f"needs_approval={self.needs_approval}")

    def _record(self, kind, **facts):
        self._database.record(receipt(kind, self._world.now, CALLER, TOOL, **facts))
