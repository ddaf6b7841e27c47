"""`gpubp explain`."""

from math import floor, log10
from pathlib import Path
from typing import TYPE_CHECKING

import click

from gpubp.cli import files, options
from gpubp.cli.report import format_table, print_result

if TYPE_CHECKING:
    from gpubp.io.options import ReadOptions

_MAX_LISTED_COLUMNS = 50  # about a screen
_SIGNIFICANT_DIGITS = 3  # of the largest importance; more would show only sampling noise


def _format_importances(importances: dict[str, float], loss: str) -> str:
    largest = max(map(abs, importances.values())) or 1.0
    decimals = max(0, _SIGNIFICANT_DIGITS - 1 - floor(log10(largest)))
    rows = [(column, f"{value:z.{decimals}f}") for column, value in importances.items()]
    text = format_table([("column", f"rise in {loss} when shuffled"), *rows[:_MAX_LISTED_COLUMNS]])
    if len(rows) > _MAX_LISTED_COLUMNS:
        text += f"\nand {len(rows) - _MAX_LISTED_COLUMNS:,} more, which --json lists"
    return text


@click.command()
@options.model_argument
@options.data_argument
@options.target_option
@options.labels_option
@click.option("--plot", type=options.FILE, help="Plot the importances as bars.")
@click.option("--seed", default=0, show_default=True, help="Seeds the permutations.")
@options.prediction_backend_option
@options.json_option
@options.add_read_options
def explain(
    model_file: Path,
    data: Path,
    target: tuple[str, ...],
    labels: Path | None,
    plot: Path | None,
    seed: int,
    backend: str,
    as_json: bool,
    reading: ReadOptions,
) -> None:
    """Show which columns a model relies on.

    Permutation importance is the increase in the model's loss when a column of DATA is shuffled.
    DATA needs its targets, and should hold rows that the model was not trained on.
    """
    import gpubp

    files.check_plot(plot, model_file, data, labels)
    model = gpubp.load(model_file)
    examples = files.read_labelled_data(model, data, target, labels, reading)
    importances = gpubp.importance(model, examples.X, examples.y, seed=seed, backend=backend)
    if plot:
        from gpubp import plots

        plots.save(plots.importance(importances), plot)
    key, loss = ("rmse", "RMSE") if model.task == "regression" else ("log_loss", "log loss")
    print_result(
        as_json, {"loss": key, "importance": importances}, _format_importances(importances, loss)
    )
