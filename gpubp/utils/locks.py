"""Locking that is safe against KeyboardInterrupt."""

from collections.abc import Generator
from typing import Any


def is_lock_owned(lock: Any) -> bool:
    """Return whether this thread owns an RLock. KeyboardInterrupt could corrupt a separate flag."""
    return bool(lock._is_owned())


class GeneratorContext:
    """A context manager that advances a generator to its yield on entry and closes it on exit.

    The generator acquires its lock in a `with` statement. Wherever KeyboardInterrupt is raised, the
    generator is either closed here or garbage-collected, and both release the lock.
    """

    def __init__(self, generator: Generator[None]) -> None:
        self._generator = generator

    def __enter__(self) -> None:
        try:
            next(self._generator)
        except BaseException:
            self._generator.close()
            raise

    def __exit__(self, *exception: Any) -> None:
        self._generator.close()
