"""Random histories in which several people approve, while groups and needs change."""

from collections import Counter

import pytest

from gateway.model import reviews
from gateway.model.call import Identity
from gateway.model.changes import approvals
from gateway.model.changes.actions import Actor
from gateway.model.effect import Need, Recovery
from gateway.model.receipts import Type, receipt
from gateway.model.states import State
from tests.model.judges import Broken
from tests.model.simulation import Simulation

SEEDS = 60
NEEDS = [(), (Need("finance", 2),), (Need(None, 2),), (Need("finance"), Need("legal"))]


class WithApprovers(Simulation):
    def __init__(self, recovery, seed):
        super().__init__(recovery, seed)
        authority = self._authority
        authority.needs_approval, authority.needs = True, self.world.random.choice(NEEDS)
        authority.approvers = dict.fromkeys(("anna", "ben"), frozenset({"finance"}))
        authority.approvers |= {"cleo": frozenset({"finance", "legal"}), "sam": frozenset()}

    def _act(self):
        world, (key, digest) = self.world, self._pick()
        effect = self.database.effects.get(digest)
        if effect is None or effect.state is not State.PENDING or not world.chance(0.6):
            super()._act()
            return
        name = world.random.choice(list(self._authority.approvers))
        if not world.chance(0.6 if effect.approval else 0.05):
            actor = (
                Actor("cli:anna") if world.chance(0.1) else Actor(name, None, Identity(name, name))
            )
            self._advance(world.spawn("approve", self._people.approve(key, digest, actor)))
        elif world.chance(0.3):
            self._authority.needs = world.random.choice(NEEDS)
        else:
            self._authority.approvers[name] ^= {"finance"}
            groups = sorted(self._authority.approvers[name])
            self.database.record(receipt(Type.CALLER_ADDED, world.now, name, groups=groups))
        self._judges.after_step()


def histories():
    for seed in range(SEEDS):
        yield WithApprovers((Recovery.NONE, Recovery.TRANSACTION)[seed % 2], seed).run()


def test_no_effect_starts_without_its_approvals():
    reached = Counter()
    for history in histories():
        for change in history.database.changes:
            kind, review = change.receipt.type, change.after.review
            reached["several"] += (
                kind == "admitted" and review is not None and len(review.given) > 1
            )
            reached["waits again"] += kind == "pending" and "missing" in change.receipt.facts
    assert min(reached.values()) >= 5, reached


@pytest.mark.parametrize(
    ("owner", "name", "result"), [(approvals, "recheck", None), (reviews, "counts", True)]
)
def test_the_verifier_catches_a_planted_fault(monkeypatch, owner, name, result):
    monkeypatch.setattr(owner, name, lambda *given: result)
    with pytest.raises(Broken, match=r"^verifier: .* approvals that it needs"):
        list(histories())
