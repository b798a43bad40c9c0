"""oauth2-mock-server, an issuer that we did not write."""

import subprocess
from contextlib import contextmanager

from tests.web.mcp import node


@contextmanager
def real_issuer():
    """Gives its URL."""
    command = node.command("issuer.js", "oauth2-mock-server")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()
