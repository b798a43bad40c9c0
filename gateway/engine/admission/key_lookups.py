"""What matching needs of the database. Most calls need only what came with the snapshot."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from gateway.engine.admission.matching import Match, match
from gateway.engine.admission.queue import AdmissionRequest
from gateway.model.call import Call, Intent
from gateway.model.effect import Effect
from gateway.model.key_records import AddedKey, KeyRecords
from gateway.model.request import business_keys
from gateway.model.request.business_keys import BusinessKey, KeyRules
from gateway.model.states import State
from gateway.store import effects, keys, search
from gateway.store.postgres.database import Transaction

# In any other state the call may yet happen, or has not, and so it is still the same one.
_ENDED = (State.SUCCEEDED, State.FAILED, State.CANCELLED)


def wanted(requests: Sequence[AdmissionRequest]) -> dict[bytes, keys.Use]:
    """The keys to lock and read for a batch."""
    uses: dict[bytes, keys.Use] = {}
    for request in requests:
        if (intent := request.call.intent) is None:
            continue
        for digest in filter(None, (intent.key_digest, intent.older_key, intent.met)):
            uses.setdefault(digest, keys.Use.READ)
        may_add = intent.business is not None or len(intent.header_keys) > 1
        for digest in intent.keys:
            use = keys.Use.ADD if may_add else keys.Use.CLAIM
            uses[digest] = max(use, uses.get(digest, use))
    return uses


async def matched(tx: Transaction, records: KeyRecords, call: Call, of_step: bytes | None) -> Match:
    """`of_step` is the own key of the effect that the call's step has on record."""
    intent = call.intent
    assert intent is not None
    if (business := intent.business) is None:
        return match(call, records)
    pinned = records.effects.get(intent.met) if intent.met else None
    if of_step is not None:
        pinned = await _if_it_had(tx, records, of_step, list(business.digests)) or pinned
    unshared = await from_before_sharing(tx, records, business, call.tool, intent.keys)
    while True:
        holders = records.holders(business.digests) + records.holders(unshared)
        for digest in (*business.digests, *unshared):
            holders += await _passed_over(tx, records, digest)
        if rejections := [one for each in holders for one in each.rejections]:
            for each in await search.by_ids(tx, rejections):
                records.effects.setdefault(each.key_digest, each)
        ends = await _ends(tx, holders, call)
        revived = []
        for each in holders:
            or_superseded = bool(business.rules.superseded_by) and each.state is not State.SUCCEEDED
            revived += await keys.revived(tx, each, bool(ends[each.id]), or_superseded)
        ends |= await _ends(tx, revived, call)
        found = match(
            call, records, [each for each in ends if ends[each]], pinned, holders + revived
        )
        if not await _catch_up(tx, records, intent.key_digest, found):
            break
    effect = found.effect if found.by_business_key else None
    if effect is None or effect.state is State.RELEASED or ends.get(effect.id, False) is not None:
        return found
    # It may be a new intent, which a key that stayed with this effect would swallow for good.
    return replace(found, keys=(), is_undecided=effect.state in _ENDED)


async def _ends(tx: Transaction, holders: list[Effect], call: Call) -> dict[str, bool | None]:
    intent = call.intent
    assert intent is not None and intent.business is not None
    # What an agent has cancelled, or an approver has rejected, does not bind an operator.
    is_operators = call.terms.undo is not None and call.terms.undo.operator is not None
    rules = intent.business.rules
    return {
        each.id: each.id == intent.undone
        or (is_operators and each.state is State.CANCELLED)
        or _precedes_undo(each, intent)
        or await is_over(tx, each, rules, intent.subject)
        for each in holders
    }


def _precedes_undo(holder: Effect, intent: Intent) -> bool:
    """What failed, or came before an effect, has not undone it."""
    if intent.after is None or holder.state not in (State.SUCCEEDED, State.FAILED):
        return False
    sent_at = holder.first_sent_at or holder.created_at
    return holder.state is State.FAILED or sent_at < intent.after


async def recovered(
    tx: Transaction, records: KeyRecords, call: Call, stored: Effect, rules: KeyRules | None = None
) -> Match:
    """For a call that the gateway makes by itself, such as one that was approved."""
    effect = records.effects.get(stored.key_digest)
    if effect is None or effect.is_begun:
        return Match(call, effect)
    or_superseded = rules is not None and bool(rules.superseded_by)
    for each in await keys.revived(tx, effect, or_superseded=or_superseded):
        if each.replaced or not (rules and await is_over(tx, each, rules, effect.subject)):
            return Match(call, effect, in_the_way=effect)
    return Match(call, effect)


async def from_before_sharing(
    tx: Transaction, records: KeyRecords, business: BusinessKey, tool: str, asked: Collection[bytes]
) -> list[bytes]:
    """The digests under which other callers have used a shared key as their own.

    Their effects are added to `records`, with a tally of the keys that are `asked` about.
    They are not locked: only a replica that does not share the key adds to them.
    """
    if not business.rules.is_shared:
        return []
    action = f"{tool}.{business.key.operation}"
    if action not in records.unshared_by:
        was_unshared = await keys.was_unshared(tx, action)
        records.unshared_by[action] = await search.callers_of(tx, tool) if was_unshared else []
    if not (digests := business.digests_of_others(records.unshared_by[action], tool)):
        return []
    records.include(await keys.read(tx, [*digests, *asked]))
    used = [each for each in digests if (holder := records.holder(each)) and _was_used(holder)]
    if used:
        tx.wait_for_standby_on_exit()
    return used


def _was_used(holder: Effect) -> bool:
    """An agent needs no grant to cancel an unused key of its own, so that binds nobody else."""
    return holder.state is not State.CANCELLED or bool(holder.action or holder.follows)


async def _passed_over(tx: Transaction, records: KeyRecords, digest: bytes) -> list[Effect]:
    """Those that lost the key to an effect which began without it, and so has no `rejections`."""
    found, holder = [], records.holder(digest)
    turn = records.next_turn(digest) - 1
    while turn > 0 and holder is not None and holder.follows is None:
        turn -= 1
        if holder := await keys.holder_at(tx, digest, turn):
            found.append(records.effects.setdefault(holder.key_digest, holder))
    return found


async def _if_it_had(
    tx: Transaction, records: KeyRecords, own: bytes, digests: list[bytes]
) -> Effect | None:
    if own not in records.effects:
        more = await keys.read(tx, [own, *digests])
        if own not in more.effects:
            return None
        records.effects[own] = more.effects[own]
        records.tallies[own] = more.tally(more.effects[own])
    effect = records.effects[own]
    return effect if records.has_any(effect, digests) else None


async def is_over(
    tx: Transaction, holder: Effect, rules: KeyRules, subject: str | None
) -> bool | None:
    """Whether its window has passed, or it is superseded. None while that is not decided."""
    if holder.unreadable:
        return False
    has_ended, seconds = holder.state in _ENDED, rules.window_seconds
    ended_at = holder.ended_at or holder.updated_at
    if has_ended and seconds and tx.elapsed(ended_at) >= seconds:
        return True
    if not rules.superseded_by:
        return False
    subjects = business_keys.subject_keys(subject) if subject else []
    if holder.subject_key is not None and holder.subject_key not in subjects:
        subjects = [holder.subject_key]
    actions = [f"{holder.tool}.{name}" for name in rules.superseded_by]
    # A rejected request may be far younger than its effect, which an earlier one began.
    unsent_since = ended_at if holder.state is State.CANCELLED else holder.created_at
    found = await keys.superseding(tx, subjects, actions, holder.first_sent_at or unsent_since)
    return False if found is None else (found and has_ended) or None


async def _catch_up(tx: Transaction, records: KeyRecords, digest: bytes, found: Match) -> bool:
    """The receipts of release 0.1.0 do not say that a key passed on, so a restore loses that."""
    last, intent = records.holder(digest), found.call.intent
    assert intent is not None
    if found.effect is not None or last is None or last.keyed_digest is not None:
        return False
    if not (later := await effects.by_key(tx, [intent.key_digest])):
        return False
    records.effects.update(later)
    added = records.latest.get(digest, AddedKey(digest, 0, digest, last.caller))
    records.latest[digest] = replace(added, effect_key=intent.key_digest)
    return True
