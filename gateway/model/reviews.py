"""Whose approvals an effect needs, and which of those that were given count.

Each need is judged by itself, so a person who is in two groups counts for both.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from gateway.model.effect import Approval, Effect, Need, Review

ANY_ONE = (Need(),)
# By credential, the present groups of each approver whose approvals still count.
Approvers = Mapping[str, frozenset[str]]


def of(effect: Effect) -> Review:
    """Release 0.1.0 stored none, and needed one approval by anyone."""
    return effect.review or Review(given=(effect.approval,) if effect.approval else ())


def merged(needs: Iterable[Need]) -> tuple[Need, ...]:
    """The same needs, without those that another implies. Empty where any one approver will do."""
    most: dict[str | None, int] = {}
    for need in needs:
        most[need.group] = max(need.count, most.get(need.group, 0))
    anyone = most.pop(None, 0)
    named = tuple(Need(group, most[group]) for group in sorted(filter(None, most)))
    return (*named, Need(None, anyone)) if anyone > max(most.values(), default=1) else named


def counts(approval: Approval, need: Need) -> bool:
    if approval.credential_id is None:
        # The command line is in no group, and its user may well hold a token too.
        return need == Need()
    return need.group is None or need.group in approval.groups


def missing(needs: Iterable[Need], given: Sequence[Approval]) -> tuple[Need, ...]:
    left = (Need(each.group, each.count - sum(counts(a, each) for a in given)) for each in needs)
    return tuple(each for each in left if each.count > 0)


def is_approved(effect: Effect, needs: Iterable[Need]) -> bool:
    return effect.approval is not None and not missing(needs, of(effect).given)


def renewed(review: Review, approvers: Approvers, needs: Iterable[Need] = ()) -> Review:
    """With these needs too, and with only the approvals that count now."""
    wanted = merged((*review.needs, *needs)) or ANY_ONE
    standing = (
        replace(each, groups=tuple(sorted(approvers[each.credential_id].intersection(each.groups))))
        if each.credential_id
        else each
        for each in review.given
        if each.credential_id is None or each.credential_id in approvers
    )
    given = tuple(each for each in standing if any(counts(each, need) for need in wanted))
    return replace(review, needs=wanted, given=given)


def without_texts(review: Review | None) -> Review | None:
    return review and replace(review, reason=None, rejection=None)


def stated(needs: Iterable[Need]) -> list[str] | None:
    """As a receipt states them."""
    return [f"{each.count} {each.group or '*'}" for each in needs] or None


def in_words(needs: Iterable[Need]) -> str:
    return " and ".join(
        f"{each.count} approval{'s' * (each.count != 1)}"
        + (f" from the group {each.group}" if each.group else "")
        for each in needs
    )
