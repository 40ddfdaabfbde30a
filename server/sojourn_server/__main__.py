"""The `sojourn` command's entry. It imports nothing else until SIGHUP can do no harm."""

import signal
import sys


def main() -> None:
    if sys.argv[1:2] == ["serve"]:
        # SIGHUP would end a server that is still loading, so it waits until it has a handler.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    from sojourn_server import cli

    cli.main()


if __name__ == "__main__":
    main()
