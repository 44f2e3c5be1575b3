"""Prints graphfence's log on standard error: INFO as progress, and warnings as notes."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from graphfence.distributed.launch.rank import is_first_rank


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        return f"{message} ..." if record.levelno <= logging.INFO else f"note: {message}"


class _Handler(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        # A progress bar replaces the stream, to print lines above itself.
        self.stream = sys.stderr
        super().emit(record)


@contextmanager
def progress(of: str = "graphfence") -> Iterator[None]:
    """Prints all of our warnings, and the progress messages of the package named by `of`."""
    handler = _Handler() if is_first_rank() else logging.NullHandler()
    handler.setFormatter(_Formatter())
    log, talking = logging.getLogger("graphfence"), logging.getLogger(of)
    level = talking.level
    talking.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        talking.setLevel(level)
