"""Old exports verify, and the log goes on from its old checkpoint."""

from tests.support.logs import read_lines

EXPORTS = {
    "whole.jsonl": ["--with-payloads"],
    "filtered.jsonl": ["--subject", "o-1", "--with-payloads"],
}


def promise_exports_verify_and_the_log_goes_on(site):
    agent, _ = site.agent()
    (site.folder / "log.key").write_text(site.cli("receipts", "key").stdout)
    for name, options in EXPORTS.items():
        site.cli("receipts", "export", "-o", name, *options)
    yield
    for name in EXPORTS:
        site.cli("receipts", "verify", name, "--key", "log.key")
    effect_id = agent.call("api/t").headers["effect-id"]
    site.cli("receipts", "export", "-o", "later.jsonl", "--with-payloads")
    earlier = ["--checkpoint", "whole.jsonl.checkpoint"]
    site.cli("receipts", "verify", "later.jsonl", "--key", "log.key", *earlier)
    whole, filtered, later = (read_lines(site.folder / name) for name in (*EXPORTS, "later.jsonl"))
    assert 0 < len(filtered) < len(whole)
    assert {each.get("state") for each in whole} >= {
        *("pending", "running", "suspended", "succeeded"),
        *("failed", "released", "in_doubt", "cancelled"),
    }
    assert effect_id in {each.get("effect_id") for each in later[len(whole) :]}
