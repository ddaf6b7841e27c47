"""Formatting and printing of results and errors."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click

from gpubp.utils.logs import escape_lines, escape_text

USER_ERRORS = (ValueError, OSError, MemoryError, RuntimeError, ImportError)  # no traceback


def print_result(as_json: bool, result: dict[str, Any], text: str) -> None:
    """Print a command's result on stdout, as JSON or as `text`."""
    click.echo(json.dumps(result) if as_json else escape_lines(text))


def print_error(error: Exception) -> None:
    """Print an error as one line on stderr."""
    cause = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    with suppress(OSError):  # stderr is closed, so only the exit status reports the error
        click.echo(f"Error: {escape_text(cause)}", err=True)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Format rows of a left-aligned name followed by right-aligned values."""
    cells = [[escape_text(str(name)), *map(_format_cell, values)] for name, *values in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    )


def _format_cell(value: object) -> str:
    if not isinstance(value, float):
        return escape_text(str(value))
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"  # no 1.2e+04 for a price
