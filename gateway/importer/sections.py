"""The text that an import adds to gateway.toml."""

import re
from collections import Counter
from collections.abc import Sequence, Set
from itertools import zip_longest

from gateway.config.toml_text import Hint, comment, one_line, setting
from gateway.importer import logins, names
from gateway.importer.description import Description
from gateway.importer.operations import Imported
from gateway.importer.plan import Plan, Verdict
from gateway.importer.suggestions import Suggestions, key_parameter
from gateway.model.errors import GatewayError

_MARKS_IN_A_LINE = 8
_PLAIN_URL = re.compile(r"https?://[\w.:\[\]-]+(/[\w.:/%~@+=,-]*)?", re.ASCII)


def url_of(description: Description) -> str:
    server = description.servers[0]
    if not _PLAIN_URL.fullmatch(server):
        said = f"only {one_line(server)!r}" if server.strip("/") else "nothing"
        raise GatewayError(
            f"The description gives {said} as the API's address. Give the whole address with "
            "--upstream URL."
        )
    return server.rstrip("/")


def tool_section(tool: str, description: Description, url: str, headers: Sequence[str]) -> str:
    lines = [f"[tools.{tool}]  # served at /tools/{tool}/...", setting("url", url)]
    if others := description.servers[1:]:
        lines += comment(f"The description also lists {', '.join(others)}")
    lines.append('unmatched = "deny"  # a write that matches no operation is refused')
    if given := [header.partition(":") for header in headers]:
        lines.append(setting("headers", {name.strip(): value.strip() for name, _, value in given}))
    else:
        lines += comment("The tool's credential, from the environment. Agents never hold it.")
        lines += [line for hint in logins.hints(tool, description.logins) for line in hint.lines]
    keys = filter(None, map(key_parameter, description.writes))
    for name, _ in Counter(each.name for each in keys if each.place == "header").most_common(1):
        lines += Hint("The API takes an idempotency key here.", {"key_header": name}).lines
    lines += comment(
        "After a lost answer, an effect is in doubt until a person resolves it, unless you set "
        "`recovery`. A write needs an Idempotency-Key, unless its operation has a `key`. None is "
        "suggested where it would merge the first and last of on, off, on. To forbid a write, keep "
        "its operation and grant it to nobody: if you delete it, a wider route may take its calls."
    )
    return "\n".join(lines) + "\n"


def operation_sections(tool: str, description: Description, plan: Plan, marks: Set[str]) -> str:
    """Empty where the file has it all."""
    seen = sorted({names.mark(each.write) for each in (*plan.new, *plan.present)} - marks)
    if not seen:
        return ""
    suggestions = Suggestions(description, [*plan.present, *plan.new])
    lines = [line for each in plan.new for line in _operation(tool, each, suggestions)]
    lines += ["", *comment(f"Imported from {one_line(description.title)}.")]
    for each in plan.findings:
        if each.verdict is Verdict.LEFT_OUT:
            lines += comment(f"Left out: {one_line(each.match, 300)}. {each.note}")
    lines += comment("By these marks, a later import does not put back what you remove.")
    for row in zip_longest(*[iter(seen)] * _MARKS_IN_A_LINE, fillvalue=""):
        lines.append(f"### imported {tool}: {' '.join(row)}".rstrip())
    return "\n".join(lines) + "\n"


def server_line(tool: str, description: Description) -> str:
    """By this, a later import sees that the API has moved."""
    return f"### server of {tool}: {server_of(description)}\n"


def server_of(description: Description) -> str:
    return one_line(description.servers[0], 300).rstrip("/") or "/"


def server_in(text: str, tool: str) -> str | None:
    found = re.findall(rf"^[ \t]*### server of {re.escape(tool)}: (\S.*)", text, re.MULTILINE)
    return found[-1].strip() if found else None


def marks_in(text: str, tool: str) -> set[str]:
    rows = re.findall(rf"^[ \t]*### imported {re.escape(tool)}: (.*)", text, re.MULTILINE)
    return {mark for row in rows for mark in row.split()}


def _operation(tool: str, operation: Imported, suggestions: Suggestions) -> list[str]:
    summary = one_line(re.sub(r"</?\w+>", "", operation.write.summary), 80)
    lines = ["", f"[tools.{tool}.operations.{operation.name}]" + (summary and f"  # {summary}")]
    lines.append(setting("match", operation.route.text))
    if operation.when:
        lines.append(setting("when", operation.when))
    if operation.route.method == "GET":
        lines.append("effect = true  # though it is a GET")
    lines += [line for warning in operation.warnings for line in comment(warning)]
    if operation.deny_get:
        lines.append("deny_get = true")
    return lines + [line for hint in suggestions.hints(operation) for line in hint.lines]
