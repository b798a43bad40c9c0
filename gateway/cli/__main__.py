"""The command's entry point."""

import signal


def main() -> None:
    # It would end the process during the imports. It waits until the command is known.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    from gateway.cli import main as command

    command.main()


if __name__ == "__main__":
    main()
