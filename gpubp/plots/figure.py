"""Helpers for all plots: axes, labels and image files."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpubp.utils.atomic import FileType, check_writable, open_atomic
from gpubp.utils.extras import import_extra
from gpubp.utils.paths import PathLike, as_path

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "webp", "tif", "tiff", "eps")
_SIGNATURES = (b"\x89PNG", b"%PDF", b"%!PS", b"\xff\xd8\xff", b"RIFF", b"II*\0", b"MM\0*")
_HEADER_BYTES = 512  # within which an SVG file names its root element
_DOTS_PER_INCH = 150
_MAX_LABEL_LENGTH = 24


def _is_image_file(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES)
    return header.startswith(_SIGNATURES) or b"<svg" in header


_IMAGE_FILE_TYPE = FileType("an image", _is_image_file)


def get_or_create_axes(ax: Axes | None, figsize: tuple[float, float] = (6.4, 4.4)) -> Axes:
    """Return `ax`, or if it is None the axes of a new figure of `figsize` inches."""
    if ax is None:
        pyplot = import_extra("matplotlib.pyplot", "plot", "plotting")
        return pyplot.subplots(figsize=figsize, layout="constrained")[1]
    return ax


def truncate_label(value: Any) -> str:
    """Format a value as a single line of limited length."""
    text = " ".join(str(value).split())
    return text if len(text) <= _MAX_LABEL_LENGTH else text[: _MAX_LABEL_LENGTH - 1] + "…"


def _get_format(path: PathLike) -> str:
    """Return the image format of a path's suffix, and check that Matplotlib is installed."""
    if (suffix := as_path(path).suffix[1:].lower()) not in FORMATS:
        raise ValueError(f"{path} has no image format's suffix; end it with .{', .'.join(FORMATS)}")
    import_extra("matplotlib", "plot", "plotting")
    return suffix


def check_output(path: PathLike) -> None:
    """Raise the error that saving a plot to `path` would raise, without writing it."""
    _get_format(path)
    check_writable(path, _IMAGE_FILE_TYPE)


def save(ax: Axes, path: PathLike) -> None:
    """Write the figure that contains `ax`, atomically, in the format of the path's suffix.

    Raises
    ------
    ValueError
        If the suffix is not in `FORMATS`.
    OSError
        If `path` cannot be written, or exists and is not an image.
    """
    suffix, figure = _get_format(path), ax.get_figure(root=True)
    assert figure is not None
    with open_atomic(path, _IMAGE_FILE_TYPE) as file:
        figure.savefig(file, format=suffix, dpi=_DOTS_PER_INCH)
