"""Which receipts a webhook is sent. No I/O."""

from typing import Any

from gateway.config.receipts import Webhook
from gateway.model.effect import Effect
from gateway.model.receipts import Type
from gateway.model.states import State

Fields = dict[str, Any]  # of a receipt

_FOR_PEOPLE = (Type.PENDING, Type.IN_DOUBT, Type.RECOVERY_ENDED, Type.CONFLICT)


def types(hook: Webhook) -> tuple[Type, ...]:
    """Empty for all."""
    return hook.types or (_FOR_PEOPLE if hook.format == "slack" else ())


def needs_effect(hook: Webhook) -> bool:
    return hook.format == "slack" or hook.approvers is not None


def wants(hook: Webhook, receipt: Fields, effect: Effect | None) -> bool:
    """For a receipt of one of its `types`, and that receipt's effect as it is now."""
    if hook.approvers is not None and hook.approvers not in _groups(receipt, effect):
        return False
    if hook.format == "slack" and not hook.types:
        return effect is not None and needs_a_person(receipt, effect)
    return True


def needs_a_person(receipt: Fields, effect: Effect) -> bool:
    """Whether the receipt asked for one, and nobody has acted since."""
    if receipt["type"] == Type.CONFLICT:
        return effect.conflict
    if receipt["type"] == Type.PENDING:
        waits = effect.state is State.PENDING and effect.approval is None
        return waits and is_about_its_request(receipt, effect)
    is_stuck = effect.state is State.IN_DOUBT and effect.due_at is None
    return receipt["type"] in _FOR_PEOPLE and "needs_operator" in receipt and is_stuck


def is_about_its_request(receipt: Fields, effect: Effect) -> bool:
    """Not so for a call that was refused, nor once a later request has taken the key."""
    return "revision" in receipt and (effect.request_revision or 0) <= receipt["revision"]


def _groups(receipt: Fields, effect: Effect | None) -> list[str | None]:
    if effect is None or effect.review is None or not is_about_its_request(receipt, effect):
        return []
    return [need.group for need in effect.review.needs]
