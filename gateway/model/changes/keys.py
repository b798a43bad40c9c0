"""Changes to which keys an effect has."""

from collections.abc import Sequence
from datetime import datetime

from msgspec.structs import replace

from gateway.model import receipts
from gateway.model.call import Identity
from gateway.model.change import Change, change
from gateway.model.effect import Effect
from gateway.model.key_records import AddedKey
from gateway.model.key_secret import KeySecret
from gateway.model.receipts import Receipt, Type
from gateway.model.states import Grounds, State


def give_up(undone: Effect, now: datetime) -> Change:
    """Before another effect takes its business key: this one can then never run."""
    after = replace(undone, replaced=True)
    if undone.state in (State.RELEASED, State.PENDING):
        after = replace(after, state=State.CANCELLED, grounds=Grounds.REPLACED, due_at=None)
    return change(undone, after, now, Type.REPLACED)


def with_keys(first: Change, keys: Sequence[AddedKey], secret: KeySecret) -> Change:
    """A new effect's first receipt states the keys that it has from the start."""
    facts = first.receipt.facts | {"keys": _stated(keys, secret)}
    return replace(first, receipt=replace(first.receipt, facts=facts)) if keys else first


def added(
    effect: Effect, keys: Sequence[AddedKey], by: Identity, secret: KeySecret, now: datetime
) -> Receipt:
    """It is no change to the effect's row, which an attempt under way could then not settle."""
    facts = {**receipts.of_key(effect), "action": effect.action, "keys": _stated(keys, secret)}
    made = receipts.receipt(
        Type.KEY_ADDED, now, by.caller, effect.tool, user_id=by.user_id, **facts
    )
    return replace(made, effect_id=effect.id)


def _stated(keys: Sequence[AddedKey], secret: KeySecret) -> list[str]:
    return [
        f"{secret.keyed(key.digest).hex()} {key.turn}{'' if key.caller else ' shared'}"
        for key in keys
    ]
