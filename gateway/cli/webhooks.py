"""effect-gateway webhooks"""

from typing import Annotated

import typer

from gateway.cli import common
from gateway.cli.common import AsJson, Reason, actor, run

app = common.group("The configured webhooks, and how far each has come.")


@app.command("list")
def list_webhooks(as_json: AsJson = False) -> None:
    """List webhooks, with what holds each up and what it has skipped."""
    from gateway.admin import webhooks

    found = run(lambda access: webhooks.find(access, None))
    if as_json:
        common.print_json(found)
        return
    rows = [
        (e.name, e.after, e.behind, e.skipped, e.failures, e.retry_at, e.last_error) for e in found
    ]
    common.print_table(("name", "after", "behind", "skipped", "failures", "retry", "error"), rows)
    for hook in found:
        for each in hook.latest_skipped:
            again = " It is about to be tried again." if each.resend else ""
            common.say(f"{hook.name} skipped receipt {each.index}: {each.error}.{again}")


@app.command()
def resend(
    name: str,
    index: Annotated[int | None, typer.Option(help="Only the receipt with this index.")] = None,
    reason: Reason = None,
) -> None:
    """Have a running gateway try the receipts that a webhook skipped once more."""
    from gateway.admin import webhooks

    count = run(lambda access: webhooks.resend(access, actor(reason), name, index))
    common.say(f"Skipped receipts that {name} will try again: {count}.")


@app.command()
def move(
    name: str,
    after: Annotated[int, typer.Option(help="Go on with the receipt after this index.")],
    reason: Reason = None,
) -> None:
    """Deliver receipts again, or skip one that the receiver cannot take."""
    from gateway.admin import webhooks

    run(lambda access: webhooks.move(access, actor(reason), name, after))
    common.say(f"The webhook {name} goes on after receipt {after}.")
