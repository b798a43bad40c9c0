"""What the importer needs of a description, in one form for OpenAPI 3 and Swagger 2."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gateway.importer import files
from gateway.importer.acting_reads import sign_of_acting
from gateway.importer.document import Document, Table, is_true, items, table, text
from gateway.importer.files import BadDescription
from gateway.model.errors import GatewayError
from gateway.model.problems import shown

MAX_WRITES = 10_000
# TRACE and the last are here so that they are listed as left out.
_WRITES = ("post", "put", "patch", "delete", "trace", "x-amazon-apigateway-any-method")
# AWS's query protocol runs an action whichever method brings it.
_ACTION = re.compile(r"[#?&]Action=")
_MAX_SERVERS = 5


@dataclass(frozen=True, slots=True)
class Parameter:
    place: str  # path, query, header, body or answer
    name: str
    is_required: bool
    facts: Table  # its own members, and its schema's


@dataclass(frozen=True, slots=True)
class Write:
    method: str
    path: str  # as the description spells it, with any query or fragment
    server: str
    operation_id: str
    summary: str
    parameters: tuple[Parameter, ...]
    answers_created: bool
    why_not_a_read: str | None = None  # where a GET is taken for a write by its words
    answer: tuple[Parameter, ...] = ()  # the members of a POST's answer

    def __str__(self) -> str:
        return f"{self.method} {self.path}"


@dataclass(frozen=True, slots=True)
class Read:
    filters: tuple[str, ...]  # its query's parameters
    records: str | None  # the field of its answer that holds a list


@dataclass(frozen=True, slots=True)
class Description:
    title: str
    servers: tuple[str, ...]  # at least one, which may be only a path, or empty
    logins: tuple[Table, ...]  # its security schemes
    writes: tuple[Write, ...]
    reads: dict[str, Read]  # by path


def read(path: Path) -> Description:
    try:
        return _describe(Document(files.parse(path)))
    except BadDescription as error:
        raise GatewayError(f"{path}: {error}") from None


def _describe(document: Document) -> Description:
    root, writes, reads = document.root, [], {}
    for path, item in _paths(document):
        for method, given in _operations(item):
            operation = document.require(given, what := shown(f"{method} {path}"))
            parameters = _parameters(document, item, operation, what)
            operation_id = text(operation.get("operationId"))
            summary = text(operation.get("summary")) or text(operation.get("description"))
            creates, why = "201" in table(operation.get("responses")), None
            is_get = method == "GET" and not (_ACTION.search(path) and "post" in item)
            if is_get and not (why := sign_of_acting(path, operation_id, summary, creates)):
                filters = tuple(each.name for each in parameters if each.place == "query")
                reads[path] = Read(filters, _records(document, operation))
                continue
            server = _servers(document, operation, item)[0]
            answer = _answer(document, operation) if method == "POST" else ()
            writes.append(
                Write(method, path, server, operation_id, summary, parameters, creates, why, answer)
            )
        if len(writes) > MAX_WRITES:
            raise BadDescription(f"it is over the limit of {MAX_WRITES:,} writes.")
    if not writes:
        raise BadDescription('it has no POST, PUT, PATCH or DELETE under "paths".')
    info = table(root.get("info"))
    schemes = root.get("securityDefinitions") or table(root.get("components")).get(
        "securitySchemes"
    )
    return Description(
        f"{text(info.get('title'))} {text(info.get('version'))}".strip() or "a description",
        _servers(document),
        tuple(map(document.follow, table(schemes).values())),
        tuple(writes),
        reads,
    )


def _paths(document: Document) -> Iterator[tuple[str, Table]]:
    for member in ("paths", "x-ms-paths"):  # Azure keeps those with a query in the second
        for path, item in document.require(document.root.get(member), f'"{member}"').items():
            if not str(path).startswith("x-"):
                yield str(path), document.require(item, f"the path {shown(str(path))}")


def _operations(item: Table) -> Iterator[tuple[str, Any]]:
    for method, operation in item.items():
        if text(method).lower() in ("get", *_WRITES):
            yield method.upper(), operation
    for method, operation in table(item.get("additionalOperations")).items():
        yield text(method).upper(), operation


def _servers(document: Document, *nearer: Table) -> tuple[str, ...]:
    root = document.root
    if document.is_swagger:
        schemes, host = items(root.get("schemes")), text(root.get("host"))
        scheme = "http" if "http" in schemes and "https" not in schemes else "https"
        base = "/" + text(root.get("basePath")).lstrip("/")
        return (f"{scheme}://{host.rstrip('/')}{base}" if host else base,)
    given = [items(each.get("servers")) for each in (*nearer, root)]
    listed: list[Any] = next(filter(None, given), [None])
    return tuple(_filled(table(server)) for server in listed[:_MAX_SERVERS])


def _filled(server: Table) -> str:
    def default(variable: re.Match[str]) -> str:
        given = table(table(server.get("variables")).get(variable[1])).get("default")
        return given if isinstance(given, str) and len(given) < 200 else variable[0]

    return text(re.sub(r"\{([^{}]*)\}", default, text(server.get("url")).strip()))


def _parameters(
    document: Document, item: Table, operation: Table, what: str
) -> tuple[Parameter, ...]:
    found = {}
    body = _schema(document.follow(operation.get("requestBody")))
    for given in (*items(item.get("parameters")), *items(operation.get("parameters"))):
        own = document.require(table(given), f"a parameter of {what}")
        place, name = text(own.get("in")), text(own.get("name"))
        if place == "body":
            body = own.get("schema")
            continue
        place = "body" if place == "formData" else place
        facts = document.follow(own.get("schema")) | own
        found[place, name] = Parameter(place, name, is_true(own.get("required")), facts)
    members, required = document.properties(body)
    fields = (Parameter("body", name, name in required, each) for name, each in members.items())
    return (*found.values(), *fields)


def _schema(message: Table) -> Any:
    """Of a request's body or an answer."""
    forms = table(message.get("content"))
    return table(forms.get("application/json") or next(iter(forms.values()), message)).get("schema")


def _answer(document: Document, operation: Table) -> tuple[Parameter, ...]:
    answers = table(operation.get("responses"))
    schema = _schema(document.follow(answers.get("201") or answers.get("200")))
    members, required = document.properties(schema)
    return tuple(Parameter("answer", name, name in required, e) for name, e in members.items())


def _records(document: Document, operation: Table) -> str | None:
    schema = _schema(document.follow(table(operation.get("responses")).get("200")))
    if document.follow(schema).get("type") == "array":
        return "body"
    members, _ = document.properties(schema)
    lists = [name for name, member in members.items() if member.get("type") == "array"]
    return f"body.{lists[0]}" if len(lists) == 1 else None
