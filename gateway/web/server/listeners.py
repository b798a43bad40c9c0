"""The sockets of one gateway: its main port, and those that tools have to themselves."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from gateway.config import addresses
from gateway.config.settings import Config
from gateway.config.values import address
from gateway.model.errors import GatewayError

Addresses = Sequence[tuple[str | None, str]]  # each with its tool


@dataclass(frozen=True)
class Listener:
    tool: str | None  # None for the main port
    socket: socket.socket
    address: str  # as bound, so with no host name and no port 0
    asked: str  # as it was written
    held: ExitStack = field(compare=False)  # the socket, and any claim on its address

    def listen(self, backlog: int) -> None:
        try:
            self.socket.listen(backlog)
        except OSError as error:  # another process has begun to since it was bound
            raise _refusal(self.tool, self.address, error) from None


@contextmanager
def bound(config: Config, listen: str | None) -> Iterator[list[Listener]]:
    """Claim the addresses. Connections are refused until the gateway can answer them."""
    listeners = _claimed(config, listen or config.server.listen, ())
    try:
        yield listeners
    finally:
        close(listeners)


def rebound(held: Sequence[Listener], config: Config) -> list[Listener]:
    """For a reload. An address that stays keeps its socket, even if another tool now has it."""
    return _claimed(config, held[0].asked, held)


def of_a_worker(parents: Sequence[Listener]) -> list[Listener]:
    """Sockets of its own, among which the kernel deals connections out. The parent's are not
    shared and never listen: binding them has shown that nothing else listens on these ports."""
    close(parents)
    return shared([(each.tool, each.address) for each in parents], ())


def shared(wanted: Addresses, held: Sequence[Listener]) -> list[Listener]:
    with ExitStack() as undo:
        listeners = [_kept(held, *each) or _bind(undo, *each, shared=True) for each in wanted]
        undo.pop_all()
    return listeners


def close(listeners: Sequence[Listener], but: Sequence[Listener] = ()) -> None:
    for each in listeners:
        if all(each.socket is not kept.socket for kept in but):
            each.held.close()


def _claimed(config: Config, main: str, held: Sequence[Listener]) -> list[Listener]:
    wanted: Addresses = [(None, main), *config.tool_addresses.items()]
    with ExitStack() as undo:
        listeners = [_kept(held, *each) or _bind(undo, *each, shared=False) for each in wanted]
        # Sockets that do not listen yet may overlap, and workers would then share the port.
        of_main = addresses.MAIN if main == config.server.listen else "--listen"
        named = {_setting(each.tool) or of_main: each.address for each in listeners}
        if found := addresses.conflict(named):
            raise GatewayError(f"{': '.join(found)}.")
        for each in listeners:
            if config.server.workers > 1 and all(each.socket is not old.socket for old in held):
                _be_alone_on(each)
        undo.pop_all()
    return listeners


def _kept(held: Sequence[Listener], tool: str | None, asked: str) -> Listener | None:
    for each in held:
        # Several may ask for port 0, and each gets another.
        if each.asked == asked and (each.tool == tool or address(asked)[1]):
            return replace(each, tool=tool)
    return None


def _be_alone_on(listener: Listener) -> None:
    """Two gateways that started together would share a port, and one key could run in both."""
    claim = listener.held.enter_context(socket.socket(socket.AF_UNIX))
    try:
        claim.bind(f"\0effect-gateway {listener.address}")
    except OSError:
        detail = f"Cannot listen on {listener.address}: another gateway has it."
        raise GatewayError(detail) from None


def _bind(undo: ExitStack, tool: str | None, listen: str, shared: bool) -> Listener:
    stack = undo.enter_context(ExitStack())
    try:
        family, kind, _, _, where = socket.getaddrinfo(*address(listen), type=socket.SOCK_STREAM)[0]
        made = stack.enter_context(socket.socket(family, kind))
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if shared:
            made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        made.bind(where)
    except ValueError as error:
        raise GatewayError(f"Cannot listen on {listen!r}: {error}.") from None
    except OSError as error:
        raise _refusal(tool, listen, error) from None
    return Listener(tool, made, addresses.written(*made.getsockname()[:2]), listen, stack)


def _setting(tool: str | None) -> str | None:
    return tool and f"tools.{tool}.listen"


def _refusal(tool: str | None, listen: str, error: OSError) -> GatewayError:
    return GatewayError(
        f"Cannot listen on {listen}: {error.strerror}. Choose another address with "
        f"{_setting(tool) or '--listen'}."
    )
