"""The standard streams. A result is written completely or raises; a log message may be lost."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

_STDERR_DESCRIPTOR = 2


class _ClosedStdout(io.TextIOBase):
    def write(self, text: str) -> int:
        raise OSError("stdout is closed, so the result cannot be written")


def _fill_closed_descriptors() -> None:
    """Open /dev/null on closed standard descriptors, so that no model file is opened as stderr."""
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= _STDERR_DESCRIPTOR:
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)


def _reopen_buffered(stream: TextIO) -> TextIO:
    """Add a buffer, which retries a short write or raises; under PYTHONUNBUFFERED it is ignored."""
    return open(stream.fileno(), "w", encoding=stream.encoding, errors=stream.errors, closefd=False)


@contextmanager
def guard_streams() -> Iterator[None]:
    """Make the standard streams safe to write to, and flush them on exit."""
    _fill_closed_descriptors()
    sys.stdout = _reopen_buffered(sys.stdout) if sys.stdout else _ClosedStdout()
    sys.stderr = sys.stderr or io.StringIO()  # given None, print would write to stdout
    # After a broken pipe, click replaces both by proxies whose flush hides the error.
    streams = sys.stdout, sys.stderr
    try:
        yield
    finally:
        for stream in streams:
            try:
                stream.flush()
            except OSError:  # left open, it would fail again at exit and change the status
                with suppress(OSError):
                    stream.close()
