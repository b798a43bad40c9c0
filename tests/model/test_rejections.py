"""A rejection stays in force, in orders of events that the simulation reaches rarely."""

from gateway.model.changes import approvals
from gateway.model.effect import Recovery
from tests.model.database import CALLER, OTHER
from tests.model.key_callers import UNDO, Ask, Fleet
from tests.model.key_simulation import KeySimulation
from tests.model.people import STAFF
from tests.model.tool import OPERATION


class Script(KeySimulation):
    """No faults, and one act at a time. The judges still watch."""

    def __init__(self):
        super().__init__(Recovery.NONE, 0)
        self.world.faulty = False

    def ask(self, header, amount, scope, caller=CALLER, operation=OPERATION, is_large=False):
        """The state of the effect that it changed last."""
        self._people.fleet = self._judges.fleet = Fleet((scope,), False, True)
        self._authority.needs_approval = is_large
        self.world.spawn("ask", self._people._send(Ask(caller, header, operation, "o1", amount)))
        while self.world.processes:
            self._advance(self.world.processes[-1])
        self.world.pass_time(1)
        return self.database.changes[-1].after.state

    def lapse(self):
        self.database.write(approvals.lapse(self.database.changes[-1].after, self.world.now))

    def reject(self):
        pending = self.database.changes[-1].after
        self.database.write(approvals.reject(pending, STAFF, self.world.now))
        self._judges.after_step()


def test_an_effect_from_before_its_business_key_does_not_start_after_a_rejection():
    script = Script()
    script.ask("old", 5, None, is_large=True)
    script.lapse()
    script.ask("large", 9, "caller", is_large=True)
    script.reject()

    assert script.ask("old", 5, "caller") == "cancelled"
    assert script.ask("new", 5, "caller") == "pending"


def test_a_replaced_effect_does_not_take_a_shared_key_from_a_rejected_one():
    script = Script()
    script.ask("old", 5, "caller", OTHER, is_large=True)
    script.lapse()
    script.ask("large", 9, "tool", is_large=True)
    script.reject()

    assert script.ask("old", 5, "tool", OTHER) == "cancelled"
    assert script.ask("new", 5, "tool", OTHER) == "pending"


def test_a_success_from_before_a_request_does_not_supersede_its_rejection():
    script = Script()
    script.ask("first", 9, "caller", is_large=True)
    script.lapse()
    assert script.ask("undo", 9, "caller", operation=UNDO) == "succeeded"
    script.ask("second", 9, "caller", is_large=True)
    script.reject()

    assert script.ask("third", 9, "caller") == "cancelled"
    assert script.tool.ledger[1:] == []


def test_a_rejection_outlasts_an_effect_that_gains_its_key_and_is_then_released():
    script = Script()
    script.ask("old", 5, None, is_large=True)
    old = script.database.changes[-1].after
    script.ask("large", 9, "caller", is_large=True)
    script.reject()
    script.ask("old", 5, "caller", is_large=True)
    script.database.write(approvals.lapse(old, script.world.now))

    script.ask("again", 9, "caller")
    assert script.ask("new", 7, "caller") == "pending"
    assert script.tool.ledger == []


def test_a_request_that_was_rejected_before_it_had_a_business_key_gains_one():
    script = Script()
    script.ask("old", 9, None, is_large=True)
    script.reject()
    script.ask("old", 9, "caller")

    assert script.ask("new", 9, "caller") == "cancelled"


def test_a_rejection_of_one_caller_binds_another_once_they_share_the_key():
    script = Script()
    script.ask("large", 9, "caller", is_large=True)
    script.reject()

    assert script.ask("same", 9, "tool", OTHER) == "cancelled"
    assert script.ask("smaller", 5, "tool", OTHER) == "pending"
