"""The scenarios, in order. Each checks what it claims, and counts tasks in the CRM's own ledger."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from gateway.demo.narration import action, check, result, say, table
from gateway.demo.setup import Demo, until


def _task(claim: str, call_at: str = "09:00") -> dict[str, str]:
    return {"claim": claim, "call_at": call_at}


def _check_ledger(demo: Demo, claim: str, expected: int) -> None:
    tasks = f"{expected} task{'' if expected == 1 else 's'}"
    check(len(demo.crm.tasks(claim)) == expected, f"The CRM's ledger has {tasks} for {claim}.")


def without_the_gateway(demo: Demo) -> None:
    say("An agent books a callback, and retries. This CRM ignores Idempotency-Key.")
    for _ in range(2):
        demo.create_task("step-0", _task("C-100"), direct=True)
    _check_ledger(demo, "C-100", 2)


def retry(demo: Demo) -> None:
    first, second = (demo.create_task("step-1", _task("C-101")) for _ in range(2))
    check(
        first.status == 201 and second.replayed and second.document == first.document,
        "The retry got the first answer.",
    )
    _check_ledger(demo, "C-101", 1)


def changed_payload(demo: Demo) -> None:
    say("The model is asked again and picks another time, under the same key.")
    reply = demo.create_task("step-1", _task("C-101", call_at="15:30"))
    check(reply.problem == "payload_mismatch", "It was refused, and not given the old answer.")
    _check_ledger(demo, "C-101", 1)


def crash(demo: Demo) -> None:
    say("The worst moment: the CRM has made the task, and has not answered yet.")
    demo.crm.answering.clear()
    with ThreadPoolExecutor(1) as background:
        try:
            call = background.submit(demo.create_task, "step-2", _task("C-102"))
            until(lambda: demo.crm.tasks("C-102"), "the CRM to make the task")
        finally:
            demo.kill_gateway()
    demo.crm.answering.set()
    check(isinstance(call.exception(), ConnectionError), "The agent got no answer.")
    demo.start_gateway()
    say("The agent does not retry. The gateway finds the orphan and asks the CRM.")
    until(lambda: demo.look_up("step-2")["state"] not in ("running", "in_doubt"), "recovery")
    effect = demo.look_up("step-2")
    action("GET /v1/effects?key=step-2")
    result(f"state: {effect['state']}, grounds: {effect['grounds']}, attempts: {effect['attempt']}")
    check(
        (effect["state"], effect["grounds"], effect["attempt"]) == ("succeeded", "probe", 1),
        "A look-up settled it, and nothing was sent again.",
    )
    _check_ledger(demo, "C-102", 1)


def revocation(demo: Demo) -> None:
    demo.command("grants", "revoke", demo.grant, "--wait")
    reply = demo.create_task("step-3", _task("C-103"))
    check(reply.problem == "denied", "The very next call was denied.")
    _check_ledger(demo, "C-103", 0)


def receipts(demo: Demo) -> None:
    say("Each was written by the very transaction that it describes.")
    expected_types = {
        "step-1": ["admitted", "succeeded", "payload_mismatch"],
        "step-2": ["admitted", "in_doubt", "succeeded"],
    }
    for key, expected in expected_types.items():
        effect = demo.look_up(key)
        action(f"GET /v1/effects/{effect['id']}")
        for receipt in effect["receipts"]:
            grounds = f"grounds: {receipt['grounds']}" if "grounds" in receipt else ""
            grant = f"grant: {receipt['grant_id']}" if receipt["type"] == "admitted" else ""
            time = datetime.fromisoformat(receipt["time"]).time().isoformat("milliseconds")
            result(f"{time}  {receipt['type']:<18}{grant or grounds}")
        found = iter(receipt["type"] for receipt in effect["receipts"])
        check(all(step in found for step in expected), f"The receipts tell what became of {key}.")


def recall(demo: Demo) -> None:
    say("Another agent goes wrong. It books callbacks in the night, and writes to the customer.")
    token = demo.command("callers", "add", "night-agent").stdout.strip()
    demo.command("grants", "add", "night-agent", "crm.*")
    others = list(demo.crm.ledger)
    for hour in ("02:00", "03:00", "04:00"):
        demo.call_as(token, "crm/tasks", _task("C-104", hour), hour)
    demo.call_as(token, "crm/emails", {"claim": "C-104"}, "reminder")
    _check_ledger(demo, "C-104", 3)
    made = [task["task"] for task in demo.crm.tasks("C-104")]

    say('A task has undo = { request = "DELETE /tasks/{answer.task}" }. An e-mail has none.')
    report = demo.command("recall", "--caller", "night-agent", "--since", "1h", "--yes").stdout
    table(report)
    check(demo.crm.deletions == made[::-1], "The CRM got one DELETE for each task, newest first.")
    check(demo.crm.ledger == others, "Its tasks are gone, and everyone else's are still there.")
    check(
        len(demo.crm.emails) == 1 and "3 of 4 undone, 1 impossible" in report,
        "The e-mail stays sent, and the recall says so.",
    )
    reply = demo.call_as(token, "crm/tasks", _task("C-104", "05:00"), "05:00")
    check(reply.problem == "unauthenticated", "The agent's next call was refused.")
    _check_ledger(demo, "C-104", 0)


def audit(demo: Demo) -> None:
    say("Verifying takes only the export and a public key: no database, and no trust in one.")
    demo.command("receipts", "export", "-o", "receipts.jsonl")
    (demo.folder / "log.key").write_text(demo.command("receipts", "key").stdout)
    verify = ("receipts", "verify", "receipts.jsonl", "--key", "log.key")
    verdict = demo.command(*verify).stdout
    result(verdict)
    check(verdict.startswith("OK"), "The log is whole, and every promise in it was kept.")

    export = demo.folder / "receipts.jsonl"
    before, status, after = export.read_bytes().partition(b'"status":2')
    line = before.count(b"\n") + 1
    say(f"Now one byte changes: on line {line}, the status of the CRM's answer begins with a 4.")
    export.write_bytes(before + status.replace(b"2", b"4") + after)
    verdict = demo.command(*verify, status=1).stdout
    result(verdict)
    check(f"line {line}: " in verdict, "The change was caught, on its line.")


SCENARIOS: list[tuple[str, Callable[[Demo], None]]] = [
    ("Without the gateway, a retry makes two tasks", without_the_gateway),
    ("Through the gateway, it makes one", retry),
    ("A changed payload is refused", changed_payload),
    ("The gateway is killed in the middle of a call", crash),
    ("A revoked grant stops the call", revocation),
    ("Every step left a receipt", receipts),
    ("A misbehaving agent is stopped, and its work is taken back", recall),
    ("An outsider verifies the receipts, and catches a change", audit),
]
