"""The DELETE that takes a create back, where the description shows which value it needs."""

import re
from collections.abc import Sequence

from gateway.importer.description import Parameter
from gateway.importer.document import text
from gateway.importer.operations import Imported
from gateway.importer.words import words
from gateway.model import templates

_LAST_PARAMETER = re.compile(r"(.*)/\{[\w-]+\}(\.\w+)?", re.ASCII)
_PLAIN_FIELD = re.compile(r"[\w-]{1,100}", re.ASCII)
# To delete the record of a message, a call or a payment takes nothing back.
_REACHES_OUT = {
    *("send", "outgoing", "email", "mail", "sms", "notification", "invite", "invitation"),
    *("pay", "payment", "payout", "charge", "refund", "transfer"),
}
_SCALARS = ("string", "integer", "number")


class Deletes:
    def __init__(self, operations: Sequence[Imported]) -> None:
        self._by_collection: dict[str, tuple[Imported, str]] = {}  # each with any suffix
        for each in operations:
            item = _LAST_PARAMETER.fullmatch(_path(each))
            needs_more = any(p.is_required and p.place != "path" for p in each.write.parameters)
            if item and each.route.method == "DELETE" and not (each.when or needs_more):
                suffix = item[2] or ""
                self._by_collection[_blank(item[1] + suffix)] = each, suffix

    def undo_of(self, create: Imported) -> str | None:
        """Its `request`."""
        found = self._by_collection.get(_blank(_path(create)))
        first_sentence = re.split(r"\.[\s<]", create.write.summary)[0]
        last_segment = _path(create).rpartition("/")[2]
        said = words(f"{create.write.operation_id} {first_sentence} {last_segment}")
        if found is None or _REACHES_OUT & {*said, *(each.removesuffix("s") for each in said)}:
            return None
        delete, suffix = found
        collection = _path(create).removesuffix(suffix)
        if (member := _id(create, delete, collection.rpartition("/")[2])) is None:
            return None
        above = re.sub(r"\{([\w-]+)(\.\.\.)?\}", r"{path.\1}", collection)
        target = f"{above}/{{answer.{member}}}{suffix}"
        return f"DELETE {target}" if templates.is_target(target) else None


def _id(create: Imported, delete: Imported, collection: str) -> str | None:
    """A wrong member could name another record, as an issue's id does in place of its number."""
    name = delete.write.path.rpartition("{")[2].partition("}")[0]
    wanted = next((e for e in delete.write.parameters if (e.place, e.name) == ("path", name)), None)
    if wanted is None or not (said := words(name)):
        return None
    members = {
        tuple(words(each.name)): each
        for each in create.write.answer
        if _PLAIN_FIELD.fullmatch(each.name) and _type(each)
    }
    if same := members.get(tuple(said)):
        # Beside an id, a member that is named as the thing itself is a part of it, or its secret.
        is_thing = ("id",) in members and _is_one_of(collection, said)
        return None if is_thing else same.name
    last = "number" if said[-1] == "index" else said[-1]
    if last in ("id", "sid", "uuid", "number", "name", "slug"):
        is_own = len(said) == 1 or _is_one_of(collection, said[:-1])
        return members[last,].name if is_own and (last,) in members else None
    # As in /customers/{customer}
    is_by_name = "name" in words(text(wanted.facts.get("description")))
    if (own := members.get(("id",))) and _is_one_of(collection, said) and not is_by_name:
        return own.name if _type(own) == _type(wanted) else None
    return None


def _is_one_of(collection: str, noun: list[str]) -> bool:
    """By all of its name: in /user_roles/{role_id}, the id is that of something else."""
    one = "".join(noun)
    return "".join(words(collection)) in (one, f"{one}s", f"{one}es", f"{one[:-1]}ies")


def _type(value: Parameter) -> str | None:
    given = value.facts.get("type")
    return next((e for e in (given if isinstance(given, list) else [given]) if e in _SCALARS), None)


def _path(operation: Imported) -> str:
    return operation.route.text.split()[1].rstrip("/")


def _blank(path: str) -> str:
    return templates.PLACEHOLDER.sub("{}", path)
