"""Which effect a call meets, given what is stored under its keys. No I/O.

A header's key, like a run's step, leads to the effect that it first reached. Otherwise the business
key leads to its latest effect, unless that one has set it free. Then the call is a new effect.
"""

from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from gateway.model.call import Call, Intent
from gateway.model.effect import Effect
from gateway.model.key_records import MAX_ADDED_KEYS, AddedKey, KeyRecords
from gateway.model.states import RESOLVED, Grounds, State


class Match(Struct, frozen=True):
    call: Call  # as it compares with the effect; for a new one, with its own key
    effect: Effect | None = None
    must_rebind: bool = False  # nothing else is known until the call is fingerprinted as `effect`
    by_business_key: bool = False  # and by no other
    is_known: bool = True  # the effect is its caller's, or has a key of its caller's
    keys: tuple[AddedKey, ...] = ()  # to add, unless the call is refused
    in_the_way: Effect | None = None  # it must give its business key up before the call goes on
    is_undecided: bool = False  # a retry or a new intent, as another effect turns out


def match(
    call: Call,
    records: KeyRecords,
    over: Collection[str] = (),
    pinned: Effect | None = None,
    earlier: Collection[Effect] = (),
) -> Match:
    """`over` has the effects whose window has passed, or that were superseded or undone.

    `earlier` has those that may bind the business key, although it does not lead to them.
    `records` must hold the effects that the `rejections` of its holders name.
    """
    intent = call.intent
    assert intent is not None
    holders = records.holders(intent.business.digests) if intent.business else []
    holders = list({each.id: each for each in (*holders, *earlier)}.values())
    reached = [pinned] if pinned else _by_header_key(intent, records, holders)
    if not (reached or holders):
        keys = tuple(_new_keys(call, records, intent.key_digest, True, ()))
        return Match(call, keys=keys)
    recent = [each for each in holders if each.id not in over]
    ids = dict.fromkeys(one for each in recent for one in (*each.rejections, *_if_rejected(each)))
    rejected = [each for each in records.effects.values() if each.id in ids]
    for each in (*reached, *holders, *rejected):
        if each.unreadable or call.bound_as(each) is None:
            is_known = _is_known(call, each, records)
            return Match(call, each, must_rebind=not each.unreadable, is_known=is_known)

    binding = [each for each in holders if not _is_free(call, each, records, each.id in over)]
    effect = _first(
        [each for each in reached if _asks_for(call, each)],
        reached,
        [each for each in rejected if each.fingerprint and _asks_for(call, each)],
        [each for each in binding if each.state is State.SUCCEEDED and _asks_for(call, each)],
        [each for each in binding if each.state is not State.RELEASED and _asks_for(call, each)],
        [each for each in binding if each.state is not State.RELEASED or each.restarts],
        binding,
    )
    if effect is None:
        return _following(call, records, holders, tuple(ids))
    found = _meeting(call, records, effect, holders, binding)
    if _would_pass_a_rejection(call, effect, rejected) or _cannot_take_over(call, effect, records):
        found = replace(found, keys=(), in_the_way=effect)
    elif effect.follows and not {*ids} <= {effect.id, *effect.rejections}:
        # Nobody looks behind an effect that follows another, so it would hide those rejections.
        found = replace(found, keys=tuple(key for key in found.keys if key.turn == 0))
    return found if reached else replace(found, by_business_key=True)


def is_closed(effect: Effect) -> bool:
    """Whether another effect may take its business key without replacing it first."""
    is_cancelled = effect.state is State.CANCELLED and effect.grounds is not Grounds.REJECTED
    return effect.replaced or is_cancelled or effect.state is State.SUCCEEDED


def _by_header_key(intent: Intent, records: KeyRecords, holders: list[Effect]) -> list[Effect]:
    """More than one only in what release 0.1.0 stored, which let business keys share this key."""
    found: list[Effect | None] = [e for e in holders if records.has_any(e, intent.header_keys)]
    for digest in intent.header_keys:
        found += [records.effects.get(digest), records.holder(digest)]
    if not any(found) and intent.older_key is not None:
        older = records.effects.get(intent.older_key)
        found = [older] if older and older.keyed_digest is None else []
    return list(filter(None, found))


def _is_free(call: Call, holder: Effect, records: KeyRecords, is_over: bool) -> bool:
    """Whether this call may take the holder's business key for a new effect."""
    if holder.state not in RESOLVED or holder.conflict or holder.restarts:
        return False
    if holder.state is State.SUCCEEDED:
        return is_over
    if holder.replaced:
        return True
    # A tool may refuse one spelling and take another.
    is_same = _asks_for(call, holder, exactly=True)
    if holder.state is State.RELEASED:
        return not is_same or records.tally(holder).count >= MAX_ADDED_KEYS
    if holder.state is State.FAILED:
        return is_over or not is_same or holder.fingerprint is None
    return is_over or holder.grounds is Grounds.REJECTED


def _would_pass_a_rejection(call: Call, effect: Effect, rejected: list[Effect]) -> bool:
    """It began before that was known to concern it, so it would start again unapproved."""
    return effect.can_start_again and any(
        each.id not in effect.rejections or (each.fingerprint and _asks_for(call, each))
        for each in rejected
    )


def _cannot_take_over(call: Call, effect: Effect, records: KeyRecords) -> bool:
    """Another caller began it under a key of its own, which has been shared only since."""
    is_anothers = effect.caller != call.identity.caller and not records.tally(effect).is_shared
    return is_anothers and effect.can_start_again and _asks_for(call, effect)


def _following(
    call: Call, records: KeyRecords, holders: list[Effect], rejections: tuple[str, ...]
) -> Match:
    intent = call.intent
    assert intent is not None and intent.business is not None
    digest = records.own_key_after(intent.business, call.tool)
    intent = replace(intent, key_digest=digest, follows=holders[0].id, rejections=rejections)
    return Match(
        replace(call, intent=intent),
        keys=tuple(_new_keys(call, records, digest, True, holders)),
        in_the_way=next((each for each in holders if not is_closed(each)), None),
    )


def _meeting(
    call: Call, records: KeyRecords, effect: Effect, holders: list[Effect], binding: list[Effect]
) -> Match:
    bound = call.bound_as(effect)
    assert bound is not None
    found = Match(bound, effect, is_known=_is_known(call, effect, records))
    others = [each for each in holders if each.id != effect.id]
    # Whether it gains the business keys that are unused, and from whom it takes the others.
    takes, free = True, list[Effect]()
    if not bound.asks_for(effect):
        if effect.state is not State.CANCELLED:
            return found
        takes = False  # its header's key is told that nothing will happen, and that must hold
    elif effect.can_start_again:
        # It began under a header's key alone, and its business key may have been used since.
        if any(each in binding and each.state is not State.RELEASED for each in others):
            return replace(found, in_the_way=effect)
        free = others
    elif effect in holders:
        free = [e for e in others if is_closed(e) and e not in binding and not effect.replaced]
    else:
        # An erased effect may be of any request. One that an operator recorded is taken for this.
        is_this = effect.fingerprint is not None or effect.action is None
        is_cancelled = effect.state is State.CANCELLED
        takes = is_this and (not is_cancelled or effect.grounds is Grounds.REJECTED)
        may_happen = is_this and not (is_cancelled or _is_undone(effect))
        if may_happen and _is_older_than_its_key(call, effect, records):
            free = [each for each in others if each not in binding or _is_undone(each)]
    return replace(
        found,
        keys=tuple(_new_keys(call, records, effect.key_digest, takes, free)),
        in_the_way=next((each for each in free if not is_closed(each)), None),
    )


def _is_older_than_its_key(call: Call, effect: Effect, records: KeyRecords) -> bool:
    business = call.intent.business if call.intent else None
    return business is not None and not records.has_any(effect, business.digests)


def _new_keys(
    call: Call, records: KeyRecords, own: bytes, with_business: bool, free: Collection[Effect]
) -> Iterator[AddedKey]:
    """Those that are unused, and the business keys of the holders that are `free`."""
    intent, caller = call.intent, call.identity.principal
    assert intent is not None
    # A header may be read in two ways. Once one has an effect, the other is left to another intent.
    if not records.holders(intent.header_keys):
        yield from (AddedKey(each, 0, own, caller) for each in intent.header_keys if each != own)
    for digest, scope in intent.business.digests.items() if intent.business else ():
        holder = records.holder(digest)
        # Its own key is added too where it is shared, which nothing else would record.
        is_unused = holder is None and with_business and (digest != own or scope is None)
        if is_unused or holder in free:
            yield AddedKey(digest, records.next_turn(digest), own, scope)


def _is_known(call: Call, effect: Effect, records: KeyRecords) -> bool:
    intent = call.intent
    assert intent is not None
    principal, scopes = call.identity.principal, intent.business.digests if intent.business else {}
    own = [digest for digest, scope in scopes.items() if scope == principal]
    is_own = effect.principal == principal
    return is_own or records.has_any(effect, (*intent.header_keys, *own))


def _asks_for(call: Call, effect: Effect, *, exactly: bool = False) -> bool:
    bound = call.bound_as(effect)
    return bound is not None and bound.asks_for(effect, exactly=exactly)


def _is_undone(effect: Effect) -> bool:
    is_open = effect.conflict or effect.restarts
    return effect.state in (State.FAILED, State.RELEASED) and not is_open


def _if_rejected(effect: Effect) -> list[str]:
    return [effect.id] * (effect.grounds is Grounds.REJECTED)


def _first(*lists: list[Effect]) -> Effect | None:
    return next((each[0] for each in lists if each), None)
