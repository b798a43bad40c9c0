"""The settings that say what a tool's answers prove, and how to look an effect up."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from gateway.config.values import InvalidSetting, Section, checked_by
from gateway.model import expressions, probes
from gateway.model.answers.classifier import RULED
from gateway.model.effect import Probe
from gateway.model.request.fields import field
from gateway.model.states import State


def _check_found(found: str) -> None:
    if found not in ("status", "body") and not (found.startswith("body") and field(found)):
        raise ValueError('write "status", "body", or a field of the answer such as "body.items"')


def _flattened(table: Any) -> Any:
    """TOML reads `a.b = 1` as a table in a table."""

    def pairs(prefix: str, inner: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in inner.items():
            if isinstance(value, dict):
                yield from pairs(f"{prefix}{name}.", value)
            else:
                yield prefix + name, value

    return dict(pairs("", table)) if isinstance(table, dict) else table


Template = Annotated[str | int | float | bool, checked_by(probes.check_template)]
_Member = Annotated[str, checked_by(lambda name: field(f"body.{name}"))]
_Rule = Annotated[str, checked_by(expressions.check)]


class RuleSettings(Section):
    """Set on a tool, and overridden one by one on an operation."""

    in_doubt_when: _Rule | None = None
    released_when: _Rule | None = None
    failed_when: _Rule | None = None
    succeeded_when: _Rule | None = None

    @property
    def stated_rules(self) -> dict[State, str]:
        return {state: rule for state in RULED if (rule := getattr(self, f"{state}_when"))}


class BaseProbe(Section):
    found: Annotated[str, checked_by(_check_found)]
    where: Annotated[dict[_Member, Template], BeforeValidator(_flattened)] = {}
    complete_when: Annotated[str, checked_by(probes.check_complete_when)] | None = None

    def stored(self) -> Probe:
        raise NotImplementedError

    @property
    def _stored_where(self) -> str | None:
        return json.dumps(self.where) if self.where else None

    @model_validator(mode="after")
    def _check_names_an_effect(self) -> Self:
        if not probes.names_an_effect(probe := self.stored()):
            raise InvalidSetting(
                "request" if probe.arguments is None else "arguments",
                fix="it must name the effect by {upstream_key} or a field such as {body.id}",
            )
        return self


class HttpProbe(BaseProbe):
    request: Annotated[str, checked_by(probes.check_request)]

    def stored(self) -> Probe:
        found = None if self.found == "status" else self.found
        return Probe(self.request, found, None, self._stored_where, self.complete_when)
