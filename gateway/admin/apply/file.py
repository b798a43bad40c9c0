"""What a file of callers and grants holds, and how it is written."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC
from decimal import Decimal

from gateway.admin.apply.toml_lines import Lines
from gateway.admin.subject_links import Subject
from gateway.model.call import Role
from gateway.model.grant_text import GrantTerms
from gateway.model.problems import Code, Problem

_MISTAKES_SHOWN = 20
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")

Mistake = tuple[int, str]  # a line, and what is wrong there


@dataclass(frozen=True, slots=True)
class CallerEntry:
    role: Role = Role.AGENT
    groups: tuple[str, ...] | None = None  # None where the file does not say
    subjects: tuple[Subject, ...] = ()
    grants: tuple[GrantTerms, ...] = ()


@dataclass(frozen=True, slots=True)
class CallersFile:
    name: str
    callers: dict[str, CallerEntry]
    lines: Lines


def refusal(code: Code, name: str, mistakes: Iterable[Mistake]) -> Problem:
    told = [f"{name}, line {line}: {text}" for line, text in sorted(mistakes)]
    if len(told) > _MISTAKES_SHOWN:
        told[_MISTAKES_SHOWN:] = [f"And {len(told) - _MISTAKES_SHOWN} more."]
    return Problem(code, "\n".join([*told, "Nothing was changed."]))


def as_toml(callers: Mapping[str, CallerEntry]) -> str:
    """A file that `apply` reads back as these callers."""
    tables = []
    for name, entry in callers.items():
        table = f"callers.{name if _BARE_KEY.fullmatch(name) else _text(name)}"
        tables.append([f"[{table}]", *_caller_lines(entry)])
        tables += [[f"[[{table}.grants]]", *_grant_lines(terms)] for terms in entry.grants]
    return "\n".join("\n".join(lines) + "\n" for lines in tables)


def _caller_lines(entry: CallerEntry) -> Iterator[str]:
    yield f"role = {_text(entry.role)}"
    if entry.groups is not None:
        yield f"groups = [{', '.join(map(_text, entry.groups))}]"
    if entry.subjects:
        yield "subjects = ["
        for who in entry.subjects:
            yield f"  {{ issuer = {_text(who.issuer)}, subject = {_text(who.subject)} }},"
        yield "]"


def _grant_lines(terms: GrantTerms) -> Iterator[str]:
    yield f"action = {_text(terms.action)}"
    if terms.max:
        yield f"max = {_limits(terms.max)}"
    if terms.approve_over:
        yield f"approve_over = {_limits(terms.approve_over)}"
    if terms.budgets:
        yield f"budgets = [{', '.join(_text(str(budget)) for budget in terms.budgets)}]"
    if terms.approvers is not None:
        yield f"approvers = {_text(terms.approvers)}"
    if terms.approvals != 1:
        yield f"approvals = {terms.approvals}"
    if terms.expires_at is not None:
        yield f"expires = {terms.expires_at.astimezone(UTC).isoformat().replace('+00:00', 'Z')}"


def _limits(limits: Mapping[str, Decimal]) -> str:
    pairs = (f"{_text(name)} = {amount:f}" for name, amount in limits.items())
    return f"{{ {', '.join(pairs)} }}"


def _text(value: str) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
