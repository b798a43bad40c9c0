"""What callers, approvers and operators do. Each act is a process."""

from msgspec.structs import replace

from gateway.engine import perform
from gateway.model.call import Call, Identity, Intent
from gateway.model.changes import actions, approvals, findings
from gateway.model.changes.actions import Actor
from gateway.model.changes.findings import Finding, Resolution
from gateway.model.changes.outcomes import NEVER_LEFT, Outcome
from gateway.model.effect import Binding, Rules
from gateway.model.messages import Request
from gateway.model.problems import Problem
from gateway.model.states import Grounds, State
from tests.model.database import CALLER, SECRET, TOOL
from tests.model.judges import APPROVAL_VALID_SECONDS
from tests.model.replicas import APPROVAL_WAIT_SECONDS, CLOCK, classified
from tests.model.tool import OPERATION

STAFF = Actor("staff", "I looked.")
# Each is true of the tool. None says what became of a call that it answers with "internal".
_RULES = {
    State.RELEASED: "body.error == 'ratelimited'",
    State.FAILED: "body.error == 'declined'",
    State.SUCCEEDED: "body.ok",
}


class People:
    def __init__(self, world, database, authority, replicas, judges, terms):
        self._world, self._database, self._authority = world, database, authority
        self._replicas, self._judges, self._terms = replicas, judges, terms

    def call(self, key, digest):
        """A first call or a retry. One that finds the key in use may wait, and ask again."""
        return self._perform(self._compose(key, digest))

    def _perform(self, call):
        waited = False
        while True:
            verdict, effect = yield from self._replicas.admit(call, waited=waited)
            if verdict == "rebind":
                rebound = self._rebound(call, effect.terms.binding)
                call = replace(call, rebound=(*call.rebound, rebound))
            elif verdict == "found" and self._world.chance(0.3):
                call, waited = perform._staying_with(call, effect), True
                yield
            elif verdict != "again":
                return

    def _rebound(self, call, binding):
        return replace(call, terms=replace(call.terms, binding=binding), rebound=())

    def _compose(self, key, digest):
        world, effect = self._world, self._database.effects.get(digest)
        # The note is an ignored field, so each call has bytes of its own under one fingerprint.
        amount = b"amount=9" if world.chance(0.1) else b"amount=5"
        body, resumes = b"%s&note=%d" % (amount, world.step), None
        if effect is not None and effect.state is State.SUSPENDED and world.chance(0.8):
            body, resumes = self._database.request(effect).body, effect.attempt
        world.note(f"{key.text}: {body.decode()}, resumes={resumes}")
        token = "token-0" if world.chance(0.05) else self._authority.token
        claims = b'{"iat": %d}' % world.random.randrange(3)
        terms = self._terms
        if world.chance(0.05):  # the configuration has been edited
            terms = replace(terms, binding=Binding(terms.binding.version, ("note", "other")))
        intent = Intent(key.text, digest, body.partition(b"&")[0], None, header_keys=(digest,))
        request = Request("POST", "/refunds", "", (), body)
        identity = Identity(CALLER, token, claims)
        return Call(identity, TOOL, OPERATION, request, None, terms, intent, None, resumes=resumes)

    def cancel(self, key, digest):
        def make(effect, now):
            unused = actions.unused(CALLER, TOOL, key.text, digest, SECRET, now)
            return actions.cancel(effect or unused, STAFF, now)

        return self._act(digest, make)

    def approve(self, key, digest, actor=STAFF):
        """The approver reads the request, and may take long to answer."""
        seen = self._database.effects[digest]
        if seen.request_revision is None or (request := self._database.request(seen)) is None:
            return
        yield 0.2

        def make(effect, now):
            approvers, revision = self._authority.approvers, seen.request_revision
            seconds = APPROVAL_WAIT_SECONDS, APPROVAL_VALID_SECONDS
            return approvals.approve(effect, actor, approvers, now, *seconds, revision)

        if (change := (yield from self._act(digest, make))) and change.after.approval:
            self._judges.see_approval(request.body)

    def reject(self, key, digest):
        return self._act(digest, lambda effect, now: approvals.reject(effect, STAFF, now))

    def reopen(self, key, digest):
        return self._act(digest, lambda effect, now: actions.reopen(effect, STAFF, now))

    def erase(self, key, digest):
        return self._act(digest, lambda effect, now: actions.erase(effect, STAFF, now))

    def resolve(self, key, digest, guess=False):
        """An operator records what the tool's ledger shows."""

        def make(effect, now):
            found = not guess and self._replicas.tool.executions(key.text)
            resolution = Resolution.SUCCEEDED if found else Resolution.NOT_EXECUTED
            seen = {"attempt": effect.attempt, "in_conflict": effect.conflict}
            finding = Finding(resolution, force=guess, **seen)
            return findings.resolve(effect, finding, STAFF, now, CLOCK)

        change = yield from self._act(digest, make)
        if change is not None and change.after.state in (State.RELEASED, State.CANCELLED):
            self._judges.see_write_off(change.after, guess)

    def guess(self, key, digest):
        """An operator forces "not executed" without looking."""
        return self.resolve(key, digest, guess=True)

    def acknowledge(self, key, digest):
        finding = Finding(Resolution.SUCCEEDED, in_conflict=True)

        def make(effect, now):
            if effect.state is State.IN_DOUBT:
                return None
            return findings.resolve(effect, finding, STAFF, now, CLOCK)

        return self._act(digest, make)

    def correct(self, key, digest, guess=False):
        """An operator compares the record with the ledger, and may take long to act on that."""
        seen, ledger = self._database.effects[digest], self._replicas.tool.executions
        found = not guess and ledger(key.text)
        resolution = Resolution.SUCCEEDED if found else Resolution.NOT_EXECUTED
        finding = Finding(resolution, attempt=seen.attempt, in_conflict=seen.conflict, force=guess)
        yield 0.4

        def make(effect, now):
            return findings.correct(effect, finding, STAFF, now, CLOCK)

        change = yield from self._act(digest, make)
        if change is not None and not found:
            looked_too_soon = any(each.sent.attempt <= seen.attempt for each in ledger(key.text))
            self._judges.see_correction(seen, guess or looked_too_soon)

    def miscorrect(self, key, digest):
        """An operator forces a success to "not executed" without looking."""
        return self.correct(key, digest, guess=True)

    def add_rules(self):
        """Only effects that are accepted from now on have them."""
        some = {state: rule for state, rule in _RULES.items() if not self._world.chance(0.15)}
        self._terms = replace(self._terms, rules=Rules(self._terms.rules.when | some))
        self._world.note(f"has rules for: {' '.join(self._terms.rules.when)}")

    def reclassify(self, key, digest):
        self.add_rules()
        seen = self._database.effects[digest]
        if seen.state is not State.IN_DOUBT:
            return
        yield
        if outcome := findings.by_rules(seen, self._attempts(seen)):
            yield 0.2
            self._database.write(findings.reclassify(seen, outcome, STAFF, self._world.now))

    def _attempts(self, effect):
        """What today's rules make of the stored answers, as admin/reclassify.py reads them."""
        attempts = {}
        for each in self._database.log:
            if (each["type"], each.get("effect_id")) != ("in_doubt", effect.id):
                continue
            if each["grounds"] in NEVER_LEFT:
                attempts[each["attempt"]] = Outcome(State.RELEASED, Grounds.NOT_SENT)
            elif each["grounds"] == Grounds.TOOL_ANSWERED:
                answer, replayed = (
                    self._database.answer(effect, each["revision"]),
                    "replayed" in each,
                )
                attempts[each["attempt"]] = classified(effect, self._terms.rules, answer, replayed)
        return attempts

    def _act(self, digest, make):
        """Returns the change, if it took hold."""
        effect = self._database.effects.get(digest)
        yield
        try:
            change = make(effect, self._world.now)
        except Problem as problem:
            self._world.note(f"is refused: {problem.code}")
            return None
        return change if change is not None and self._database.write(change) else None
