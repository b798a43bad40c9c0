"""Running one replica behind a socket, until a signal drains it."""

import asyncio
import gc
import logging
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn

from gateway.config.settings import Config
from gateway.config.values import address
from gateway.engine import replica
from gateway.model.errors import GatewayError
from gateway.store.database import Endpoint
from gateway.web import app, protocol

log = logging.getLogger(__name__)

# Longer than the idle timeout of common load balancers, which should be the side that closes.
_KEEPALIVE_SECONDS = 75
_BACKLOG = 4096


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # ours come first: the socket stays open while the replica drains


def bind(listen: str) -> socket.socket:
    """Claim the address. Connections are refused until the gateway can answer them."""
    try:
        family, kind, _, _, where = socket.getaddrinfo(*address(listen), type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(where)
    except ValueError as error:
        raise GatewayError(f"Cannot listen on {listen!r}: {error}.") from None
    except OSError as error:
        raise GatewayError(
            f"Cannot listen on {listen}: {error.strerror}. Choose another address with --listen."
        ) from None
    return listener


async def serve(config: Config, endpoint: Endpoint, listener: socket.socket) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    async with replica.start(config, endpoint) as running:
        server = _Server(
            uvicorn.Config(
                app.build(running),
                http=protocol.limited_by(config.limits),
                ws="none",
                lifespan="off",
                interface="asgi3",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEPALIVE_SECONDS,
                timeout_graceful_shutdown=2,
            )
        )
        _tune()
        listener.listen(_BACKLOG)
        host, port = listener.getsockname()[:2]
        serving = asyncio.create_task(server.serve([listener]))
        log.info("listening on http://%s:%d", f"[{host}]" if ":" in host else host, port)
        if not config.tools:
            log.warning("no tool is configured: add a [tools.NAME] section")
        await _first(serving, asyncio.create_task(signals.get()))
        log.info("draining; a second signal stops at once")
        await _first(asyncio.create_task(running.drain()), asyncio.create_task(signals.get()))
        await running.give_up()
        server.should_exit = True
        await serving
    log.info("stopped")


async def _first(*tasks: asyncio.Task[None]) -> None:
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)


def _tune() -> None:
    # Each waiting call holds two sockets.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536) if most > 0 else 65536, most))
    # Collecting what was made at start-up, over and over, triples the slowest answers.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    # A thread that parses a large body must hand the interpreter back promptly.
    sys.setswitchinterval(0.0005)
