"""One page of several frees no key, and the setting that the gateway names settles the doubt."""

from tests.support.tool import DROP, Say
from tests.support.waiting import until

TOOLS = """
[tools.tasks]
url = "{url}"
recovery = "probe"
probe = {{ request = "GET /tasks?q={{body.title}}", found = "body.items"{more} }}
timeout_seconds = 1
settle_seconds = 0
backoff_seconds = 0.05
"""


def test_an_unknown_cursor_leaves_doubt_until_complete_when_is_set(deploy, tool, ledger):
    site = deploy(TOOLS.format(url=tool.url, more=""), attach_seconds=0.1)
    agent, [old] = site.caller(ledger), site.replicas
    ledger.answers(DROP)
    ledger.answers_reads(Say(200, {"items": [], "weiter": "x"}))
    agent.call("tasks/tasks", json={"title": "a"})
    until(lambda: '"weiter" may lead to another page' in old.log.replace("\\", ""))
    assert "probe.complete_when" in agent.call("tasks/tasks", json={"title": "a"}).text
    old.stop()

    ledger.answers_reads(Say(200, {"items": [], "region": "eu"}))
    site.configure(TOOLS.format(url=tool.url, more=', complete_when = "!body.weiter"'))
    agent.wait_for("released", via=site.start()[0])
    assert len(ledger) == 1
