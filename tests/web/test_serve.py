"""`serve` with several workers, with a crowd of new connections, and with TLS."""

import asyncio
import re
import signal
import socket
import ssl
from contextlib import ExitStack

import httpx
import psutil
import pytest
import trustme
import uvicorn
import uvloop

from gateway.config import tls
from gateway.config.load import ConfigError, load
from gateway.config.settings import Config
from gateway.model.errors import GatewayError
from gateway.web.server import listeners, serving
from tests.support.deployment import Replica, problem
from tests.support.ports import ReservedPort
from tests.support.signals import Scrape
from tests.support.tool import Say
from tests.support.waiting import until

TOOLS = """
[tools.api]
url = "{url}"
recovery = "resend"
dedup_window_seconds = 3600

[tools.receiver]
url = "{url}"
recovery = "receiver"
"""


def start_workers(deployment, count=2):
    [parent] = deployment.start(1, "--workers", str(count))
    until(lambda: "listening on" in parent.log)
    return parent, psutil.Process(parent.process.pid).children()


def gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def test_workers_share_the_port_and_the_metrics_and_outlive_each_other(deploy, tool, ledger):
    deployment = deploy(TOOLS.format(url=tool.url), replicas=0, lease_seconds=2)
    parent, workers = start_workers(deployment)
    agent = deployment.caller(ledger)
    for number in range(24):
        assert agent.call("api/t", f"k{number}").status_code == 201
    served = "select pid from effect_gateway.effects, effect_gateway.owners o where owner = o.id"
    assert {pid for (pid,) in deployment.sql(served)} == {worker.pid for worker in workers}
    assert {
        Scrape(parent, deployment.operator.token)("effects_total", state="succeeded")
        for _ in range(6)
    } == {24}
    keys = "select count(*) from effect_gateway.log_keys, effect_gateway.ticket_keys"
    assert deployment.sql(keys) == [(1,)]
    # SO_REUSEPORT would let a second gateway take half of the calls.
    with pytest.raises(GatewayError, match="Address already in use"):
        listeners.bound(Config(), f"127.0.0.1:{parent.port}").__enter__()
    with (
        listeners.bound(starting := Config(server={"workers": 2}), "127.0.0.1:0") as [first],
        pytest.raises(GatewayError, match="another gateway has it"),
    ):
        listeners.bound(starting, first.address).__enter__()

    ledger.answers(ledger.gate(), Say())
    agent.begin("api/t", "cut")
    ledger.wait_for(25)
    [(victim,)] = deployment.sql(f"{served} and state = 'running'")
    psutil.Process(victim).kill()
    until(lambda: "was killed by signal 9, and is started again" in parent.log)
    agent.wait_for("succeeded", "cut")
    until(lambda: Scrape(parent, deployment.operator.token)("replicas") == 2)
    scrape = Scrape(parent, deployment.operator.token)
    assert (scrape("effects_total", state="succeeded"), scrape("worker_restarts_total")) == (25, 1)

    # As Ctrl-C or systemd signals them: all at once. That is one signal, not two.
    gate, workers = ledger.holds(), psutil.Process(parent.process.pid).children()
    last = agent.begin("api/t", "last")
    ledger.wait_for(27)
    for process in (parent.process, *workers):
        process.send_signal(signal.SIGINT)
    until(lambda: sum(gone([worker]) for worker in workers) == 1)
    gate.open()
    assert (problem(last.result()), parent.process.wait(60), gone(workers)) == (
        (201, None),
        0,
        True,
    )
    assert deployment.sql("select id from effect_gateway.owners where ended_at is null") == []


def test_a_killed_parents_workers_drain_and_the_embedded_database_stops(deploy, tool, ledger):
    deployment = deploy(TOOLS.format(url=tool.url), replicas=0, database_url=None)
    parent, workers = start_workers(deployment)
    [pid_file] = (deployment.folder / ".effect-gateway").rglob("postmaster.pid")
    postgres = psutil.Process(int(pid_file.read_text().split()[0]))
    agent, gate = deployment.caller(ledger), ledger.holds()
    call = agent.begin("api/t")
    ledger.wait_for(1)
    parent.kill()
    until(lambda: parent.log.count("the parent process has gone") == 2)
    gate.open()
    assert call.result().headers["effect-state"] == "succeeded"
    until(lambda: gone([*workers, postgres]))


def test_a_second_signal_stops_workers_at_once_though_the_collector_is_away(deploy, tool, ledger):
    away = ReservedPort()
    tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{away.number}"}
    deployment = deploy(TOOLS.format(url=tool.url), 0, environment=tracing, drain_seconds=3600)
    parent, workers = start_workers(deployment)
    ledger.holds()
    call = deployment.caller(ledger).begin("api/t")
    ledger.wait_for(1)
    parent.signal(signal.SIGTERM)
    until(lambda: "draining" in parent.log)
    parent.stop()
    away.close()
    assert (problem(call.result()), gone(workers)) == ((503, "unavailable"), True)


def test_workers_that_cannot_start_end_the_command(deploy):
    broken = {"OTEL_TRACES_EXPORTER": "console", "OTEL_BSP_MAX_QUEUE_SIZE": "-1"}
    deployment = deploy("", replicas=0, environment=broken)
    said = deployment.cli("serve", "--workers=2", "--listen=127.0.0.1:0", status=1).stderr
    assert re.search(r"(?s)An OTEL_\* variable is wrong.*error: The worker \d .* before it", said)


def issue(authority, folder):
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    certificate.private_key_pem.write_to_path(folder / "tls.key")


def test_a_crowd_of_new_connections_waits_few_turns_of_the_loop():
    async def turns_to_accept(crowd, sockets):
        listener = sockets.enter_context(listeners.bound(Config(), "127.0.0.1:0"))[0].socket
        web = serving.PortServer(uvicorn.Config(print, lifespan="off", log_config=None))
        running = asyncio.create_task(web.serve([listener]))
        while not web.started:
            await asyncio.sleep(0)
        for _ in range(crowd):
            sockets.enter_context(socket.create_connection(where := listener.getsockname()))
        turns = 0
        while len(web.server_state.connections) < crowd:
            await asyncio.sleep(0)
            turns += 1
        web.should_exit = True
        await running
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(where)
        return turns

    with ExitStack() as sockets:
        assert uvloop.run(turns_to_accept(100, sockets)) < 20


def test_tls_with_client_certificates_follows_a_renewal(deploy, tool, ledger):
    deployment = deploy(TOOLS.format(url=tool.url), replicas=0)
    first, renewed, clients = trustme.CA(), trustme.CA(), trustme.CA()
    issue(first, deployment.folder)
    clients.cert_pem.write_to_path(deployment.folder / "clients.pem")
    replica = Replica(
        deployment, "--tls-cert=tls.crt", "--tls-key=tls.key", "--tls-client-ca=clients.pem"
    ).spawn()
    deployment.callback(replica.close)
    until(lambda: f"listening on https://127.0.0.1:{replica.port}" in replica.log)

    def send(trusted, signer=clients, method="GET", path="/readyz", **options):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusted.configure_trust(context)
        if signer:
            signer.issue_cert("agent").configure_cert(context)
        headers = {"Authorization": f"Bearer {deployment.operator.token}", "X-Test": ledger.name}
        try:
            with httpx.Client(verify=context, trust_env=False, timeout=60, headers=headers) as each:
                return each.request(method, f"https://127.0.0.1:{replica.port}{path}", **options)
        except (httpx.TransportError, ssl.SSLError):
            return None

    assert (send(first, None), send(first, renewed), replica.ready()) == (None, None, False)
    send(first, method="POST", path="/v1/grants", json={"caller": "ops", "action": "*"})
    ledger.answers(Say(body=b"x" * 1_000_000))
    call = {"method": "POST", "path": "/tools/api/t", "headers": {"Idempotency-Key": "k"}}
    assert (send(first, **call).content, len(ledger)) == (b"x" * 1_000_000, 1)
    assert problem(send(first, headers={"X-Long": "x" * 40_000})) == (413, "too_large")

    (deployment.folder / "tls.key").write_text("half written")
    until(lambda: send(first).is_success and "still serving the old certificate" in replica.log)
    issue(renewed, deployment.folder)
    until(lambda: send(renewed))
    assert (send(first), send(renewed, None), send(renewed, first)) == (None, None, None)
    first.cert_pem.write_to_path(deployment.folder / "clients.pem")
    until(lambda: send(renewed, first))
    assert send(renewed, clients) is None
    replica.stop()
    assert "Traceback" not in replica.log


def test_a_wrong_certificate_is_named_before_anything_starts(tmp_path):
    cert, key, other = (tmp_path / name for name in ("tls.crt", "tls.key", "other.key"))
    issue(trustme.CA(), tmp_path)
    trustme.CA().private_key_pem.write_to_path(other)
    for files, cause in [
        ((cert, other, None), "do not belong together"),
        ((key, cert, None), "are not a PEM certificate and its PEM private key"),
        ((cert, None, None), "the key that it should also hold"),
        ((cert, tmp_path / "absent", None), "absent cannot be read: No such file"),
        ((cert, key, key), "holds no PEM certificate"),
    ]:
        with pytest.raises(GatewayError, match=cause):
            tls.serving(*files)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[server]\ntls_key_file = "k"', "server.tls_cert_file: the other TLS settings need"),
        ("[server]\nworkers = 65", "server.workers: .* 64"),
        ('[server]\nsql_tools_database_url = "a"', "the embedded database makes that login"),
        ('[telemetry]\nmetrics_token = "short"', "at least 16 characters"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, cause):
    (tmp_path / "gateway.toml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        load(tmp_path / "gateway.toml")
