"""effect-gateway policy"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli import common
from gateway.cli.common import AsJson, Reason, actor, plain, run, say
from gateway.model.decisions import Phase
from gateway.model.errors import GatewayError

if TYPE_CHECKING:
    from gateway.authority.policy.compiler import Source

app = common.group("The Rego policy that decides each call.")

_POLICY = "A Rego file, a folder, a bundle, the start of an earlier version's digest, or `default`."


@app.command()
def activate(path: Annotated[str, typer.Argument(help=_POLICY)], reason: Reason = None) -> None:
    """Make every replica decide by a policy from now on, and print its digest."""
    from gateway.admin import policies

    policy = _policy(path)
    print(run(lambda access: policies.activate(access, actor(reason), policy)).digest)
    say("The policy is active on every replica.")


@app.command()
def show(
    version: Annotated[str | None, typer.Argument(help="A digest's start, or `default`.")] = None,
    as_json: AsJson = False,
) -> None:
    """Print the active policy, or another version, with its source."""
    from gateway.admin import policies

    view = run(lambda access: policies.show(access, None, version))
    if as_json:
        common.print_json(view)
        return
    since = f", last activated {plain(view.activated_at)}" if view.activated_at else ""
    print(f"# {view.digest} ({view.kind}, {'active' if view.active else 'not active'}{since})")
    for name, text in view.files.items():
        print(f"\n# ---- {plain(name)}")
        for line in text.splitlines():
            print("\t".join(part and plain(part) for part in line.split("\t")))
    if view.fault:
        raise GatewayError(f"This version cannot be loaded. {view.fault}")


@app.command("list")
def list_versions(as_json: AsJson = False) -> None:
    """List the versions, the most recently activated first."""
    from gateway.admin import policies

    found = run(lambda access: policies.find(access, None))
    if as_json:
        common.print_json(found)
        return
    rows = [(each.digest, each.kind, "yes" * each.active, each.activated_at) for each in found]
    common.print_table(("digest", "kind", "active", "activated"), rows)


@app.command()
def explain(
    caller: str,
    target: Annotated[str, typer.Argument(help="Such as /tools/crm/customers/7/callbacks.")],
    method: Annotated[str, typer.Option("--method", "-X")] = "POST",
    data: Annotated[str, typer.Option("--data", "-d", help="The body, or @FILE.")] = "",
    header: Annotated[
        list[str] | None, typer.Option("--header", "-H", metavar="'NAME: VALUE'")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(help=f"Instead of the active one. {_POLICY}")
    ] = None,
    phase: Annotated[Phase | None, typer.Option(case_sensitive=False)] = None,
    time: Annotated[str | None, typer.Option(help="Such as 2031-01-31T17:00Z.")] = None,
    claims: Annotated[str | None, typer.Option(help="A JWT's claims as JSON, or @FILE.")] = None,
    user: common.User = None,
    approved_by: Annotated[str | None, typer.Option(metavar="NAME")] = None,
) -> None:
    """Print the input and the decision for a made-up call. Nothing is sent or recorded."""
    import msgspec

    from gateway.admin import explain

    pairs = [each.partition(":") for each in header or ()]
    if not all(colon for _, colon, _ in pairs):
        raise GatewayError("Write a header as 'Name: value'.")
    made_up = explain.MadeUpCall(
        caller,
        target,
        method,
        tuple((name, value) for name, _, value in pairs),
        common.given(data),
        phase,
        time,
        common.given(claims) if claims else None,
        approved_by,
        user,
    )
    candidate = None if policy is None else _policy(policy)
    explained = run(lambda access: explain.explain(access, None, made_up, candidate))
    for line in msgspec.json.format(explained).decode().split("\n"):
        print(line if line.isprintable() else "".join(map(_escaped, line)))


@app.command()
def build(
    path: Annotated[Path, typer.Argument(help="A Rego file or a folder.")],
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("policy.tar.gz"),
) -> None:
    """Check and compile a policy into a bundle, and print its digest. Needs only `opa`."""
    from gateway.authority.policy import bundles, compiler

    bundle = compiler.build(_source(path))
    if output.exists() and output.samefile(path):
        raise GatewayError(f"{output} is the policy itself. Name another file with --output.")
    try:
        output.write_bytes(bundle)
    except OSError as error:
        raise GatewayError(f"{output}: {error.strerror}.") from None
    print(bundles.digest(bundle))
    say(f"Wrote {output}. `effect-gateway policy activate {output}` needs no opa.")


@app.command()
def library() -> None:
    """Print the Rego that decides by grants, for `opa test` or an OPA server."""
    from gateway.authority.policy import compiler

    print(compiler.library()["grants.rego"].decode(), end="")


def _policy(text: str) -> Source | str:
    from gateway.admin import policies

    if not text:  # as an unset variable gives, and Path would read as this folder
        raise GatewayError(f"Name a policy. {_POLICY}")
    is_version = policies.names_a_version(text) and not Path(text).exists()
    return text if is_version else _source(Path(text))


def _source(path: Path) -> Source:
    from gateway.authority.policy import compiler

    source = compiler.read(path)
    if isinstance(source, dict) and path.is_file():
        for data in path.parent.glob("data.*"):
            if data.suffix in (".json", ".yaml", ".yml"):
                say(f"warning: {data} is not part of this policy. To include it, name the folder.")
    return source


def _escaped(character: str) -> str:
    return character if character.isprintable() else json.dumps(character)[1:-1]
