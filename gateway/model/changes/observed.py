"""Changes to an observed effect whose key comes again, so that the key tells the truth later."""

from datetime import datetime

from msgspec.structs import replace

from gateway.model.call import Identity
from gateway.model.change import Change, change
from gateway.model.changes import claims
from gateway.model.changes.claims import ClaimContext
from gateway.model.effect import Effect
from gateway.model.receipts import Type
from gateway.model.states import State


def next_attempt(in_doubt: Effect, identity: Identity, context: ClaimContext) -> Change:
    """The same request again. Its success ends the doubt, and nothing else does."""
    terms = replace(in_doubt.terms, overlapped=True)
    renewed = replace(
        in_doubt, credential_id=identity.credential_id, claims=identity.claims, terms=terms
    )
    return replace(claims.again(renewed, context), before=in_doubt)


def call_operator(in_doubt: Effect, now: datetime) -> Change:
    """Its key is enforced now, so a caller waits for its resolution."""
    after = replace(in_doubt, terms=replace(in_doubt.terms, observed=False))
    return change(in_doubt, after, now, Type.RECOVERY_ENDED)


def before_repeat(first: Effect, is_its_own: bool, now: datetime) -> Change | None:
    """None where the key would stop a retry already, whatever becomes of the repeat."""
    if is_its_own and first.state in (State.FAILED, State.SUSPENDED) and not first.replaced:
        # The repeat is then this effect's next attempt, and its success spends the key.
        return change(first, replace(first, state=State.RELEASED), now, Type.REOPENED)
    if first.state in (State.RUNNING, State.IN_DOUBT) and not first.terms.overlapped:
        # Its own failure will no longer show that nothing happened under the key.
        marked = replace(first, terms=replace(first.terms, overlapped=True))
        return change(first, marked, now, Type.OBSERVED)
    return None
