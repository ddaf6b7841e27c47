"""Image grids of pixel rows and of first-layer weights."""

from math import ceil, isqrt, sqrt
from typing import TYPE_CHECKING, Any

import numpy as np

from gpubp.backends.host import to_numpy
from gpubp.model.ensemble import merge_members
from gpubp.model.model import Model
from gpubp.plots.figure import get_or_create_axes
from gpubp.utils import checks
from gpubp.utils.arrays import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_IMAGES = 100


def _draw_image_grid(
    images: Array, ax: Axes | None, shape: tuple[int, int] | None, order: Any
) -> Axes:
    """Draw rows as images, each normalized by its largest magnitude, with 0 as mid-gray."""
    image_count, pixel_count = images.shape
    height, width = shape or (isqrt(pixel_count), isqrt(pixel_count))
    if height * width != pixel_count:
        raise ValueError(
            f"{pixel_count} inputs do not make {'that' if shape else 'a square'} image; give "
            f"shape=(height, width) whose product is {pixel_count}"
        )
    checks.check_name("order", order, ("F", "C"))
    max_magnitude = np.abs(images).max(axis=1, keepdims=True)
    images = images / np.where(max_magnitude > 0, max_magnitude, 1)
    column_count = ceil(sqrt(image_count))
    row_count = ceil(image_count / column_count)
    grid = np.full((row_count * (height + 1) - 1, column_count * (width + 1) - 1), np.nan)
    for i, image in enumerate(images):
        top, left = i // column_count * (height + 1), i % column_count * (width + 1)
        grid[top : top + height, left : left + width] = image.reshape(height, width, order=order)
    ax = get_or_create_axes(ax, (5, 5))
    ax.imshow(grid, cmap="gray", vmin=-1, vmax=1, interpolation="nearest")
    ax.set_axis_off()
    return ax


def digits(
    X: Any, ax: Axes | None = None, *, shape: tuple[int, int] | None = None, order: str = "F"
) -> Axes:
    """Plot the rows of X as images: all of them, or 100 that are evenly spaced.

    Parameters
    ----------
    X : array of shape (row_count, pixel_count) or (row_count, height, width)
    ax : Axes, optional
    shape : (height, width), optional
        Square by default.
    order : {"F", "C"}
        Whether a row holds the pixels in column-major order, as in the course, or row-major.

    Raises
    ------
    ValueError
        If `shape` does not match the pixel count.
    """
    X = np.atleast_2d(to_numpy(X))
    checks.check_real(np, "X", X)
    checks.check_not_empty(len(X))
    rows = np.linspace(0, len(X), min(len(X), _MAX_IMAGES), endpoint=False).astype(int)
    if X.ndim == 3:
        shape, order = X.shape[1:], "C"
    return _draw_image_grid(X[rows].reshape(len(rows), -1).astype(float), ax, shape, order)


def _compute_pixel_weights(model: Model) -> Array:
    """Return Theta1; for a piecewise-linear encoding, the mean slopes over the training range."""
    scaler = model.scaler
    if scaler.source is None or scaler.training_range is None:
        return model.thetas[0]
    Theta1 = merge_members(model.get_member_thetas())[0]
    low, high = scaler.training_range
    clipped_bounds = np.clip(scaler.training_range[:, scaler.source], scaler.low, scaler.high)
    input_ranges = clipped_bounds[1] - clipped_bounds[0]
    slopes = np.zeros((scaler.column_count, len(Theta1)))
    np.add.at(slopes, scaler.source, (Theta1[:, 1:] * input_ranges * scaler.scale).T)
    return np.column_stack([Theta1[:, 0], slopes.T / np.where(high > low, high - low, 1)])


def hidden_units(
    model: Any, ax: Axes | None = None, *, shape: tuple[int, int] | None = None, order: str = "F"
) -> Axes:
    """Plot the weights of each unit of the first hidden layer as an image.

    `model` is a Model, or a Theta1 of shape (unit_count, pixel_count + 1). The other parameters and
    the errors are those of `digits`.
    """
    Theta1 = _compute_pixel_weights(model) if isinstance(model, Model) else to_numpy(model)
    if Theta1.ndim != 2 or Theta1.shape[1] < 2:
        raise ValueError("hidden_units needs a gpubp model, or Theta1 with its bias in column 0")
    return _draw_image_grid(Theta1[:, 1:].astype(float), ax, shape, order)
