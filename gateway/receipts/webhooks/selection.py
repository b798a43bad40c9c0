"""Which receipts a webhook is sent. No I/O."""

from typing import Any

from gateway.config.receipts import EVERY_GROUP, Webhook
from gateway.model.effect import Effect
from gateway.model.receipts import Type
from gateway.model.states import State

Fields = dict[str, Any]  # of a receipt

_FOR_PEOPLE = (Type.PENDING, Type.IN_DOUBT, Type.RECOVERY_ENDED, Type.CONFLICT)
_UNSENT = (Type.DENIED, Type.RELEASED)


def types(hook: Webhook) -> tuple[Type, ...]:
    """Empty for all."""
    return hook.types or ((*_FOR_PEOPLE, *_UNSENT) if hook.format == "slack" else ())


def needs_effect(hook: Webhook) -> bool:
    return hook.format == "slack" or hook.approvers is not None


def wants(hook: Webhook, receipt: Fields, effect: Effect | None) -> bool:
    """For a receipt of one of its `types`, and that receipt's effect as it is now."""
    groups = set(filter(None, _groups(receipt, effect)))
    if hook.approvers not in (None, EVERY_GROUP, *groups):
        return False
    if hook.approvers is None and hook.format == "slack" and groups:
        return False  # everyone in the channel would read another department's requests
    if hook.format == "slack" and not hook.types:
        return effect is not None and (needs_a_person(receipt, effect) or is_lost(receipt, effect))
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


def is_lost(receipt: Fields, effect: Effect) -> bool:
    """Whether the receipt ends an effect that was approved, and never sent."""
    is_unsent = effect.state is State.RELEASED and effect.first_sent_at is None
    is_last = receipt["type"] in _UNSENT and receipt.get("revision") == effect.revision
    return is_unsent and is_last and effect.approval is not None


def is_about_its_request(receipt: Fields, effect: Effect) -> bool:
    """Not so for a call that was refused, nor once a later request has taken the key."""
    return "revision" in receipt and (effect.request_revision or 0) <= receipt["revision"]


def _groups(receipt: Fields, effect: Effect | None) -> list[str | None]:
    if effect is None or effect.review is None or not is_about_its_request(receipt, effect):
        return []
    return [need.group for need in effect.review.needs]
