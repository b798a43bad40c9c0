"""The keys, probes and undos that an import suggests. A person turns them on.

A description does not show which fields are the intent, so a key is never made of only some.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gateway.config.toml_text import Hint, Value
from gateway.importer.description import Description, Parameter, Write
from gateway.importer.document import text
from gateway.importer.operations import Imported
from gateway.importer.undos import Deletes
from gateway.importer.words import words

_WINDOW_SECONDS = 600
_MAX_SUPERSEDING = 4
_PLAIN_FIELD = re.compile(r"[\w-]{1,100}", re.ASCII)
_ITEM = re.compile(r"(.*)/\{([^{}/]*)\}(\.\w+)?/?")
_CREATES = {"create", "new", "send", "upload"}
_REPLACES = {"set", "update", "replace"}
_SETS_A_STATE = {
    *("add", "remove", "set", "update", "toggle", "switch", "enable", "disable", "start", "stop"),
    *("pause", "resume", "attach", "detach", "assign", "lock", "unlock", "cancel", "delete"),
}
# What a caller chooses for one record. An address or a parent's id would find earlier ones too.
_IDENTIFIES = re.compile(r"((unique|user|external|client)_?)?(name|id|ref|reference|slug|key|sku)")
_NAMES_A_KEY = re.compile(r"idempoten\w*(key|token|id)|deduplication_id|repeatability_request_id")
_MAY_NAME_A_KEY = re.compile(r"(client|request)_(\w+_)?(token|id|key)$")


def key_parameter(write: Write) -> Parameter | None:
    """Where the API takes an idempotency key."""
    for each in write.parameters:
        if each.place in ("header", "query", "body") and _PLAIN_FIELD.fullmatch(each.name):
            name, said = "_".join(words(each.name)), text(each.facts.get("description"))
            is_said = _MAY_NAME_A_KEY.search(name) and "idempoten" in said.lower()
            if is_said or _NAMES_A_KEY.search(name):
                return each
    return None


class Suggestions:
    """`operations` are those of the description that the file will have, by their names there."""

    def __init__(self, description: Description, operations: Sequence[Imported]) -> None:
        self._reads, self._deletes = description.reads, Deletes(operations)
        self._items: dict[str, tuple[str, str]] = {}  # by collection: its parameter, and any suffix
        for path in description.reads:
            if len(path) < 1000 and (item := _ITEM.fullmatch(path)):
                self._items[item[1] + (item[3] or "")] = item[2], item[3] or ""
        self._at_path: dict[object, list[Imported]] = defaultdict(list)
        for each in operations:
            self._at_path[each.route.segments].append(each)

    def hints(self, operation: Imported) -> Iterator[Hint]:
        if given := key_parameter(operation.write):
            resend = 'If the API says how long it keeps one, set recovery = "resend".'
            if given.place == "header":
                yield Hint(f"It takes a key in {given.name}, for the tool's key_header. {resend}")
            else:
                field = f"{given.place}.{given.name}"
                yield Hint(f"It takes an idempotency key. {resend}", {"key_field": field})
        yield from self._key(operation)
        if self._creates(operation) and not operation.when:
            yield from self._probe(operation)
            if request := self._deletes.undo_of(operation):
                yield Hint(
                    "This undoes it by deleting what it answered with. Leave it off if that record "
                    "may have been there before, or if deleting it takes nothing back.",
                    {"undo": {"request": request}},
                )

    def _creates(self, operation: Imported) -> bool:
        write = operation.write
        said = words(write.operation_id)
        # A first "post" is only the method.
        is_named = not _CREATES.isdisjoint(said) or "post" in said[1:]
        is_shown = write.answers_created or write.path.rstrip("/") in self._items
        return write.method == "POST" and (is_named or is_shown) and _SETS_A_STATE.isdisjoint(said)

    def _key(self, operation: Imported) -> Iterator[Hint]:
        settings: dict[str, Value] = {"key": "arguments", "window_seconds": _WINDOW_SECONDS}
        merges = "This merges equal requests for ten minutes, even if both were meant"
        route, group = operation.route, self._at_path[operation.route.segments]
        others = self._superseding(operation)
        # A subject is one field. With more parameters, one thing's write would free another's key.
        has_subject = len(route.parameters) == 1 and len(group) <= _MAX_SUPERSEDING
        subject: dict[str, Value] = {"subject": f"path.{''.join(route.parameters)}"}
        if others and has_subject:
            why = f"{merges}, unless one in superseded_by came between. Each needs its subject."
            yield Hint(why, settings | subject | {"superseded_by": others})
            return
        if self._creates(operation) and not others:
            yield Hint(f"{merges}.", settings)
        if has_subject and any(operation.name in self._superseding(each) for each in group):
            yield Hint("Another operation's superseded_by needs this.", subject)

    def _superseding(self, operation: Imported) -> list[str]:
        """The writes to the one thing that its path names, if they can undo it."""
        route, group = operation.route, self._at_path[operation.route.segments]
        if not route.parameters:
            return []
        if self._creates(operation):
            return [each.name for each in group if each.route.method == "DELETE"]
        if route.method == "DELETE":
            is_undone_here = any(each.route.method in ("PUT", "POST") for each in group)
        else:
            # POST /pay/{id} may add a payment each time, which no later one takes back.
            said = words(operation.write.operation_id)
            is_undone_here = route.method != "POST" or not _REPLACES.isdisjoint(said)
        return [each.name for each in group] if is_undone_here else []

    def _probe(self, operation: Imported) -> Iterator[Hint]:
        write, route = operation.write, operation.route
        path = re.sub(r"\{([\w-]+)(\.\.\.)?\}", r"{path.\1}", route.text.split()[1])
        fields = [
            each.name
            for each in write.parameters
            if each.place == "body"
            and each.is_required
            and _PLAIN_FIELD.fullmatch(each.name)
            and _IDENTIFIES.fullmatch("_".join(words(each.name)))
        ]
        read = self._reads.get(write.path)
        parameter, suffix = self._items.get(write.path.rstrip("/"), ("", ""))
        filters = [name for name in fields if read and name in read.filters]
        if read and route.segments and route.segments[-1].literal is None and not read.records:
            request, found = path, "status"
        elif parameter in fields and suffix.isascii():
            request, found = f"{path.removesuffix(suffix)}/{{body.{parameter}}}{suffix}", "status"
        elif read and filters and re.fullmatch(r"body(\.[\w-]+)?", read.records or "", re.ASCII):
            request, found = f"{path}?{filters[0]}={{body.{filters[0]}}}", str(read.records)
        else:
            return
        yield Hint(
            "After a lost answer, this takes what it finds for the call's effect, even if that was "
            "there before. Try it with `check --tool`.",
            {"recovery": "probe", "probe": {"request": f"GET {request}", "found": found}},
        )
