"""The files that a command reads and writes."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpubp.io.options import ReadOptions
    from gpubp.io.read import Data
    from gpubp.model.model import Model


def check_distinct_paths(output: Path, *other_paths: Path | None) -> None:
    """Raise ValueError if `output` is one of the command's other files."""
    if any(other and output.resolve() == other.resolve() for other in other_paths):
        raise ValueError(
            f"{output} is also an input, and would be overwritten; choose another name"
        )


def check_plot(path: Path | None, *other_paths: Path | None) -> None:
    """Raise, before any work starts, the error that writing a plot to `path` would raise."""
    if path:
        from gpubp import plots

        check_distinct_paths(path, *other_paths)
        plots.check_output(path)


def read_labelled_data(
    model: Model, path: Path, target: tuple[str, ...], labels: Path | None, reading: ReadOptions
) -> Data:
    """Read evaluation data. The target defaults to the column that the model was trained on."""
    from gpubp.io.read import read_data
    from gpubp.preprocessing.labels import match_target_columns

    data = read_data(
        path,
        options=reading,
        target=target or model.targets.names or (),
        labels=labels,
        encoding=model.encoding,
        text_target=model.classes is not None and model.classes.dtype.kind in "OSU",
        classes=model.classes,
    )
    assert data.y is not None
    data.y = match_target_columns(data.y, data.target_names, model.targets.names)
    return data
