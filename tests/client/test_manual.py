"""The examples of docs/agents.md and docs/frameworks.md, run in their order."""

import re

import httpx

from tests import ROOT
from tests.support import programs
from tests.support.tool import DROP, Say
from tests.support.waiting import until

PAGES = [ROOT / "docs/agents.md", ROOT / "docs/frameworks.md"]


def examples():
    # The shared gateway calls the tool `api`, and tells tests apart by a header.
    text = "".join(page.read_text() for page in PAGES)
    text = text.replace('"crm"', '"api"').replace("token)", "token, http=marked)")
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def test_the_examples_run(gateway, agent, ledger):
    def resolve_once_told(words):
        assert words.startswith("Outcome unknown")
        path = f"/v1/effects/{agent.effect('refund-9')['id']}/resolve"
        gateway.operator.post(path, **{"as": "succeeded", "reason": "checked", "force": True})

    ledger.answers(Say(201), DROP, Say(201))
    until(lambda: agent.get("/v1/receipts")["receipts"])
    names = {
        "url": gateway.replicas[0].url,
        "token": agent.token,
        "verifier_key": gateway.cli("receipts", "key").stdout,
        "print": resolve_once_told,
        "marked": httpx.Client(headers={"X-Test": ledger.name}),
    }
    *plain, on_langgraph, _ = examples()  # test_waiting_for_approval.py runs the last
    for example in plain:
        exec(example, names)
    assert len(ledger) == 5 and names["answer"].state == "succeeded" and names["cursor"]
    programs.framework("langgraph")
    exec(on_langgraph, names)
    assert list(names["request_callback"].args) == ["customer"]
