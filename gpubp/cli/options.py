"""Options that several commands share."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from gpubp.utils.paths import as_path


class _ExpandedPath(click.Path):
    """A path with ~ expanded. It is validated when it is opened."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        return as_path(value)


FILE = _ExpandedPath()

model_argument = click.argument("model_file", metavar="MODEL", type=FILE)
data_argument = click.argument("data", type=FILE)
backend_option = click.option(
    "--backend",
    default="auto",
    show_default=True,
    help="cpu, cuda, cuda:N, or auto, which uses a GPU if that is faster.",
)
prediction_backend_option = click.option(
    "--backend", default="cpu", show_default=True, help="Or auto, cuda, cuda:N, for large networks."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
labels_option = click.option("--labels", type=FILE, help="A file of targets, one for each row.")
target_option = click.option(
    "--target",
    multiple=True,
    metavar="COLUMN",
    help="The column to predict; repeat it for several.",
)

# Keyed by the field of ReadOptions that each sets.
_READ_OPTIONS = {
    "header": click.option(
        "--header/--no-header", default=None, help="Whether the first row names the columns."
    ),
    "separator": click.option("--separator", metavar="CHARACTER", help="Or tab, or space."),
    "decimal": click.option("--decimal", type=click.Choice(".,"), help="The decimal mark."),
    "text_encoding": click.option("--text-encoding", metavar="NAME", help="Such as cp1251."),
    "sheet": click.option("--sheet", metavar="NAME", help="The sheet of a workbook."),
    "x_name": click.option("--x-name", metavar="ARRAY", help="The inputs in a .mat or .npz file."),
    "y_name": click.option("--y-name", metavar="ARRAY", help="The targets in such a file."),
}


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options for parsing DATA, which the command receives as one ReadOptions."""

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        from gpubp.io.options import ReadOptions

        reading = ReadOptions(**{name: arguments.pop(name) for name in _READ_OPTIONS})
        command(reading=reading, **arguments)

    for option in reversed(_READ_OPTIONS.values()):
        option(run_command)
    return run_command
