"""The layout of the Thetas in the parameter vector.

The vector is every Theta unrolled column by column, as Octave's [Theta1(:); Theta2(:)]. Read row
by row, the same numbers are Theta', whose row 0 is the bias. The package works on Theta', because
its bias and its weights are then both contiguous views of the vector.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

from gpubp.utils.arrays import Array, Namespace


def count_parameters(layers: Sequence[int]) -> int:
    """Return the length of the parameter vector."""
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(layers))


def get_bias(T: Array) -> Array:
    return T[..., :1, :]  # 1 x s(l+1)


def get_weights(T: Array) -> Array:
    return T[..., 1:, :]  # s(l) x s(l+1)


def _split_matrices(xp: Namespace, vector: Array, shapes: Sequence[tuple[int, int]]) -> list[Array]:
    matrices, start = [], 0
    for rows, columns in shapes:
        stop = start + rows * columns
        matrices.append(xp.reshape(vector[..., start:stop], (*vector.shape[:-1], rows, columns)))
        start = stop
    return matrices


def split_thetas(xp: Namespace, params: Array, layers: Sequence[int]) -> list[Array]:
    """Return each Theta', s(l)+1 x s(l+1), as a view of `params`."""
    return _split_matrices(
        xp, params, [(inputs + 1, outputs) for inputs, outputs in pairwise(layers)]
    )


def join_thetas(xp: Namespace, pieces: Sequence[Array]) -> Array:
    """Concatenate the matrices in row-major order: the inverse of `split_thetas`."""
    return xp.concat([xp.reshape(piece, (*piece.shape[:-2], -1)) for piece in pieces], axis=-1)


class Product(NamedTuple):
    """A deferred matrix product."""

    left: Array | None  # None represents a row of ones
    right: Array

    @classmethod
    def from_column_sums(cls, right: Array) -> Self:
        return cls(None, right)

    @property
    def shape(self) -> tuple[int, int]:
        return 1 if self.left is None else self.left.shape[-2], self.right.shape[-1]

    def compute(self, xp: Namespace, **out: Array) -> Array:
        if self.left is None:
            return xp.sum(self.right, axis=-2, keepdims=True, **out)
        return xp.matmul(self.left, self.right, **out)


def join_products(xp: Namespace, products: Sequence[Product]) -> Array:
    """Compute and concatenate the products, directly into the result if `xp` supports `out`."""
    if hasattr(xp, "join_grouped_products"):
        vector = xp.join_grouped_products(products)
        if vector is not None:
            return vector
    if not getattr(xp, "supports_out", False):
        return join_thetas(xp, [product.compute(xp) for product in products])
    shapes = [product.shape for product in products]
    length = sum(rows * columns for rows, columns in shapes)
    template = products[0].right
    vector = xp.empty((*template.shape[:-2], length), dtype=template.dtype)
    for product, destination in zip(products, _split_matrices(xp, vector, shapes), strict=True):
        product.compute(xp, out=destination)
    return vector
