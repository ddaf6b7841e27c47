"""Handling of SIGINT and SIGTERM during training."""

import signal
from types import FrameType
from typing import Self


class SignalHandler:
    """A context manager that records the last signal's number in `received`.

    A single process also gets a KeyboardInterrupt at the first signal. MPI ranks instead poll
    `received`, and stop together after an iteration.
    """

    def __init__(self, raise_immediately: bool) -> None:
        self.received = 0
        self._raise_immediately = raise_immediately

    def __enter__(self) -> Self:
        numbers = signal.SIGINT, signal.SIGTERM
        self._previous_handlers = {
            number: signal.signal(number, self._handle_signal) for number in numbers
        }
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        is_first = not self.received
        self.received = number
        if is_first and self._raise_immediately:  # a second must not interrupt the checkpoint
            raise KeyboardInterrupt
