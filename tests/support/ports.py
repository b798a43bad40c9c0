"""A loopback port that stays ours while the server on it is down."""

import socket
import sys


class ReservedPort:
    """Linux hands a bound port to nobody else, yet lets a server with SO_REUSEADDR listen on it."""

    def __init__(self):
        self._socket = socket.socket()
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._socket.bind(("127.0.0.1", 0))
        self.number = self._socket.getsockname()[1]
        if sys.platform != "linux":
            self.close()

    def close(self):
        self._socket.close()
