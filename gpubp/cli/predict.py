"""`gpubp predict`."""

import csv
import re
import sys
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING

import click

from gpubp.cli import options
from gpubp.utils.logs import escape_text, log_message

if TYPE_CHECKING:
    from gpubp.io.options import ReadOptions
    from gpubp.model.model import Model

# Text that a spreadsheet would evaluate as a formula, except a number or a lone sign.
_FORMULA = re.compile(r"(?!\s*[+-]?[\d.,]+(?:[eE][+-]?\d+|%)?\s*\Z)\s*[=+\-@].", re.DOTALL)
_VALUE_FORMAT, _PROBABILITY_FORMAT = "%.12g", "%.7g"  # the second is also for a spread


def _escape_formula(cell: object) -> object:
    return "'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _format_csv_rows(rows: Iterable[Iterable[object]], verbatim: bool) -> list[str]:
    """Format each row as CSV, without the line terminator."""
    lines: list[str] = []
    writer = csv.writer(SimpleNamespace(write=lines.append))
    if sys.stdout.isatty():
        rows = ([escape_text(str(cell)) for cell in row] for row in rows)
    writer.writerows(rows if verbatim else (map(_escape_formula, row) for row in rows))
    return [line.removesuffix("\r\n") for line in lines]


def _list_output_columns(
    model: Model, proba: bool, spread: bool, interval: bool
) -> list[tuple[str, str]]:
    """Return the name and the printf format of each output column."""
    from gpubp.preprocessing.labels import format_label

    targets = model.targets
    output_count = 1 if targets.one_class_per_row else targets.width
    suffixes = ["", *[f"_{k}" for k in range(2, output_count + 1)]]
    columns = [
        (f"prediction{suffix}", _VALUE_FORMAT if targets.classes is None else "%s")
        for suffix in suffixes
    ]
    if proba:
        names = (
            targets.names or range(1, output_count + 1) if model.classes is None else model.classes
        )
        columns += [(f"proba_{format_label(name)}", _PROBABILITY_FORMAT) for name in names]
    if spread:
        columns += [(f"spread{suffix}", _PROBABILITY_FORMAT) for suffix in suffixes]
    if interval:
        columns += [(b + suffix, _VALUE_FORMAT) for b in ("lower", "upper") for suffix in suffixes]
    return columns


def _format_header(kept: Sequence[str], names: Sequence[str], verbatim: bool) -> str:
    for name in kept:
        if name in names:
            raise ValueError(f"the output has its own column {name!r}; rename the one to keep")
    return _format_csv_rows([[*kept, *names]], verbatim)[0] + "\n"


@click.command()
@options.model_argument
@options.data_argument
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column; may be repeated.")
@click.option("--proba", is_flag=True, help="Add a column with each class's probability.")
@click.option("--spread", is_flag=True, help="Add the ensemble's standard deviation.")
@click.option(
    "--interval",
    "coverage",
    type=float,
    metavar="COVERAGE",
    help="Add the bounds of a prediction interval, such as 0.9.",
)
@click.option("--threshold", type=float, help="The probability from which the class is positive.")
@click.option("--verbatim", is_flag=True, help="Put no ' before text that looks like a formula.")
@options.prediction_backend_option
@options.add_read_options
def predict(
    model_file: Path,
    data: Path,
    keep: tuple[str, ...],
    proba: bool,
    spread: bool,
    coverage: float | None,
    threshold: float | None,
    verbatim: bool,
    backend: str,
    reading: ReadOptions,
) -> None:
    """Write a prediction for each row of DATA, as CSV on stdout."""
    import numpy as np

    import gpubp
    from gpubp.io.read import read_data
    from gpubp.preprocessing.labels import format_label

    model = gpubp.load(model_file)
    targets = model.targets
    examples = read_data(
        data, options=reading, need_target=False, encoding=model.encoding, keep=keep
    )
    if targets.names and len(targets.names) > 1:
        log_message(f"The predictions are, in order, of {escape_text(', '.join(targets.names))}.")
    names, formats = zip(
        *_list_output_columns(model, proba, spread, coverage is not None), strict=True
    )
    header = _format_header(
        () if examples.passthrough is None else examples.passthrough.names, names, verbatim
    )
    row_format = ("%s," if keep else "") + ",".join(formats) + "\n"
    kept_rows = () if examples.passthrough is None else examples.passthrough.iter_text_rows()
    labels = [] if targets.classes is None else list(map(format_label, targets.classes.tolist()))
    label_cells = np.array(_format_csv_rows(zip(labels), verbatim), object)

    blocks = model.predict_blocks(
        examples.X, proba, backend, spread, threshold=threshold, coverage=coverage
    )
    for predictions, *extras in blocks:
        columns = [label_cells[targets.encode_elements(predictions)] if labels else predictions]
        columns += [values for values in extras if values is not None]
        if keep:
            kept = _format_csv_rows(islice(kept_rows, len(predictions)), verbatim)
            columns.insert(0, np.array(kept, object))
        # The header is written with the first block, so that an early error prints nothing.
        cells = tuple(np.column_stack(columns).ravel().tolist())
        sys.stdout.write(header + row_format * len(predictions) % cells)
        sys.stdout.flush()
        header = ""
