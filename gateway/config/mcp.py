"""The `[tools.*]` sections of the kind "mcp"."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote

from msgspec.structs import replace
from pydantic import AfterValidator, Field, model_validator

from gateway.config.credentials import Given
from gateway.config.operations import ModeSetting, Operation, RecoverySettings
from gateway.config.outcomes import BaseProbe, RuleSettings, Template
from gateway.config.remote import RemoteTool, Url
from gateway.config.undo import McpUndo
from gateway.config.values import (
    ONE_OR_MORE,
    Count,
    File,
    InvalidSetting,
    Seconds,
    Section,
    checked_by,
)
from gateway.model import expressions, mcp, probes
from gateway.model.effect import MCP_MATCH, SETTLE_SECONDS, Probe, Recovery, Rules
from gateway.model.mcp import name_of
from gateway.model.messages import Request
from gateway.model.request.conditions import Choice
from gateway.model.request.content import LazyContent
from gateway.model.request.fields import field
from gateway.model.request.router import Router
from gateway.model.states import State

_ToolName = Annotated[str, checked_by(mcp.check_name)]
_Spelled = Annotated[str, AfterValidator(lambda name: mcp.spelled(unquote(name)))]


class McpProbeSection(BaseProbe):
    tool: _ToolName
    arguments: dict[str, Template]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.found == "status":
            raise InvalidSetting(
                "found", fix='a result has no status; write "body" or one of its fields'
            )
        try:
            _only_arguments(probes.fields_used(self.stored()))
        except ValueError as error:
            raise InvalidSetting("arguments", fix=str(error)) from None
        return self

    def stored(self) -> Probe:
        arguments = json.dumps(self.arguments)
        return Probe(self.tool, self.found, arguments, self._stored_where, self.complete_when)


class McpRules(RuleSettings):
    @model_validator(mode="after")
    def _check_no_headers(self) -> Self:
        for state, rule in self.stated_rules.items():
            if expressions.reads(rule, "headers"):
                raise InvalidSetting(f"{state}_when", fix="an MCP result has no headers")
        return self


class McpOperation(Operation, RecoverySettings, McpRules, ModeSetting):
    """Named after the MCP tool, unless `match` names that. Its arguments are `body`."""

    match: _ToolName | None = None
    superseded_by: Annotated[tuple[_Spelled, ...], ONE_OR_MORE] = ()
    undo: McpUndo | None = None
    probe: McpProbeSection | None = None  # type: ignore[assignment]

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        subjects = [self.subject] if self.subject else []
        named = {"key": self.key_fields, "ignore": self.ignore, "subject": subjects}
        named["undo"] = self.undo.request_fields if self.undo else []
        for key, selectors in named.items():
            try:
                _only_arguments(selectors)
            except ValueError as error:
                raise InvalidSetting(key, fix=str(error)) from None
        return self


class McpTool(RemoteTool, McpRules):
    kind: Literal["mcp"]
    url: Url = ""
    command: tuple[Annotated[str, Field(pattern=r"^[^\x00]*$")], ...] = Field((), repr=False)
    env: dict[
        Annotated[str, Field(pattern=r"^[^=\x00]+$")], Annotated[str, Field(pattern=r"^[^\x00]*$")]
    ] = Field(default={}, repr=False)
    cwd: File = Field(default=Path(), validate_default=True)
    max_processes: Count = 32
    idle_seconds: Seconds = 600
    trust_read_only_hint: bool = False
    error_result: Literal["failed", "in_doubt"] = "in_doubt"
    allowed_origins: tuple[str, ...] = ()
    probe: McpProbeSection | None = None  # type: ignore[assignment]
    operations: dict[_ToolName, McpOperation] = {}

    @model_validator(mode="before")
    @classmethod
    def _spell_names(cls, table: Any) -> Any:
        """An operation's name is part of its action."""
        if not (isinstance(table, dict) and isinstance(named := table.get("operations"), dict)):
            return table
        spelled = {mcp.spelled(unquote(name)): each for name, each in named.items()}
        if len(spelled) < len(named):
            raise InvalidSetting("operations", fix="two of them name the same tool")
        return table | {"operations": spelled}

    @cached_property
    def router(self) -> Router:
        return Router({})

    @cached_property
    def _by_tool(self) -> dict[str, dict[str, McpOperation]]:
        found: dict[str, dict[str, McpOperation]] = {}
        for name, operation in self.operations.items():
            found.setdefault(operation.match or unquote(name), {})[name] = operation
        return found

    @cached_property
    def _choices(self) -> dict[str, Choice]:
        return {
            tool: Choice({name: each.when for name, each in operations.items()})
            for tool, operations in self._by_tool.items()
        }

    @cached_property
    def _by_loose_name(self) -> dict[str, str]:
        aliases = {unquote(name): tool for tool, named in self._by_tool.items() for name in named}
        return {
            _loosely(name): tool for name, tool in (aliases | {t: t for t in self._by_tool}).items()
        }

    def operations_of(self, tool: str) -> dict[str, McpOperation]:
        """Those that a call to one of the server's tools may be."""
        return self._by_tool.get(tool, {})

    def find_operation(self, request: Request, parsed: LazyContent) -> str:
        return self._picked(request, parsed) or request.path[1:]

    def settings_for(self, name: str | None, request: Request, parsed: LazyContent) -> Any:
        """A call keeps its tool's name even where the `when` of that name does not hold."""
        return self.operations.get(self._picked(request, parsed) or "")

    def resembled(self, name: str) -> str | None:
        """The tool that a lenient server, or a grant, could take this other name for."""
        return None if name in self._by_tool else self._by_loose_name.get(_loosely(name))

    def _picked(self, request: Request, parsed: LazyContent) -> str | None:
        choice = self._choices.get(name_of(request)) if "/" not in request.path[1:] else None
        if choice is None or not choice.reads_request:
            return choice.otherwise if choice else None
        return choice.pick(request, parsed.get())

    def _given(self) -> Iterator[Given]:
        yield from super()._given()
        for name, value in self.env.items():
            yield Given(f"env.{name}", name, value)
        for before, argument in pairwise(("", *self.command)):
            if argument.startswith("-") and "=" in argument:
                yield Given("command", *argument.split("=", 1))
                continue
            is_value = before.startswith("-") and "=" not in before and argument[:2] != "--"
            yield Given("command", before if is_value else "", argument)

    @property
    def _address(self) -> str:
        # Not a command's arguments, which change with each version of the same server.
        return super()._address if self.url else "stdio"

    @property
    def _ignored_headers(self) -> tuple[str, ...]:
        # The protocol's own only repeat the message, and a server on stdio is given none.
        return tuple(dict.fromkeys(("mcp-*", *self.ignore_headers))) if self.url else ("*",)

    def _rules(self, operation: Operation | None, recovery: Recovery) -> Rules:
        # A receiver rolls back when its tool raises, and a permit that it was given leaves doubt.
        is_safe = recovery is Recovery.RECEIVER and "error_result" not in self.model_fields_set
        error_result = State.FAILED if is_safe else State(self.error_result)
        return replace(super()._rules(operation, recovery), error_result=error_result)

    def _inherited(self, settings: type[Section], operation: Operation | None) -> dict[str, Any]:
        values = super()._inherited(settings, operation) | {"match": MCP_MATCH}
        # A question on the session's own stream can be answered, and wake its tool, for this long.
        if (self.timeout_seconds or 0) > SETTLE_SECONDS:
            values.setdefault("settle_seconds", self.timeout_seconds)
        return values

    @model_validator(mode="after")
    def _check_matches(self) -> Self:
        for tool, operations in self._by_tool.items():
            seen: dict[str | None, str] = {}
            for name, operation in operations.items():
                if (other := seen.setdefault(operation.when, name)) != name:
                    fix = f"{other} matches the same calls; tell them apart with `when`"
                    raise InvalidSetting("operations", name, "match", fix=fix)
                if unquote(name) != tool and unquote(name) in self._by_tool:
                    raise InvalidSetting("operations", name, fix="that is another tool's name")
        return self

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        if bool(self.url) == bool(self.command):
            fix = 'give either a url or a command, such as ["npx", "-y", "some-server"]'
            raise InvalidSetting("url", fix=fix)
        of_http = ["ca_file", "keepalive_seconds", "key_header"]
        of_http += ["headers", "bind_headers", "ignore_headers"]
        of_http += ["auth", "proxy", "client_cert_file", "client_key_file"]
        of_stdio = ("env", "cwd", "max_processes", "idle_seconds")
        for key in self.model_fields_set.intersection(of_stdio if self.url else of_http):
            raise InvalidSetting(key, fix=f"it goes with {'command' if self.url else 'url'}")
        if self.bind_headers and any(each.recovery == "receiver" for each in self.terms.values()):
            raise InvalidSetting("bind_headers", fix="a receiver on MCP cannot check headers")
        return self


def _only_arguments(selectors: Iterable[str]) -> None:
    if any(field(selector).source != "body" for selector in selectors):
        raise ValueError("a tool's arguments are `body`, as in body.order_id")


def _loosely(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.lower())
