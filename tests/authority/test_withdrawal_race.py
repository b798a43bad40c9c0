"""Authority is withdrawn, many times over, while 16 callers hammer a SQL tool and an HTTP tool."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import httpx
import pytest

from tests.chaos import plants
from tests.conftest import PAYMENTS
from tests.support import programs
from tests.support.deployment import Client, Deployment
from tests.support.real_issuer import real_issuer
from tests.support.waiting import until

ROUNDS = 6

TOOLS = """
[tools.api]
url = "{url}"
[tools.ledger]
kind = "sql"
[tools.ledger.operations.pay]
match = "POST /payments"
sql = "insert into payments (account, amount) values (:account, 1)"
"""

# As on a slow disk, there is always a transaction between its decision and its commit.
SLOW_WRITES = """
create function dawdle() returns trigger language plpgsql as $$ begin
    perform pg_sleep(0.08)
    where exists (select from written where type in ('admitted', 'succeeded'));
    return null;
end $$;
create trigger dawdle after insert on effect_gateway.receipts
referencing new table as written for each statement execute function dawdle()
"""

DONE = """
select (select count(*) from effect_gateway.receipts where type = 'admitted'),
       (select count(*) from payments)
"""


class Hammer:
    def __init__(self, deployment, agents):
        self._deployment, self._agents = deployment, agents
        self._keys, self._stop = itertools.count(), threading.Event()
        self._threads = ThreadPoolExecutor(16)
        self._statuses = [[] for _ in range(16)]

    def __enter__(self):
        self._running = [self._threads.submit(self._run, number) for number in range(16)]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._threads.shutdown()
        for thread in self._running:
            thread.result()

    def wait_until_each_gets(self, *statuses):
        """After this, no call that began before it is still under way."""
        seen = [len(each) for each in self._statuses]
        until(
            lambda: all(
                set(each[start:]) & set(statuses)
                for each, start in zip(self._statuses, seen, strict=True)
            )
        )

    def _run(self, number):
        path = "ledger/payments" if number % 2 else "api/t"
        replicas = self._deployment.replicas
        while not self._stop.is_set():
            agent, via = self._agents[-1], replicas[number // 2 % len(replicas)]
            answer = agent.call(path, str(next(self._keys)), {"account": "a"}, via=via)
            assert answer.status_code in (200, 201, 401, 403), answer.text
            self._statuses[number].append(answer.status_code)
            if answer.is_error:
                self._stop.wait(0.02)


def revoking_a_grant(deployment, agents, ledger):
    deployment.revoke(agents[-1].grant)
    yield
    agents[-1].grant = deployment.grant(agents[-1])


def revoking_the_caller(deployment, agents, ledger):
    deployment.operator.post(f"/v1/callers/{agents[-1].name}/revoke")
    yield
    agents.append(deployment.caller(ledger))


def pausing(deployment, agents, ledger):
    for tool in ("api", "ledger"):
        deployment.operator.post(f"/v1/tools/{tool}/pause")
    yield
    for tool in ("api", "ledger"):
        deployment.operator.post(f"/v1/tools/{tool}/resume")


def revoking_the_user(deployment, agents, ledger):
    deployment.operator.post("/v1/users/revoke", user=agents[-1].name)
    yield
    deployment.operator.post("/v1/users/reinstate", user=agents[-1].name)


def activating_a_policy(deployment, agents, ledger):
    programs.program("opa")
    activate = partial(deployment.operator.post, "/v1/policy/activate")
    stored = deployment.operator.get("/v1/policy/versions")["versions"]
    closed = next((each["digest"] for each in stored if each["kind"] != "default"), None)
    rego = 'package effects\n\ndecision := {"allow": false}\n'
    activate(version=closed) if closed else activate(files={"closed.rego": rego})
    yield
    activate(version="default")


def latecomers(deployment, ledger, withdrawal, rounds=ROUNDS, agent=None):
    """For each round, the admissions and SQL effects committed after the withdrawal returned."""
    agents = [agent or deployment.caller(ledger)]
    with Hammer(deployment, agents) as hammer, deployment.connect(autocommit=True) as observer:
        for _ in range(rounds):
            hammer.wait_until_each_gets(200, 201)
            steps = withdrawal(deployment, agents, ledger)
            next(steps)
            on_return = observer.execute(DONE).fetchone()
            hammer.wait_until_each_gets(401, 403)
            later = observer.execute(DONE).fetchone()
            yield (later[0] - on_return[0], later[1] - on_return[1])
            next(steps, None)


def prepare(deployment, replicas):
    deployment.sql(PAYMENTS)
    deployment.sql(SLOW_WRITES)
    deployment.start(replicas)
    return deployment


@pytest.fixture(scope="module")
def slow(tmp_path_factory, new_database, tool):
    folder = tmp_path_factory.mktemp("race")
    with Deployment(folder, new_database(), TOOLS.format(url=tool.url)) as deployment:
        yield prepare(deployment, 2)


@pytest.mark.parametrize(
    "withdrawal", [revoking_a_grant, revoking_the_caller, pausing, activating_a_policy]
)
def test_nothing_is_admitted_or_committed_once_a_withdrawal_has_returned(slow, ledger, withdrawal):
    assert list(latecomers(slow, ledger, withdrawal)) == [(0, 0)] * ROUNDS
    assert len(ledger) >= 8 * ROUNDS


def test_the_same_holds_for_a_user_with_a_real_issuers_token(slow, ledger):
    with real_issuer() as issuer:
        section = f'[oidc.corp]\nissuer = "{issuer}"\naudience = "gateway"\ncaller_claim = "azp"'
        with (slow.folder / "gateway.toml").open("a") as file:
            file.write(section)
        slow.reload()
        slow.operator.post("/v1/callers", name="assistant", issuer="corp", subject="its-client")
        slow.operator.post("/v1/grants", caller="assistant", action="*")
        form = {"username": "ann", "client_id": "its-client", "resource": "gateway"}
        given = httpx.post(
            f"{issuer}/token", data={"grant_type": "password", **form}, trust_env=False
        )
        ann = Client(slow, "ann", given.json()["access_token"], ledger)
        assert list(latecomers(slow, ledger, revoking_the_user, agent=ann)) == [(0, 0)] * ROUNDS


def test_without_the_authority_lock_the_same_test_fails(deploy, tool, ledger, tmp_path):
    plants.copy_source(tmp_path)
    plants.apply(plants.PLANTS["no-authority-lock"], tmp_path)
    deployment = deploy(TOOLS.format(url=tool.url), 0, environment={"PYTHONPATH": str(tmp_path)})
    admitted = committed = 0
    # On a busy machine the observer can look too late, round after round.
    with closing(latecomers(prepare(deployment, 1), ledger, revoking_a_grant, 60)) as rounds:
        for admissions, commits in rounds:
            admitted, committed = admitted + admissions, committed + commits
            if admitted and committed:
                break
    assert admitted > 0
    assert committed > 0


def test_no_decision_rests_on_a_grant_at_or_after_its_expiry(slow, ledger):
    agent = slow.caller(ledger, None)
    with Hammer(slow, [agent]) as hammer:
        for _ in range(4):
            slow.grant(agent, expires="0.7s")
            until(lambda: not any(each["live"] for each in agent.get("/v1/grants")["grants"]))
            hammer.wait_until_each_gets(403)
    ((in_time, late),) = slow.sql(
        "select count(*) filter (where time < expires_at), "
        "count(*) filter (where time >= expires_at) "
        "from effect_gateway.receipts r "
        "join effect_gateway.grants g on g.id = facts ->> 'grant_id' "
        "where r.caller = %s and type in ('admitted', 'succeeded')",
        [agent.name],
    )
    assert (in_time > 0, late) == (True, 0)
