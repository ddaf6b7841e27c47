"""The scaler, which maps columns to network inputs or targets by clipping and standardizing."""

from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from gpubp.backends import Backend
from gpubp.model.moments import Moments
from gpubp.utils.arrays import Array, DType, Function, Namespace, get_namespace

_MAX_SAFE_FLOAT32 = 1e36  # slightly below overflow
_MAX_SPAN_TO_DIVISOR = 6  # for a column that is mostly zero
_OTHER_UNIT_RATIO = 20  # a range this many times narrower than the widest may be in another unit
_MIN_INDICATOR_FREQUENCY = 0.05  # a 0/1 column with fewer ones may be a dim pixel
_MAX_FOLDED_EXPONENT, _MAX_FOLDED_OFFSET = 15, 16  # base 10; in scaled units


def _compute_divisors(moments: Moments, is_indicator: Array | bool) -> Array:
    """Return each column's standard deviation, raised where it would amplify rare values.

    A nearly constant column, such as a border pixel, may have larger values in new data.
    """
    std, span = np.sqrt(moments.variance), moments.span
    divisors = np.where(moments.is_mostly_zero, np.maximum(std, span / _MAX_SPAN_TO_DIVISOR), std)
    if not moments.has_common_unit:
        return divisors
    # Relative variances in a common unit are informative, so those columns share one divisor.
    # Indicators are not in that unit, and neither is a dense column with a small range.
    is_small = (span < span.max() / _OTHER_UNIT_RATIO) & (span < _OTHER_UNIT_RATIO * std)
    is_frequent = moments.mean >= _MIN_INDICATOR_FREQUENCY
    has_own_unit = is_indicator | (moments.is_indicator & is_frequent)
    has_own_unit |= is_small & ~moments.is_mostly_zero
    return np.where(has_own_unit, divisors, np.sqrt(np.mean(moments.variance[~has_own_unit])))


@dataclass(frozen=True, eq=False)
class Scaler:
    """Computes output[j] = (clip(x[source[j]], low[j], high[j]) - shift[j]) * scale[j].

    In a piecewise-linear encoding, several outputs derive from one column, each clipped to one bin.
    An affine scaler has one output for each column and does not clip.

    Attributes
    ----------
    shift, scale : float64 ndarray of shape (width,)
        The scale of a constant column is 0.
    training_range : ndarray of shape (2, column_count) or None
        Each column's minimum and maximum in training.
    source, low, high : ndarray of shape (width,) or None
        The column index and the bin edges of each output; None for an affine scaler.
    """

    shift: Array
    scale: Array
    training_range: Array | None = None
    source: Array | None = None
    low: Array | None = None
    high: Array | None = None

    @classmethod
    def make_identity(cls, width: int) -> Self:
        """Return the scaler that leaves `width` columns unchanged."""
        return cls(np.zeros(width), np.ones(width))

    @classmethod
    @np.errstate(all="ignore")
    def fit_inputs(cls, moments: Moments, is_indicator: Array | bool = False) -> Self:
        """Fit an affine scaler to X. The mask selects the columns known to be indicators."""
        moments.check_finite("X")
        scale = np.where(moments.is_varying, 1 / _compute_divisors(moments, is_indicator), 0.0)
        return cls(moments.rounded_mean, scale, moments.bounds)

    @classmethod
    @np.errstate(all="ignore")
    def fit_targets(cls, moments: Moments) -> Self:
        """Fit a standard scaler to y. A constant target gets a tiny divisor, for a tiny error."""
        moments.check_finite("y")
        tiny = 1e-6 * np.abs(moments.rounded_mean) + 1e-30
        divisors = np.where(moments.is_varying, np.sqrt(moments.variance), tiny)
        return cls(moments.rounded_mean, 1 / divisors)

    def check_arrays(self) -> None:
        """Raise ValueError unless the arrays are finite and consistent, as a file's may not be."""
        clipping = [array for array in (self.source, self.low, self.high) if array is not None]
        vectors = [self.shift, self.scale, *clipping]
        is_valid = all(v.shape == (self.width,) and np.isfinite(v).all() for v in vectors)
        if self.training_range is not None:
            is_valid &= (
                self.training_range.shape == (2, self.column_count)
                and np.isfinite(self.training_range).all()
            )
        if clipping:
            source = clipping[0]
            is_valid &= (
                len(clipping) == 3 and self.training_range is not None and source.dtype.kind == "i"
            )
            is_valid &= bool(np.all((source >= 0) & (source < self.column_count)))
        if not is_valid:
            raise ValueError("the tensors of its scaler are inconsistent or not finite")

    @property
    def width(self) -> int:
        """The number of outputs."""
        return len(self.shift)

    @property
    def column_count(self) -> int:
        """The number of input columns."""
        return (
            self.width
            if self.source is None or self.training_range is None
            else self.training_range.shape[-1]
        )

    @property
    def affine(self) -> tuple[Array, Array] | None:
        """The shift and scale, or None if the scaler also clips."""
        return (self.shift, self.scale) if self.source is None else None

    @property
    def is_foldable(self) -> bool:
        """Whether folding the scaler into a float32 Theta1 loses only a few bits."""
        magnitudes = np.concatenate([self.scale[self.scale > 0], 1 + np.abs(self.shift)])
        return bool(
            self.source is None
            and np.abs(np.log10(magnitudes)).max() < _MAX_FOLDED_EXPONENT
            and np.abs(self.shift * self.scale).max() < _MAX_FOLDED_OFFSET
        )

    def select_outputs(self, indices: Array) -> Scaler:
        """Return the piecewise-linear encoding that has only the outputs at `indices`."""
        arrays: list[Array] = [self.shift, self.scale, self.source, self.low, self.high]
        shift, scale, *clipping = (array[indices] for array in arrays)
        return Scaler(shift, scale, self.training_range, *clipping)

    def get_bin_edges(self) -> tuple[Array, Array]:
        """Return the distinct (column, edge) pairs, and the index of each `low` and then `high`."""
        assert self.source is not None
        pairs = np.column_stack([np.tile(self.source, 2), np.concatenate([self.low, self.high])])
        return np.unique(pairs, axis=0, return_inverse=True)

    def to_relu_layer(self) -> tuple[Array, Array]:
        """Express a piecewise-linear encoding as two Thetas with a ReLU layer between them.

        clip(x, low, high) = low + relu(x - low) - relu(x - high), so each bin edge is one unit.
        """
        edges, edge_indices = self.get_bin_edges()
        Theta = np.zeros((len(edges), 1 + self.column_count))
        Theta[:, 0] = -edges[:, 1]
        Theta[np.arange(len(edges)), 1 + edges[:, 0].astype(int)] = 1
        readout = np.zeros((self.width, 1 + len(edges)))
        readout[:, 0] = (self.low - self.shift) * self.scale
        low_units, high_units = 1 + edge_indices.reshape(2, -1)
        readout[np.arange(self.width), low_units] += self.scale
        readout[np.arange(self.width), high_units] -= self.scale
        return Theta, readout

    def backward(self, X: Array, d: Array) -> Array:
        """Backpropagate gradients `d` of shape (..., row_count, width) to the columns of X.

        At a bin edge the result is the right derivative.
        """
        xp = get_namespace(d)
        d = d * xp.asarray(self.scale)
        if self.source is None:
            return d
        x = xp.take(X, xp.asarray(self.source), axis=1)
        d *= (x >= xp.asarray(self.low)) & (x < xp.asarray(self.high))
        is_source = self.source[:, None] == np.arange(self.column_count)
        return xp.matmul(d, xp.asarray(is_source, dtype=d.dtype))

    def make_converter(self, backend: Backend, dtype: DType) -> Function:
        """Return a function that scales a block of any dtype on `backend`, and casts it to `dtype`.

        It subtracts in the block's precision, which preserves a small variance on a large mean.
        """
        vectors = [self.shift, self.scale]
        transform = partial(_apply_affine, backend.xp)
        if self.source is not None:
            vectors += [self.low, self.high]
            vectors = [vector[:, None] for vector in vectors]
            transform = partial(_apply_piecewise_linear, backend.xp, backend.asarray(self.source))
        allows_float32 = (
            dtype == np.float32
            and max(np.abs(vector).max() for vector in vectors) < _MAX_SAFE_FLOAT32
            and self.scale[self.scale > 0].min(initial=1) > 1 / _MAX_SAFE_FLOAT32
        )
        operands = {
            precision: [backend.asarray(vector, precision) for vector in vectors]
            for precision in ([np.float32, np.float64] if allows_float32 else [np.float64])
        }

        def convert_block(block: Array) -> Array:
            in_float32 = allows_float32 and (block.dtype.itemsize < 4 or block.dtype == np.float32)
            outputs = transform(block, *operands[np.float32 if in_float32 else np.float64])
            return backend.xp.astype(outputs, dtype, copy=False)

        return convert_block


def _apply_affine(xp: Namespace, block: Array, shift: Array, scale: Array) -> Array:
    if block.dtype == shift.dtype:
        x = block - shift
    else:
        x = xp.astype(block, shift.dtype)
        x -= shift
    x *= scale
    return x


def _apply_piecewise_linear(xp: Namespace, source: Array, block: Array, *operands: Array) -> Array:
    """Work on the transpose, in which repeating a column copies contiguous memory."""
    shift, scale, low, high = operands
    x = xp.take(block.T.astype(shift.dtype, order="C"), source, axis=0)
    np.maximum(x, low, out=x)  # dispatches to CuPy for its arrays; clip is slower
    np.minimum(x, high, out=x)
    x -= shift
    x *= scale
    return x.T
