"""Progress and warnings go to standard error, and leave standard output to data."""

import logging
import sys


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        # Looked up each time: a progress bar swaps the stream to keep lines above itself.
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def show_messages() -> None:
    logger = logging.getLogger("cilbench")
    if not logger.handlers:
        logger.addHandler(_StandardError())
        logger.setLevel(logging.INFO)
        logger.propagate = False
