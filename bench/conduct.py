"""What a contender does when killed in a call, and when a key returns with another payload."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx

from bench.sample import require
from tests.support.tool import Say

# Longer than any contender takes to notice that it was killed.
_PATIENCE_SECONDS = 90


def observe(contender, ledger, body):
    """Its two cells of the table. `ledger` is of the tool that it calls."""

    def call(key, payload):
        headers = {"idempotency-key": key, "x-key": key, "content-type": "application/json"}
        return httpx.post(
            contender.url,
            content=payload,
            headers=headers | contender.headers,
            timeout=_PATIENCE_SECONDS,
            trust_env=False,
        )

    contender.start()
    first = call("changed", body)
    changed = call("changed", json.dumps(json.loads(body) | {"amount": 9}))
    require(
        first.is_success and len(ledger) == 1, f"{contender.name}: {len(ledger)} calls for a key"
    )
    same = changed.is_success and changed.content == first.content
    on_change = "The first payload's result" if same else _told(changed)

    ledger.answers(ledger.gate(), Say())
    with ThreadPoolExecutor() as threads:
        threads.submit(call, "killed", body)
        ledger.wait_for(2)
        contender.kill()
    contender.start()
    retry = call("killed", body)
    contender.stop()
    ledger.close()
    times = {1: "once", 2: "twice"}.get(len(ledger) - 1, f"{len(ledger) - 1} times")
    return f"The tool is called {times}. A retry gets {_told(retry)}", on_change


def _told(answer):
    code = answer.headers.get("effect-problem")
    return f"{answer.status_code} `{code}`" if code else str(answer.status_code)
