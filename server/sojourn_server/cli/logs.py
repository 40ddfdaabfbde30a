"""The server's log, as plain lines on stderr."""

import logging

from sojourn_server.cli.output import note


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            note(self.format(record))
        except Exception:
            self.handleError(record)


def log_to_stderr(level: int) -> None:
    """Libraries give warnings only: below that, httpx logs every request's URL."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[_Handler()])
    logging.getLogger("sojourn_server").setLevel(level)
