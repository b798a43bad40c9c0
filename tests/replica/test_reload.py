"""SIGHUP: what follows the file, what outlasts a reload, and what a refusal leaves alone."""

import hashlib
import json
import signal
import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import httpx
import psutil
import pytest
import trustme

from effect_client.protocol import tickets
from gateway.config.load import load
from gateway.replica.parts import _comparable
from tests.conftest import PAYMENTS
from tests.support.deployment import COMMAND, Client, Replica, problem, replayed
from tests.support.issuer import AUDIENCE, Issuer
from tests.support.ports import ReservedPort
from tests.support.signals import Scrape, http
from tests.support.tool import Say, Tool
from tests.support.waiting import until
from tests.web.mcp.support import Raw, is_listening
from tests.web.mcp.test_processes import SERVER

PAY = """
[tools.books]
kind = "sql"
[tools.books.operations.pay]
match = "POST /payments"
sql = "insert into payments (account, amount) values ('a', {amount}) returning amount"
"""
KEYED = '[tools.api.operations.charge]\nmatch = "POST /charges"\nkey = ["body.{field}"]\n'

each_way = pytest.mark.parametrize("workers", [1, 2], ids=["one process", "workers"])


def section(name, url, *settings):
    return "\n".join([f"[tools.{name}]", f'url = "{url}"', *settings, ""])


def stdio(name, *settings):
    command = json.dumps([sys.executable, "-I", "-c", SERVER])
    return "\n".join([f"[tools.{name}]", 'kind = "mcp"', f"command = {command}", *settings, ""])


def digest_of(deployment):
    return hashlib.sha256((deployment.folder / "gateway.toml").read_bytes()).hexdigest()


def shown(deployment):
    """The active digest and the mark of a refusal, as several connections see them."""
    scrapes = [Scrape(deployment.replicas[0], deployment.operator.token) for _ in range(6)]
    return {
        (sample.labels["sha256"], scrape("reload_refused"))
        for scrape in scrapes
        for sample in scrape.samples
        if sample.name == "effect_gateway_config_info"
    }


def call_port(port, agent, ledger, key):
    headers = {"Authorization": f"Bearer {agent.token}", "X-Test": ledger.name}
    return http.post(
        f"http://127.0.0.1:{port.number}/t", headers=headers | {"Idempotency-Key": key}
    )


def connections_to(replica, url):
    port = int(url.rpartition(":")[2])
    found = psutil.Process(replica.process.pid).net_connections()
    return [each for each in found if each.raddr and each.raddr.port == port]


@each_way
def test_a_call_under_way_keeps_its_terms_and_its_port(deploy, tool, ledger, workers):
    with closing(ReservedPort()) as port, ThreadPoolExecutor() as threads:
        listen = f'listen = "127.0.0.1:{port.number}"'
        site = deploy(section("api", tool.url) + section("old", tool.url, listen), workers=workers)
        agent, [replica] = site.caller(ledger), site.replicas
        until(lambda: "listening on" in replica.log)
        gate = ledger.holds(Say(422))
        calls = [agent.begin("api/t", "a"), threads.submit(call_port, port, agent, ledger, "b")]
        ledger.wait_for(2)

        rules = ("timeout_seconds = 20", 'released_when = "status == `422`"')
        site.reload(section("api", tool.url, *rules), workers=workers)
        assert shown(site) == {(digest_of(site), 0)}
        assert not is_listening(port.number)
        assert problem(agent.call("old/t", "c")) == (404, "not_found")
        gate.open()
        assert [each.result().headers["effect-state"] for each in calls] == ["failed", "failed"]
        ledger.answers(Say(422))
        assert agent.call("api/t", "d").headers["effect-state"] == "released"

        # The port comes back for one tool, and then goes to another with no gap.
        ledger.answers(Say())
        for name in ("new", "newer"):
            tools = section("api", tool.url) + section("old", tool.url)
            tools += "".join(
                section(each, f"{tool.url}/{each}", listen * (each == name))
                for each in ("new", "newer")
            )
            site.reload(tools, workers=workers)
            for number in range(4):
                assert call_port(port, agent, ledger, f"{name}{number}").status_code == 201
                assert ledger.effects[-1].target == f"/{name}/t"
        assert Scrape(replica, site.operator.token)("calls_total", tool="newer") == 4
        assert site.sql("select id from effect_gateway.effects where state = 'in_doubt'") == []
        replica.stop()


@each_way
def test_a_file_that_serve_would_refuse_changes_nothing(deploy, tool, ledger, workers):
    good = section("api", tool.url) + KEYED.format(field="order")
    site = deploy(good, replicas=0, workers=workers)
    # That was for the file at the start.
    [replica] = site.start(1, "--confirm-key-change")
    agent, active, path = site.caller(ledger), digest_of(site), site.folder / "gateway.toml"
    first = agent.call("api/charges", None, {"order": 1})
    stored = "select *, (select count(*) from effect_gateway.webhook_cursors) "
    stored += "from effect_gateway.operation_keys order by action"
    before = site.sql(stored)

    with closing(ReservedPort()) as free, socket.create_server(("127.0.0.1", 0)) as taken:
        added = section("added", tool.url, f'listen = "127.0.0.1:{free.number}"')
        added += f'[webhooks.w]\nurl = "{tool.url}"\nsecret = "whsec_{"a" * 44}"\n'
        busy = f'listen = "127.0.0.1:{taken.getsockname()[1]}"'
        for tools, server, why in [
            (good + "[tools", {}, "is not valid TOML"),
            (good + section("b", tool.url, "timeout = 1"), {}, "did you mean timeout_seconds"),
            (good + section("b", tool.url, 'headers.A = "${UNSET_ONE}"'), {}, "UNSET_ONE is not"),
            (good + section("b", tool.url, 'ca_file = "absent"'), {}, "tools.b.ca_file"),
            (good + section("b", tool.url, busy), {}, "Address already in use"),
            (section("api", tool.url) + KEYED.format(field="id"), {}, "keys of calls would change"),
            (good + '[receipts]\nsigning_key_file = "absent"\n', {}, "absent"),
            (good, {"name": "b", "lease_seconds": 5}, "server.name or change server.lease_seconds"),
        ]:
            site.configure(added + tools, workers=workers, **server)
            assert why in replica.reload()
            assert not is_listening(free.number)
        for text, why in [(b"", "is empty"), (b"\xff", "not UTF-8"), (None, "does not exist")]:
            path.unlink() if text is None else path.write_bytes(text)
            assert why in replica.reload()

        assert (shown(site), site.sql(stored)) == ({(active, 1)}, before)
        assert {agent.call("added/t").status_code for _ in range(6)} == {404}
        again = agent.call("api/charges", None, {"order": 1})
        assert (replayed(again), again.content, len(ledger)) == (True, first.content, 1)
        site.reload(added + good, workers=workers)
        assert shown(site) == {(digest_of(site), 0)} and is_listening(free.number)


def test_workers_move_together_and_one_that_is_started_again_joins_them(deploy, tool, ledger):
    site = deploy(section("api", tool.url), workers=2)
    agent, [parent], before = site.caller(ledger), site.replicas, digest_of(site)
    until(lambda: "listening on" in parent.log)
    slow, quick = psutil.Process(parent.process.pid).children()
    with closing(ReservedPort()) as port:
        secret = site.folder / "secret"
        settings = (f'listen = "127.0.0.1:{port.number}"', 'headers.X-Key = "${file:secret}"')
        site.configure(section("api", tool.url) + section("new", tool.url, *settings), workers=2)
        secret.write_text("the-first-secret")

        # The parent and one worker have accepted the file when the other finds its secret gone.
        slow.suspend()
        try:
            parent.signal(signal.SIGHUP)
            until(lambda: is_listening(port.number))
            secret.unlink()
        finally:
            slow.resume()
        [said] = until(lambda: parent.reloads)
        assert "Worker" in said and "secret cannot be read" in said
        assert not is_listening(port.number)
        assert shown(site) == {(before, 1)}

        secret.write_text("the-first-secret")
        site.reload()
    for worker in (slow, quick):
        worker.kill()
    until(lambda: parent.log.count("is started again") == 2 and parent.ready())
    assert shown(site) == {(digest_of(site), 0)}
    assert call_port(port, agent, ledger, "k").status_code == 201
    assert Scrape(parent, site.operator.token)("calls_total", tool="new") == 1


def test_only_what_has_changed_is_closed_once_its_calls_have_ended(deploy, tool, ledger):
    gone = section("gone", tool.url, "keepalive_seconds = 3600")
    site = deploy(stdio("same") + stdio("changed") + gone)
    agent, [replica], gate = site.caller(ledger), site.replicas, ledger.holds()
    same, changed = (Raw(agent, name).initialize() for name in ("same", "changed"))
    pids = [each.call("pay", "first")["pid"] for each in (same, changed)]

    def listen(client, name):
        headers = client.headers | {"authorization": f"Bearer {agent.token}"}
        return http.stream("GET", f"{replica.url}/mcp/{name}", headers=headers)

    with listen(same, "same") as lasting, listen(changed, "changed") as cut:
        # Its caller has hung up, so only the attempt is left.
        with socket.create_connection(("127.0.0.1", replica.port)) as caller:
            head = f"Authorization: Bearer {agent.token}\r\nX-Test: {ledger.name}\r\nHost: a"
            caller.sendall(f"POST /tools/gone/t HTTP/1.1\r\n{head}\r\n".encode())
            caller.sendall(b"Idempotency-Key: k\r\n\r\n")
            ledger.wait_for(1)
        site.reload(stdio("same") + stdio("changed", "timeout_seconds = 20"))
        cut.read()
        until(lambda: not psutil.pid_exists(pids[1]))
        assert len(connections_to(replica, tool.url)) == 1
        gate.open()
        states = "select state::text from effect_gateway.effects where tool = 'gone'"
        until(lambda: site.sql(states) == [("succeeded",)])
        until(lambda: not connections_to(replica, tool.url))

        now = [each.call("pay", "second")["pid"] for each in (same, changed)]
        assert now[0] == pids[0] and now[1] != pids[1]
        own = lasting.extensions["network_stream"].get_extra_info("socket")
        assert b"0\r\n\r\n" not in waiting_in(own)  # the end of a stream
        replica.stop()
        assert b"0\r\n\r\n" in waiting_in(own)
    assert not any(map(psutil.pid_exists, now))


def waiting_in(connection):
    connection.setblocking(False)
    try:
        return connection.recv(65536, socket.MSG_PEEK)
    except BlockingIOError:
        return b""


def test_calls_from_before_a_reload_count_against_the_new_limits(deploy, tool, ledger):
    def limited(requests, *more):
        limits = f"max_requests = {requests}\nmax_buffered_bytes = 200_000"
        return "[limits]\nmax_body_bytes = 150_000\n" + section("api", tool.url, limits, *more)

    site = deploy(limited(1))
    agent, gate, large = site.caller(ledger), ledger.holds(), "x" * 120_000
    calls = [agent.begin("api/t", "first", large)]
    ledger.wait_for(1)
    site.reload(limited(1, "timeout_seconds = 40"))
    assert "too many calls waiting" in agent.call("api/t", "small").text
    site.reload(limited(8))
    assert "too much data waiting" in agent.call("api/t", "large", large).text
    calls.append(agent.begin("api/t", "small"))
    ledger.wait_for(2)
    gate.open()
    assert [each.result().status_code for each in calls] == [201, 201]
    assert agent.call("api/t", "large", large).status_code == 201


def test_an_attempt_gets_its_permit_though_its_receiver_tool_has_moved_or_gone(
    deploy, tool, ledger
):
    receiver = 'recovery = "receiver"'
    site = deploy(section("moved", tool.url, receiver) + section("gone", tool.url, receiver))
    agent = site.caller(ledger)
    ledger.holds()
    for name in ("moved", "gone"):
        agent.begin(f"{name}/t", name)
    ledger.wait_for(2)
    site.reload(section("moved", f"{tool.url}/v2", receiver))
    for seen in ledger.effects:
        as_the_tool = Client(site, "tool", seen.headers[tickets.TICKET_HEADER])
        as_the_tool.post(tickets.PERMITS_PATH)


def test_sql_tools_webhooks_issuers_limits_and_the_log_follow_on_the_embedded_database(
    deploy, tool, ledger
):
    site = deploy("", database_url=None, workers=2)
    agent, [replica] = site.caller(ledger), site.replicas
    site.cli("psql", "-c", PAYMENTS)
    with Issuer() as issuer, Tool() as sink:
        rest = f"""
            [oidc.own]
            issuer = "{issuer.url}"
            audience = "{AUDIENCE}"
            [webhooks.sink]
            url = "{sink.url}"
            secret = "whsec_{"a" * 44}"
            types = "succeeded"
            [limits]
            max_header_bytes = 2000
            [telemetry]
            log_calls = true
        """
        site.reload(PAY.format(amount=1) + rest, workers=2)
        site.cli("callers", "add", "job", "--issuer", issuer.url, "--subject", "job")
        site.grant(job := Client(site, "job", issuer.token("job")))
        assert job.call("books/payments", "one", {}).json()["rows"] == [{"amount": 1}]
        assert problem(agent.call("books/payments", headers={"X-Long": "x" * 3000}))[0] == 413
        sink.unnamed.wait_for(1)
        until(lambda: "result=answered" in replica.log)

        site.reload(PAY.format(amount=2), workers=2)
        assert problem(job.call("books/payments", "two", {})) == (401, "unauthenticated")
        long = {"X-Long": "x" * 3000}
        assert agent.call("books/payments", "two", {}, headers=long).json()["rows"] == [
            {"amount": 2}
        ]
        replica.stop()
        assert len(sink.unnamed) == 1


def test_another_certificate_is_served_but_tls_is_not_turned_off(deploy):
    site, authorities = deploy("", replicas=0), {"old": trustme.CA(), "new": trustme.CA()}
    for name, authority in authorities.items():
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(site.folder / name)
    site.configure("", tls_cert_file="old")
    site.callback((replica := Replica(site).spawn()).close)
    until(lambda: "listening on" in replica.log)
    site.configure("", tls_cert_file="new")
    assert replica.reload() is None
    authorities["new"].configure_trust(context := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    url = f"https://127.0.0.1:{replica.port}/readyz"
    assert httpx.get(url, verify=context, trust_env=False, timeout=60).is_success
    site.configure("")
    assert "restart to remove server.tls_cert_file" in replica.reload()
    site.configure("", tls_cert_file="new", tls_client_ca_file="old")
    assert "restart to add server.tls_client_ca_file" in replica.reload()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@each_way
def test_hangups_from_start_to_exit_never_end_the_process(deploy, tool, ledger, workers):
    site = deploy(section("api", tool.url), replicas=0, workers=workers)
    site.replicas.append(replica := Replica(site, command=COMMAND).spawn())
    site.callback(replica.close)
    process = psutil.Process(replica.process.pid)

    def has_begun():
        """Before the command's first line, no Python program can take a signal."""
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        masks = [int(e.split()[1], 16) for e in lines if e.startswith(("SigBlk", "SigCgt"))]
        return any(mask & 1 << signal.SIGHUP - 1 for mask in masks)

    def hang_up():
        try:
            for each in (process, *process.children()):
                each.send_signal(signal.SIGHUP)
        except psutil.NoSuchProcess:
            pass
        return replica.process.poll() is not None

    until(has_begun)
    assert replica.log == ""
    with ThreadPoolExecutor() as threads:
        hanging_up = threads.submit(until, hang_up, 120)
        try:
            replica.wait_until_ready()
            gate, call = ledger.holds(), site.caller(ledger).begin("api/t")
            ledger.wait_for(1)
            until(lambda: len(replica.reloads) >= 2)
            replica.signal(signal.SIGTERM)
            until(lambda: "draining" in replica.log)
            gate.open()
            assert call.result().headers["effect-state"] == "succeeded"
            assert replica.process.wait(60) == 0, replica.log
        finally:
            replica.kill()
        hanging_up.result()
    assert "not reloaded" not in replica.log and "started again" not in replica.log


@each_way
def test_a_watched_file_follows_a_swap_of_links_as_kubernetes_makes_it(deploy, tool, workers):
    site = deploy(section("api", tool.url), replicas=0, workers=workers)
    path = site.folder / "gateway.toml"
    first = path.read_text()

    def mount(version, text):
        (site.folder / version).mkdir()
        (site.folder / version / path.name).write_text(text)
        (site.folder / "..data_tmp").symlink_to(version)
        (site.folder / "..data_tmp").replace(site.folder / "..data")

    mount("..1", first)
    path.unlink()
    path.symlink_to(f"..data/{path.name}")
    [replica] = site.start(1, "--watch")
    mount("..2", first + "[tools")
    until(lambda: replica.reloads)
    mount("..3", first + section("new", tool.url))
    until(lambda: len(replica.reloads) > 1)
    refused, reloaded = replica.reloads
    assert "not valid TOML" in refused and reloaded.endswith(digest_of(site))
    assert site.caller().call("new/t").status_code == 201


def test_a_tool_has_changed_if_its_order_or_a_file_that_it_names_has(tmp_path):
    def settings(*lines):
        (tmp_path / "gateway.toml").write_text(section("api", "https://api.example", *lines))
        return _comparable(load(tmp_path / "gateway.toml").tools["api"])

    one, two = (f'operations.{e} = {{ match = "POST /a", when = "body.{e}" }}' for e in "ab")
    assert settings(one, two) == settings(one, two) != settings(two, one)
    for line, file in [('ca_file = "ca"', "ca"), ('profile = "own.toml"', "own.toml")]:
        (tmp_path / file).write_text('token_header = "X-One"')
        before = settings(line)
        assert settings(line) == before
        (tmp_path / file).write_text('token_header = "X-Two"')
        assert settings(line) != before
