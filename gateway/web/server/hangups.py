"""SIGHUP, which asks for a reload. `serve` imports this first, so it imports nothing slow."""

import atexit
import signal


class Hangups:
    """From its making until the process ends, the signal is only noted."""

    def __init__(self) -> None:
        self._came = False
        # Not the event loop's handler, which would end with the loop.
        signal.signal(signal.SIGHUP, self._note)
        signal.siginterrupt(signal.SIGHUP, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        # Python takes its handlers away before it exits.
        atexit.register(signal.signal, signal.SIGHUP, signal.SIG_IGN)

    def take(self) -> bool:
        """Whether any has come since the last time. Read the file only afterwards."""
        if not self._came:
            return False
        self._came = False
        return True

    def _note(self, *_: object) -> None:
        self._came = True
