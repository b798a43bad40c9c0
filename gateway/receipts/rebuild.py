"""What receipts alone can tell of an effect. No I/O."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from gateway.model import users
from gateway.model.change import Change, change
from gateway.model.changes.actions import erased, next_generation
from gateway.model.effect import FINGERPRINT_VERSION, Binding, Effect, Recovery, Terms, Undo
from gateway.model.errors import GatewayError
from gateway.model.key_records import AddedKey
from gateway.model.key_secret import FINGERPRINT_BYTES, KeySecret
from gateway.model.receipts import BY_OPERATOR, Type
from gateway.model.states import Grounds, State


def key_digest(receipt: dict[str, Any], secret: KeySecret | None) -> bytes:
    """The plain digest of its effect's own key."""
    keyed = _keyed_digest(receipt)
    return _plain(keyed, secret) if keyed else bytes.fromhex(receipt["key_digest"])


def added_keys(receipt: dict[str, Any], secret: KeySecret | None) -> Iterator[AddedKey]:
    for keyed, turn, *shared in map(str.split, receipt.get("keys", ())):
        digest = _plain(bytes.fromhex(keyed), secret)
        caller = None if shared else users.principal(receipt["caller"], receipt.get("user_id"))
        yield AddedKey(digest, int(turn), key_digest(receipt, secret), caller)


def after(effect: Effect | None, receipt: dict[str, Any], secret: KeySecret | None) -> Effect:
    """The effect as this receipt of a change left it. One that the backup lacks is a tombstone."""
    time, kind, state = datetime.fromisoformat(receipt["time"]), receipt["type"], receipt["state"]
    effect = effect or Effect(
        id=receipt["effect_id"],
        key_digest=key_digest(receipt, secret),
        keyed_digest=_keyed_digest(receipt),
        follows=receipt.get("follows"),
        rejections=tuple(receipt.get("rejections", ())),
        caller=receipt["caller"],
        tool=receipt["tool"],
        state=State.RELEASED,
        terms=Terms(Binding(FINGERPRINT_VERSION)),
        erased=True,
        created_at=time,
        updated_at=time,
    )
    moved = state != effect.state
    if kind == Type.ERASED:
        effect = erased(effect)
    if "subject_key" in receipt:
        subject_key = _plain(bytes.fromhex(receipt["subject_key"]), secret)
        terms = replace(effect.terms, supersedes=True)
        effect = replace(effect, subject_key=subject_key, terms=terms)
    if kind == Type.ADMITTED and not effect.doubt:
        effect = replace(effect, first_sent_at=time, first_attempt=receipt["attempt"])
    if moved and state == State.RELEASED and kind in BY_OPERATOR:
        # Release 0.1.0 did not state it.
        generation = receipt.get("generation", next_generation(effect).generation)
        if generation != effect.generation:
            effect = replace(effect, generation=generation, upstream_key=None)
    if state == State.RELEASED or "needs_operator" in receipt:
        effect = replace(effect, due_at=None)  # the receipt may be of the end of its recovery
    if moved:
        # The stored answer belongs to an earlier state, and the terms to an earlier attempt: with
        # these, nothing is replayed, re-sent or probed on their strength.
        terms = Terms(effect.terms.binding, effect.terms.match, supersedes=effect.terms.supersedes)
        effect = replace(effect, answer_revision=None, terms=terms, approval=None, due_at=None)
    effect = replace(effect, terms=_with_marks(effect.terms, receipt))
    acknowledged = kind == Type.CORRECTED or (kind == Type.RESOLVED and not moved)
    deadline = receipt.get("deadline")
    return replace(
        effect,
        revision=max(effect.revision, receipt["revision"]),
        caller=receipt["caller"],  # under a shared key, another may have taken it over
        user_id=receipt.get("user_id"),
        replaced=effect.replaced or kind == Type.REPLACED,
        ended_at=None if moved else effect.ended_at,
        state=State(state),
        grounds=Grounds(receipt["grounds"]) if "grounds" in receipt else None,
        doubt=state == State.IN_DOUBT or (effect.doubt and state == State.RUNNING),
        conflict=kind == Type.CONFLICT or (effect.conflict and not acknowledged),
        attempt=max(effect.attempt, receipt["attempt"]),
        action=receipt.get("action", effect.action),
        owner=receipt.get("owner", effect.owner),
        deadline=datetime.fromisoformat(deadline) if deadline else effect.deadline,
        credential_id=receipt.get("credential_id", effect.credential_id),
        grant_id=receipt.get("grant_id", effect.grant_id),
        trace_id=receipt.get("trace_id"),
        run=None if effect.is_run else receipt.get("run"),
        step=None if effect.erased else effect.step,
        updated_at=time,
    )


def conclude(unfinished: Effect, now: datetime) -> Change:
    """Its request is lost, so a running one is now in doubt, and a pending one released."""
    if unfinished.is_run:
        # Its record may lack steps, and a worker that resumed could take them again at new places.
        stopped = replace(
            unfinished, state=State.FAILED, grounds=Grounds.RESTORED, doubt=False, due_at=None
        )
        return change(unfinished, stopped, now, Type.FAILED)
    doubt = unfinished.state is State.RUNNING
    state = State.IN_DOUBT if doubt else State.RELEASED
    # A receiver tool's probe needs no request, and is final even where the permit is forgotten.
    due_at = now if doubt and unfinished.terms.recovery is Recovery.RECEIVER else None
    ended = replace(unfinished, state=state, grounds=Grounds.RESTORED, doubt=doubt, due_at=due_at)
    return change(unfinished, ended, now, Type(state))


def _with_marks(terms: Terms, receipt: dict[str, Any]) -> Terms:
    """With what each receipt says of its effect's terms."""
    undo = None
    if "undoes" in receipt:
        generation = receipt.get("undoes_generation", 0)
        stated = Undo(
            receipt["undoes"], receipt["action"], generation, None, receipt.get("operator")
        )
        undo = terms.undo or stated
    is_ended = terms.undo_on_failure or receipt["type"] == Type.UNDO_REQUESTED
    return replace(terms, observed="observed" in receipt, undo=undo, undo_on_failure=is_ended)


def _keyed_digest(receipt: dict[str, Any]) -> bytes | None:
    if "key_secret" not in receipt:
        return None
    return bytes.fromhex(receipt["key_secret"] + receipt["key_digest"])


def _plain(keyed: bytes, secret: KeySecret | None) -> bytes:
    needed = keyed[:FINGERPRINT_BYTES]
    if secret is not None and secret.fingerprint == needed:
        return secret.plain(keyed)
    held = f"another ({secret.fingerprint.hex()})" if secret else "none"
    raise GatewayError(
        f"The export shows its keys under the key secret {needed.hex()}, and this gateway has "
        f"{held}. Spent keys would run again, so nothing was changed. Set "
        "receipts.key_secret_file to your copy of that secret, and restore into a database that "
        "has not been served."
    )
