"""Common mistakes in a cost function, each with the value that it would produce.

The values are computed from the matrices of `trace`. They only explain an incorrect answer;
correctness is decided by comparison with `cost_and_gradient`.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpubp.model.parameters import roll, unroll
from gpubp.network.activations import sigmoid
from gpubp.textbook.functions import trace
from gpubp.utils.arrays import Array

# Pairs of a value and the mistake that produces it; the correct value has an empty message.
type Candidates = Iterator[tuple[Array, str]]


class Case(NamedTuple):
    """A test case: the arguments of one call of a cost function."""

    params: Array
    layers: tuple[int, ...]
    X: Array
    Y: Array
    lam: float


def _zero_bias(matrix: Array) -> Array:
    return np.column_stack([np.zeros(len(matrix)), matrix[:, 1:]])


class ReferenceSolution:
    """The unregularized solution of a test case, and the result of each common mistake."""

    def __init__(self, case: Case) -> None:
        self.case, self.m = case, len(case.X)
        self.thetas = dict(enumerate(roll(case.params, case.layers), start=1))

    @cached_property
    def intermediates(self) -> dict[str, Array]:
        """The result of `trace` with lam = 0."""
        return trace(*self.case._replace(lam=0.0))

    def list_factors(self) -> Iterator[tuple[float, str]]:
        """Yield each constant factor by which a value may be wrong, with its message."""
        m, output_count = self.m, self.case.layers[-1]
        yield 1, ""
        yield -1, "its sign is reversed"
        yield m, "the factor 1/m is missing"
        yield 1 / m, "it is divided by m twice"
        yield m / max(m - 1, 1), "it is divided by m - 1 instead of m"
        yield m / self.case.layers[0], "it is divided by X's columns instead of its m rows"
        yield 1 / output_count, "it is averaged over the outputs too, which must be summed"
        yield 2, "it is twice too large"
        yield 1 / 2, "it is half of what it should be"
        yield 2 * m, "the factor 1/(2m) is missing"
        yield m * m, "it is multiplied by m instead of divided"
        yield 1 / np.log(10), "it uses log10 instead of the natural logarithm"
        yield 1 / np.log(2), "it uses log2 instead of the natural logarithm"

    def _compute_cost(self, thetas: list[Array]) -> Array:
        return trace(*self.case._replace(params=unroll(thetas), lam=0.0))["J"]

    def list_costs(self) -> Candidates:
        """Yield the candidates for the unregularized cost."""
        thetas, Y, m = list(self.thetas.values()), self.case.Y, self.m
        h = self.intermediates[f"a{len(self.case.layers)}"]
        row_major = [Theta.ravel(order="F").reshape(Theta.shape) for Theta in thetas]
        bias_last = [np.roll(Theta, 1, axis=1) for Theta in thetas]
        yield self.intermediates["J"], ""
        yield (
            self._compute_cost(row_major),
            'params is rolled by rows, but holds columns (order="F")',
        )
        yield self._compute_cost(bias_last), "the column of ones comes last, but must come first"
        yield self._compute_cost(list(map(_zero_bias, thetas))), "the biases are left out"
        yield -np.sum(Y * np.log(h)) / m, "the term (1 - Y) log(1 - h) is missing"
        yield np.sum((h - Y) ** 2) / m / 2, "it is the squared error instead of the log loss"
        yield trace(*self.case._replace(lam=0.0), loss="softmax")["J"], "it uses softmax for h"

    def _list_penalized_thetas(self) -> Iterator[tuple[list[Array], str]]:
        """Yield the Thetas with each plausible set of unpenalized entries zeroed."""
        thetas = list(self.thetas.values())
        weights = list(map(_zero_bias, thetas))
        yield weights, ""
        yield thetas, "the biases (each Theta's first column) are penalised"
        yield [_zero_bias(T.T).T for T in thetas], "it spares the first row, not the first column"
        for l in self.thetas:
            before, after = weights[: l - 1], weights[l:]
            yield (
                [*before, thetas[l - 1], *after],
                f"the bias (first column) of Theta{l} is penalised",
            )
            yield [*before, 0 * thetas[l - 1], *after], f"Theta{l} is left out"

    def list_penalties(self) -> Candidates:
        """Yield the candidates for the regularization term of the cost."""
        rate = self.case.lam / (2 * self.m)
        yield np.zeros(()), "it is missing"
        for matrices, mistake in self._list_penalized_thetas():
            yield rate * np.sum(unroll(matrices) ** 2), mistake
        weights = unroll(list(map(_zero_bias, self.thetas.values())))
        yield rate * np.sum(weights), "the weights are not squared"

    def _list_deltas(self, l: int) -> Candidates:
        """Yield the candidates for the error term d(l)."""
        d, a = self.intermediates[f"d{l}"], self.intermediates[f"a{l}"]
        yield d, ""
        if l == len(self.case.layers):
            yield d * a * (1 - a), f"d{l} is multiplied by the slope, but is just a{l} - Y"
            yield self.intermediates[f"z{l}"] - self.case.Y, f"d{l} is z{l} - Y instead of a{l} - Y"
            return
        a, z = a[:, 1:], self.intermediates[f"z{l}"]
        slope, double_sigmoid = a * (1 - a), sigmoid(np, a)
        backpropagated = d / slope
        yield backpropagated, f"d{l} lacks the slope g'(z{l})"
        yield (
            backpropagated * double_sigmoid * (1 - double_sigmoid),
            f"the slope is taken at a{l} instead of z{l}",
        )
        yield backpropagated * a, f"d{l} has g(z{l}) instead of the slope g'(z{l})"
        for wrong_slope in z * (1 - z), 1 - a * a, 1 - a, a * (1 + a):
            yield (
                backpropagated * wrong_slope,
                f"the slope g'(z{l}) is wrong, and should be a{l} (1 - a{l})",
            )
        shifted = self.intermediates[f"d{l + 1}"] @ self.thetas[l][:, :-1]
        yield shifted * slope, f"d{l} drops the last column of Theta{l} instead of the first"

    def list_gradients(self, l: int) -> Candidates:
        """Yield the candidates for the unregularized gradient of Theta(l)."""
        a, d, m = self.intermediates[f"a{l}"], self.intermediates[f"d{l + 1}"], self.m
        expected = self.intermediates[f"Theta{l}_grad"]
        yield 0 * expected, "it is all zeros"
        for delta, mistake in self._list_deltas(l + 1):
            yield delta.T @ a / m, mistake
        yield _zero_bias(expected), "its first column, that of the bias, is zero"
        yield np.outer(d[-1], a[-1]) / m, f"Delta{l} holds only the last example, not the sum"
        row_major = expected.ravel().reshape(expected.shape, order="F")
        yield row_major, 'it is unrolled by rows, but must be by columns (order="F")'

    def list_penalty_gradients(self, l: int) -> Candidates:
        """Yield the candidates for the regularization term of the gradient of Theta(l)."""
        rate = self.case.lam / self.m
        yield 0 * self.thetas[l], "it is missing"
        for matrices, mistake in self._list_penalized_thetas():
            yield rate * matrices[l - 1], mistake
        for name in f"Delta{l}", f"Theta{l}_grad":
            mistake = f"it is built from {name} instead of Theta{l}"
            yield rate * _zero_bias(self.intermediates[name]), mistake
            yield rate * self.intermediates[name], mistake
        yield rate * _zero_bias(self.thetas[l]) ** 2, "the weights are squared, as in the cost"
