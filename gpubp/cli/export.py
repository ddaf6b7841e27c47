"""`gpubp export`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpubp.cli import files, options

if TYPE_CHECKING:
    from gpubp.model.model import Model

_MAX_LISTED_NAMES = 30
_OCTAVE_ACTIVATIONS = {"relu": "max(z, 0)", "identity": "z"}  # not expressible as a sigmoid


def _describe_columns(model: Model, out: Path) -> Iterator[str]:
    """Yield the names of a column graph's inputs, grouped by type."""
    from gpubp.exporters.onnx_columns import get_input_type
    from gpubp.preprocessing.table import format_names

    yield f"Saved {out}, which takes a vector for each column."
    names_by_type: dict[str, list[str]] = {}
    for encoder in model.encoding.active_encoders:
        names_by_type.setdefault(get_input_type(encoder).description, []).append(encoder.name)
    for description, names in names_by_type.items():
        yield f"{description}: {format_names(names, _MAX_LISTED_NAMES)}."


def _describe_matrix(model: Model, out: Path) -> Iterator[str]:
    """Yield lines that explain how to compute a table model's inputs in another language."""
    yield f"Saved {out}, which takes {model.layers[0]:,} numbers for each row."
    if model.encoding.column_encoders:
        names = model.encoding.input_names
        listed = ", ".join(names[:_MAX_LISTED_NAMES])
        if len(names) > _MAX_LISTED_NAMES:
            listed += ", ... (the file's input_names has them all)"
        yield f"In order: {listed}."
        yield from model.encoding.legend()
        yield "In Python, model.encode(table) makes these numbers."


@click.command()
@options.model_argument
@click.argument("out", metavar="OUT.mat|OUT.onnx", type=options.FILE)
@click.option(
    "--inputs",
    type=click.Choice(["matrix", "columns"]),
    default="matrix",
    show_default=True,
    help="What an ONNX graph takes: one encoded matrix, or each raw column by its name.",
)
def export(model_file: Path, out: Path, inputs: str) -> None:
    """Write a model for Octave, MATLAB or an ONNX runtime. It takes unscaled inputs."""
    import gpubp
    from gpubp.exporters import check_export
    from gpubp.utils.logs import escape_text, log_message

    files.check_distinct_paths(out, model_file)
    check_export(out, inputs)
    model = gpubp.load(model_file)
    gpubp.export(model, out, inputs)
    describe = _describe_matrix if inputs == "matrix" else _describe_columns
    for line in describe(model, out):
        click.echo(escape_text(line))
    activation = _OCTAVE_ACTIVATIONS.get(model.activation)
    if out.suffix.lower() == ".mat" and len(model.layers) > 2 and activation:
        log_message(
            f"The course's predict.m needs two Thetas and sigmoid units; this model has "
            f"{len(model.layers) - 1} Thetas, with {activation} after each but the last. For "
            "predict.m, train with --hidden 25 --activation sigmoid."
        )
