"""A server's or a worker's log, as plain lines on stderr."""

import logging

from sojourn_server.cli.output import note


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            note(self.format(record))
        except Exception:
            self.handleError(record)


def log_to_stderr(level: int, package: str = "sojourn_server") -> None:
    """Sets one package's log level. Libraries stay at warnings, or httpx would log every URL."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[_Handler()])
    logging.getLogger(package).setLevel(level)
