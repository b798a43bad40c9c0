"""Which actions have an undo, and what their tools' own settings would make of it."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass

from gateway.config.http import HttpTool
from gateway.config.profiles.paths import starts
from gateway.config.profiles.schema import Calls
from gateway.config.settings import Config
from gateway.config.undo import HttpUndo, McpUndo
from gateway.engine.understand import understand
from gateway.model import templates
from gateway.model.call import Call, Identity
from gateway.model.effect import Recovery, Undo
from gateway.model.problems import Problem
from gateway.model.request.routes import Route, route


@dataclass(frozen=True, slots=True)
class Checked:
    action: str  # as a grant names it
    undoes: str
    request: str
    recovery: Recovery | None = None
    refusal: str | None = None
    has_operation: bool = True


def undos(config: Config) -> list[Checked]:
    found = []
    for name, tool in config.tools.items():
        for action, operation in tool.operations.items():
            if undo := tool.undo_of(action):
                undoes = str(operation.match) if isinstance(undo, HttpUndo) else "tools/call"
                tried = _tried(config, name, action, undo)
                found.append(Checked(f"{name}.{action}.undo", undoes, *tried))
        if isinstance(tool, HttpTool):
            for label, calls in tool.profile.calls.items():
                found += dict.fromkeys(_of_profile(config, name, tool, label, calls))
    return found


def warnings(checked: list[Checked]) -> list[str]:
    said = [f"{e.action} ({e.undoes}) would be refused. {e.refusal}" for e in checked if e.refusal]
    # A profile's call that has no operation may well be one that nobody makes.
    if lost := [e.action for e in checked if e.recovery is Recovery.NONE and e.has_operation]:
        said.append(
            "after a lost answer these stay in doubt, unless an operation that matches the undo's "
            f"request has a `recovery`: {', '.join(dict.fromkeys(lost))}"
        )
    return said


def _of_profile(
    config: Config, name: str, tool: HttpTool, label: str, calls: Calls
) -> Iterator[Checked]:
    if calls.undo is None:
        return
    for own in _routes(calls, tool.base_path):
        path = templates.PLACEHOLDER.sub("0", own.text.split()[1])
        tried: tuple[Recovery | None, str | None]
        try:
            if (undo := calls.undo_at(tool.base_path, path)) is None:
                continue
            tried = _tried(config, name, own.method.lower(), undo)[1:]
        except Problem as problem:
            tried = None, problem.detail
        for action in (each for at in tool.router.overlapping(own) for each in at.names):
            if tool.operations[action].is_effect and not tool.undo_of(action):
                yield Checked(f"{name}.{action}.undo", label, calls.undo.request, *tried)
        is_named = any(at.choice.otherwise for at, _ in tool.router.find(own.method, path))
        if not is_named and tool.unmatched == "allow":
            action = f"{name}.{own.method.lower()}.undo"
            yield Checked(action, label, calls.undo.request, *tried, has_operation=False)


def _routes(calls: Calls, base: str) -> Iterator[Route]:
    """As a caller would spell them, below the tool's URL."""
    for template in calls.path:
        steps = template.strip("/").split("/")
        for start in starts(base):
            above, rest = steps[: start.count("/")], steps[start.count("/") :]
            if route(f"GET /{'/'.join(above)}").match("GET", start.split("/")) is not None:
                yield from (route(f"{method} /{'/'.join(rest)}") for method in calls.method)


def _tried(
    config: Config, tool: str, action: str, undo: HttpUndo | McpUndo
) -> tuple[str, Recovery | None, str | None]:
    """Its request in words, and its recovery or why it is refused."""
    request, refusal = undo.request if isinstance(undo, HttpUndo) else undo.tool, None
    for value in ("1", 1):  # the type of a field is not known, and a condition may need either
        try:
            call = _understood(config, tool, action, undo, value)
        except Problem as problem:
            refusal = problem.detail
            continue
        if call.objection is None:
            return request, call.terms.recovery, None
        refusal = call.objection[1]
    return request, None, refusal


def _understood(
    config: Config, tool: str, action: str, undo: HttpUndo | McpUndo, value: str | int
) -> Call:
    bound = tuple(undo.headers.items()) if isinstance(undo, HttpUndo) else ()
    request = undo.made(lambda _: value, bound, as_form=False)
    of = Undo("", f"{tool}.{action}.undo", 0, None, None, "")
    return asyncio.run(understand(config, Identity("", ""), tool, request, ["key"], undo=of))
