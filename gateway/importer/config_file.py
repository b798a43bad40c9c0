"""Adding an import to gateway.toml. The file only grows, so every edit and comment stays."""

import os
import shutil
import tempfile
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gateway.config.http import HttpTool
from gateway.config.load import ConfigError, load
from gateway.importer import sections
from gateway.importer.description import Description
from gateway.importer.plan import Plan, plan
from gateway.model.errors import GatewayError


@dataclass(frozen=True, slots=True)
class Addition:
    text: str
    plan: Plan
    url: str | None  # of a new tool
    allows_unmatched: bool = False
    moved: tuple[str | None, str] | None = None  # the server at the last import, if any, and now


def check_name(tool: str) -> None:
    if not tool.replace("-", "_").isidentifier():
        raise GatewayError("--tool: a name is letters, digits, _ and -, such as crm.")


def new_tool(
    tool: str, description: Description, upstream: str | None, headers: Sequence[str]
) -> Addition:
    url = upstream.strip() if upstream else sections.url_of(description)
    made = plan(description, url, {}, set())
    text = sections.tool_section(tool, description, url, headers)
    text += sections.operation_sections(tool, description, made, set())
    text += sections.server_line(tool, description)
    if not made.new:
        first = made.findings[0]
        raise GatewayError(f"No write can be imported. The first is {first.match!a}. {first.note}")
    return Addition(text, made, url)


def import_into(
    path: Path,
    tool: str,
    description: Description,
    upstream: str | None,
    headers: Sequence[str],
    write: bool,
) -> Addition:
    """Without `write`, all is checked and nothing is changed."""
    settings = load(path, need_secrets=False).tools.get(tool)
    before = path.read_bytes()
    marks = sections.marks_in(before.decode(), tool)
    if settings is None:
        addition = new_tool(tool, description, upstream, headers)
    elif not isinstance(settings, HttpTool) or settings.profile.form is not None:
        raise GatewayError(f"The tool {tool} takes no paths. Choose another name with --tool.")
    elif headers or (upstream and upstream.strip().rstrip("/") != settings.url.rstrip("/")):
        raise GatewayError(
            f"The tool {tool} exists, and an import changes none of its settings. Leave out "
            f"--upstream and --header, and edit {path}."
        )
    else:
        made = plan(description, settings.url, settings.operations, marks)
        text = sections.operation_sections(tool, description, made, marks)
        noted, server = sections.server_in(before.decode(), tool), sections.server_of(description)
        is_elsewhere = noted != server and not _is_at(settings.url, server)
        moved = (noted, server) if is_elsewhere and (noted or "//" in server) else None
        # A move is told at each import, until the operator has acted on it.
        if noted is None or (noted != server and not moved):
            text += sections.server_line(tool, description)
        addition = Addition(text, made, None, settings.unmatched == "allow", moved)
    if addition.text:
        added = "\n" * (1 if before.endswith(b"\n") else 2) + addition.text.lstrip("\n")
        after = before + added.replace("\n", "\r\n" if b"\r\n" in before else "\n").encode()
        try:
            _replace(path, before, after, write)
        except OSError as error:
            raise GatewayError(f"Cannot write beside {path}: {error.strerror}.") from None
    return addition


def _is_at(url: str, server: str) -> bool:
    """Of a server that is only a path, the host is not known."""
    own = url.rstrip("/").lower()
    return own == server.lower() or (server.startswith("/") and own.endswith(server.lower()))


def _replace(path: Path, before: bytes, after: bytes, write: bool) -> None:
    unchanged = f"{path} was left as it is"
    try:
        tomllib.loads(after.decode("utf-8-sig"))
    except tomllib.TOMLDecodeError as error:
        raise GatewayError(
            f"{unchanged}, since no section can be added to it: {error}. Write the tool and its "
            "operations as [sections], and not in { braces }."
        ) from None
    # Beside the file, since the paths in it start there.
    with tempfile.NamedTemporaryFile(dir=path.parent) as trial:
        trial.write(after)
        trial.flush()
        try:
            load(Path(trial.name), need_secrets=False)
        except ConfigError as error:
            cause = str(error).replace(f"{trial.name}: ", "")
            raise GatewayError(f"{unchanged}, since it would not load: {cause}") from None
    if not write:
        return
    target = path.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        with (new := Path(folder, target.name)).open("wb") as file:
            file.write(after)
            file.flush()
            os.fsync(file.fileno())
        shutil.copymode(target, new)
        os.chown(new, target.stat().st_uid, target.stat().st_gid)
        if target.read_bytes() != before:
            raise GatewayError(f"{unchanged}, since it changed during the import. Import again.")
        new.replace(target)
