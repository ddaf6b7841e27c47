"""`gpubp evaluate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from gpubp.cli import files, options
from gpubp.cli.report import format_table, print_result

if TYPE_CHECKING:
    from gpubp.io.options import ReadOptions

_MAX_CONFUSION_CLASSES = 30  # a wider matrix does not fit in a terminal


def _format_tables(metrics: dict[str, Any]) -> Iterator[str]:
    records = metrics.get("per_class") or metrics["per_target"]
    if len(records) > 1:
        yield format_table([list(records[0]), *[list(entry.values()) for entry in records]])
    if "confusion" in metrics and len(records) <= _MAX_CONFUSION_CLASSES:
        labels = [str(entry["label"]) for entry in records]
        rows = [[label, *row] for label, row in zip(labels, metrics["confusion"], strict=True)]
        yield format_table([["true \\ predicted", *labels], *rows])


@click.command()
@options.model_argument
@options.data_argument
@options.target_option
@options.labels_option
@click.option("--weight", metavar="COLUMN", help="The sample weights of the metrics.")
@click.option("--threshold", type=float, help="The probability from which the class is positive.")
@click.option("--plot", type=options.FILE, help="Draw the confusion matrix or the residuals.")
@click.option(
    "--curve",
    type=click.Choice(["precision-recall", "calibration"]),
    help="What --plot draws instead, for two classes.",
)
@options.prediction_backend_option
@options.json_option
@options.add_read_options
def evaluate(
    model_file: Path,
    data: Path,
    target: tuple[str, ...],
    labels: Path | None,
    weight: str | None,
    threshold: float | None,
    plot: Path | None,
    curve: str | None,
    backend: str,
    as_json: bool,
    reading: ReadOptions,
) -> None:
    """Score a model on DATA, beside a constant guess.

    The target is by default the column that the model was trained on.
    """
    import gpubp

    if curve and not plot:
        raise ValueError(f"--curve {curve} requires --plot FILE")
    files.check_plot(plot, model_file, data, labels)
    model = gpubp.load(model_file)
    examples = files.read_labelled_data(model, data, target, labels, reading)
    evaluation = gpubp.evaluate(
        model, examples.X, examples.y, backend, sample_weight=weight, threshold=threshold
    )
    if plot:
        from gpubp import plots

        draw = plots.residuals if model.task == "regression" else plots.confusion_matrix
        if curve:
            draw = plots.calibration if curve == "calibration" else plots.precision_recall
        plots.save(draw(evaluation), plot)
    text = "\n\n".join([str(evaluation), *_format_tables(evaluation.figures)])
    print_result(as_json, evaluation.figures, text)
