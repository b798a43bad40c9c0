"""A tool that refuses the TLS handshake has read no request. No other alert shows that."""

import hmac
import socket
import ssl
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import trustme
import uvloop
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from gateway.config.http import HttpTool
from gateway.model.messages import Request
from gateway.tools import http_client
from gateway.tools.connections import ToolConnections
from gateway.tools.faults import lost
from gateway.tools.redaction import Redactors
from tests.support.deployment import problem
from tests.support.tool import Tool
from tests.web.mcp.support import Raw, text_of, verdict

V2, V3 = ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3
HANDSHAKE_FAILURE, BAD_CERTIFICATE, INTERNAL_ERROR, CERTIFICATE_REQUIRED = 40, 42, 80, 116
OK = b"HTTP/1.1 201 Created\r\nContent-Length: 0\r\n\r\n"
TOOLS = """
[tools.http{number}]
url = "{url}"
ca_file = "{ca_file}"

[tools.mcp{number}]
kind = "mcp"
url = "{url}"
ca_file = "{ca_file}"
"""


@pytest.fixture
def serving(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    def context(version, wants_certificate):
        made = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(made)
        made.maximum_version, made.num_tickets = version, 0
        made.set_ciphers("ECDHE-ECDSA-AES256-GCM-SHA384")
        made.keylog_filename = tmp_path / "keys"
        if wants_certificate:
            authority.configure_trust(made)
            made.verify_mode = ssl.CERT_REQUIRED
        return made

    return context


def test_a_tool_that_wants_a_client_certificate_releases_the_key(deploy, serving, tmp_path):
    with ExitStack() as stack:
        tools = [stack.enter_context(Tool(serving(version, True))) for version in (V2, V3)]
        text = "".join(
            TOOLS.format(number=number, url=tool.url, ca_file=tmp_path / "ca.pem")
            for number, tool in enumerate(tools)
        )
        agent = deploy(text).caller()
        for number, tool in enumerate(tools):
            for key, size in (("small", 1), ("large", 2_000_000)):
                told = agent.call(f"http{number}/t", key, {"file": "x" * size})
                assert (problem(told)[1], told.json()["state"]) == ("tool_unreachable", "released")
                assert "client certificate" in told.json()["detail"]
            result = Raw(agent, f"mcp{number}").call("pay", "k")
            assert verdict(result) == ("released", "tool_unreachable")
            assert "client certificate" in text_of(result)
            assert len(tool.unnamed) == 0


class Peer:
    """The tool's end of one connection, moved on by the test."""

    def __init__(self, listener, context):
        self.socket, self._keys = listener.accept()[0], context.keylog_filename
        self.socket.settimeout(60)
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = context.wrap_bio(self._in, self._out, server_side=True)
        self._random = self.turn(self.tls.do_handshake)[11:43]
        self._records = 0

    def turn(self, work):
        """Take in what the gateway has sent, and send what `work` makes of it."""
        self._in.write(self.socket.recv(65536))
        with suppress(ssl.SSLError):
            self.read = work()
        self.socket.sendall(said := self._out.read())
        return said

    def receive_request(self):
        self.read = None
        while not self.read:
            self.turn(self.tls.read)

    def say(self, data):
        self.tls.write(data)
        self.socket.sendall(self._out.read())
        self._records += 1

    def alert(self, number):
        """Encrypted here, since no library sends an alert of one's choice."""
        lines = Path(self._keys).read_text().splitlines()
        secrets = {name: rest for name, *rest in map(str.split, lines)}
        if "SERVER_TRAFFIC_SECRET_0" in secrets:  # RFC 8446, sections 5.2 and 7.3
            secret = bytes.fromhex(secrets["SERVER_TRAFFIC_SECRET_0"][1])
            key, iv = (
                HKDFExpand(
                    hashes.SHA384(), size, bytes([0, size, len(name)]) + name + b"\0"
                ).derive(secret)
                for name, size in ((b"tls13 key", 32), (b"tls13 iv", 12))
            )
            head, nonce = b"\x17\3\3\0\x13", (int.from_bytes(iv) ^ self._records).to_bytes(12)
            self.socket.sendall(head + AESGCM(key).encrypt(nonce, bytes([2, number, 21]), head))
            return
        theirs, master = map(bytes.fromhex, secrets["CLIENT_RANDOM"])  # RFC 5246, section 6.3
        chain = seed = b"key expansion" + self._random + theirs
        block, count = b"", (1).to_bytes(8)
        while len(block) < 72:
            chain = hmac.digest(master, chain, "sha384")
            block += hmac.digest(master, chain + seed, "sha384")
        sealed = AESGCM(block[32:64]).encrypt(
            block[68:72] + count, bytes([2, number]), count + b"\x15\3\3\0\2"
        )
        self.socket.sendall(b"\x15\3\3\0\x1a" + count + sealed)


def exchange(context, folder, play, requests=1, may_send=lambda: True):
    """The error of the last request to a tool that `play` acts, and what it is taken to prove."""

    async def call(url):
        tool = HttpTool.model_validate({"url": url, "ca_file": folder / "ca.pem"})
        connections = ToolConnections("tool", tool, Redactors(tool.credentials))
        try:
            for _ in range(requests):
                sending = http_client.SendState(may_send)
                (
                    await connections.open(Request("POST", "/", "", (), b"{}"), (), sending, None)
                ).close()
        except http_client.FAULTS as error:
            return str(error), lost("tool", error, sending).state
        finally:
            await connections.close()

    def serve(listener):
        play(peer := Peer(listener, context))
        return peer

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        served = threads.submit(serve, listener)
        found = uvloop.run(call(f"https://127.0.0.1:{listener.getsockname()[1]}"))
        served.result().socket.close()
    return found


@pytest.mark.parametrize(
    ("version", "said_first", "alert", "error", "state"),
    [
        (V3, b"", CERTIFICATE_REQUIRED, "wants a TLS client certificate", "released"),
        (V3, b"", BAD_CERTIFICATE, "may want a client certificate", "released"),
        (V3, b"", INTERNAL_ERROR, "INTERNAL_ERROR", "in_doubt"),
        (V3, b"HTTP/1.1 100 Continue\r\n\r\n", CERTIFICATE_REQUIRED, "REQUIRED", "in_doubt"),
        (V3, b"HTTP/1.1 2", CERTIFICATE_REQUIRED, "REQUIRED", "in_doubt"),
        (V3, OK, CERTIFICATE_REQUIRED, "REQUIRED", "in_doubt"),
        (V2, b"", HANDSHAKE_FAILURE, "HANDSHAKE_FAILURE", "in_doubt"),  # as after a renegotiation
    ],
)
def test_an_alert_after_the_request_releases_it_only_if_it_ends_the_handshake(
    serving, tmp_path, version, said_first, alert, error, state
):
    def play(peer):
        peer.receive_request()
        if said_first:
            peer.say(said_first)
        if said_first == OK:
            peer.receive_request()
        peer.alert(alert)

    found = exchange(serving(version, False), tmp_path, play, requests=1 + (said_first == OK))
    assert (error in found[0], found[1]) == (True, state), found


def test_the_alert_is_read_although_the_request_meets_a_reset(serving, tmp_path):
    about_to_send, is_reset = threading.Event(), threading.Event()

    def play(peer):
        about_to_send.wait(60)
        peer.alert(CERTIFICATE_REQUIRED)
        peer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        peer.socket.close()
        is_reset.set()

    def may_send():
        about_to_send.set()
        return is_reset.wait(60)

    found = exchange(serving(V3, True), tmp_path, play, may_send=may_send)
    assert found == ("it wants a TLS client certificate", "released")
