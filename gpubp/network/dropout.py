"""Inverted dropout, with masks from a hash of the row index, the unit index and a key.

A counter-based hash gives the same mask on every backend and for any partition of the rows into
blocks or ranks. It has no state for a CUDA graph or a checkpoint to store.
"""

from typing import NamedTuple, Self

from gpubp.utils.arrays import Array, DType, Namespace

_MAX_HASH = 0xFFFFFFFF
_MULTIPLIERS = 0x2C1B3C6D, 0x297A2D39  # odd, with well-mixed bits
_XORSHIFT_BITS = 15  # about half of the word size


class Dropout(NamedTuple):
    """One hidden layer's dropout in one block of rows."""

    row_indices: Array  # m x 1
    unit_indices: Array  # uint32, unique across all layers
    key: Array  # one uint32, different in each epoch
    threshold: int  # the largest hash that keeps a unit
    scale: float  # 1 / (1 - rate), applied to the kept units

    @classmethod
    def from_rate(cls, rate: float, row_indices: Array, unit_indices: Array, key: Array) -> Self:
        return cls(row_indices, unit_indices, key, round((1 - rate) * _MAX_HASH), 1 / (1 - rate))


def _hash_uint32(x: Array) -> Array:
    """Apply two multiply-xorshift rounds, so that each input bit affects every output bit."""
    for multiplier in _MULTIPLIERS:
        x = x * multiplier
        x ^= x >> _XORSHIFT_BITS
    return x


def make_dropout_mask(xp: Namespace, dropout: Dropout, dtype: DType) -> Array:
    """Return 0 or `dropout.scale` for each row and unit: a scaled Bernoulli draw with mean 1."""
    seeds = _hash_uint32(_hash_uint32(xp.astype(dropout.row_indices, xp.uint32)) + dropout.key)
    hashes = _hash_uint32(seeds ^ _hash_uint32(dropout.unit_indices))
    return xp.astype(hashes <= dropout.threshold, dtype) * dropout.scale
