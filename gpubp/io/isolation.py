"""Calls to native file parsers in a subprocess, so that a crash cannot end this process."""

import io
import os
import pickle
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any


class ParserCrashError(Exception):
    """The subprocess ended without a result."""


def call_isolated[T](function: Callable[..., T], stream: IO[bytes], *arguments: str) -> T:
    """Return `function(stream, *arguments)`, for a module-level `function`, from a subprocess."""
    import subprocess

    contents = stream.getvalue() if isinstance(stream, io.BytesIO) else None
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, function.__module__, function.__name__, *arguments],
        stdin=stream if contents is None else subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    with process:
        assert process.stdout is not None
        try:
            if process.stdin is not None:
                with suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(contents or b"")
            result = pickle.load(process.stdout)
        except EOFError, pickle.UnpicklingError:
            raise ParserCrashError("the parser crashed on it") from None
        finally:
            process.kill()
    if isinstance(result, Exception):
        raise result
    return result


def _run_function(module: str, name: str, *arguments: str) -> Any:
    from importlib import import_module

    function = getattr(import_module(module), name)
    warnings.simplefilter("error")
    stream = sys.stdin.buffer if sys.stdin.seekable() else io.BytesIO(sys.stdin.buffer.read())
    try:
        return function(stream, *arguments)
    except Exception as error:  # a native library's own exception class may not be picklable
        return error if type(error).__module__ == "builtins" else RuntimeError(str(error))


if __name__ == "__main__":
    pickle.dump(_run_function(*sys.argv[1:]), sys.stdout.buffer, protocol=5)
