"""Informational messages, written to stderr through the logger "gpubp"."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

_is_suppressed = ContextVar("is_suppressed", default=False)


class _StderrHandler(logging.Handler):
    """Writes to the current sys.stderr, and drops the message if that is closed."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError, ValueError):
            if sys.stderr is not None:
                print(record.getMessage(), file=sys.stderr)


logger = logging.getLogger("gpubp")
logger.addHandler(_StderrHandler())
logger.setLevel(logging.INFO)
logger.propagate = False


def escape_text(text: str) -> str:
    """Escape each non-printable character as `repr` does, so that no terminal interprets it."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )


def escape_lines(text: str) -> str:
    """Apply `escape_text` to each line. Users' text must already have its newlines escaped."""
    return "\n".join(map(escape_text, text.split("\n")))


def log_message(text: str) -> None:
    """Log a message at level INFO, except within `suppress_messages`."""
    if not _is_suppressed.get():
        logger.info(escape_lines(text))


@contextmanager
def suppress_messages(condition: bool = True) -> Iterator[None]:
    """Drop this context's messages if `condition` holds: for verbose=False and non-root ranks."""
    token = _is_suppressed.set(condition or _is_suppressed.get())
    try:
        yield
    finally:
        _is_suppressed.reset(token)
