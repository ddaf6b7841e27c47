"""The K-FAC preconditioner: Kronecker-factored approximate curvature (Martens and Grosse, 2015).

For one Theta the Gauss-Newton matrix is approximated by A (x) G, with the Kronecker factors
A = [1, a]'[1, a]/m and G = d'd/m, where d is backpropagated from a square root of the loss's
Hessian. Its inverse maps a gradient V, shaped like Theta', to inv(A) V inv(G).

A is stored as the mean and covariance C of a, so that a large mean does not make the inversion
ill-conditioned. Factored Tikhonov damping adds alpha I to C and beta I to G. The factors of a wide
layer are approximated by their diagonals, each stored as one row.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt

from gpubp.network.backprop import Network
from gpubp.network.layout import get_bias, get_weights, join_thetas
from gpubp.network.losses import Loss
from gpubp.utils.arrays import Array, Fuse, Namespace, subtract

_RELATIVE_JITTER = 1e-4  # times the diagonal is added, to keep a factor positive definite
_EPSILON = 1e-20  # prevents division by zero
# These four constants were tuned empirically.
_DAMPING_PER_GRADIENT_NORM = 0.02  # increases the damping far from a minimum
_INPUT_DAMPING = 0.2  # times the squared mean standard deviation and sqrt(input count)
_MIN_INPUT_DAMPING = 1e-4
_COVARIANCE_DAMPING_SCALE = 0.8  # times the alpha that balances the damping between C and G


def _normalize_weights(xp: Namespace, w: Array, total: Array) -> Array:
    return w / (total + _EPSILON)


def _compute_weighted_deviations(
    xp: Namespace, a: Array, mean: Array, normalized_w: Array
) -> Array:
    centered = a - mean
    centered *= xp.sqrt(normalized_w)
    return centered


def _sample_output_delta(
    xp: Namespace, loss: Loss, z: Array, signs: Array, normalized_w: Array
) -> Array:
    """Return a random d(L) for which the expectation of d'd is the loss's mean Hessian."""
    return loss.apply_hessian_sqrt(xp, loss.h(xp, z), signs) * xp.sqrt(normalized_w)


def _compute_squared_norms(xp: Namespace, rows: Array) -> Array:
    return xp.sum(rows * rows, axis=-1, keepdims=True)


def _compute_damping(xp: Namespace, squared_gradient_norm: Array, decay_rate: Array) -> Array:
    return _DAMPING_PER_GRADIENT_NORM * xp.sqrt(squared_gradient_norm) + decay_rate + _EPSILON


def _compute_input_alpha(
    xp: Namespace,
    variances: Array,
    inverse_penalty_factors: Array,
    width: int,
    damping_scale: float,
) -> Array:
    """Return the input layer's alpha. The mean standard deviation limits an outlier's effect."""
    mean_std = xp.sum(xp.sqrt(variances * inverse_penalty_factors), axis=-1, keepdims=True) / width
    return damping_scale * mean_std * mean_std + _MIN_INPUT_DAMPING


def _compute_alpha(
    xp: Namespace, variances: Array, mean: Array, trace: Array, damping: Array, *widths: int
) -> Array:
    """Return C's damping, such that alpha / mean(diag(A)) is about beta / mean(diag(G))."""
    A_mean_diagonal = (1 + xp.sum(variances + mean * mean, axis=-1, keepdims=True)) / widths[0]
    G_mean_diagonal = trace / widths[1]
    balanced_alpha = xp.sqrt(damping * A_mean_diagonal / (G_mean_diagonal + damping))
    return _COVARIANCE_DAMPING_SCALE * balanced_alpha


def _add_damping(
    xp: Namespace, factor: Array, eye: Array, numerator: Array, denominator: Array
) -> Array:
    """Return `factor` with numerator/denominator and the jitter added to its diagonal."""
    return factor + eye * (numerator / denominator + _EPSILON + _RELATIVE_JITTER * factor)


def _center_weights(xp: Namespace, W: Array, mean: Array, b: Array) -> Array:
    return W - mean * b


def _reciprocal(xp: Namespace, x: Array) -> Array:
    return 1 / x


def _multiply(xp: Namespace, a: Array, b: Array) -> Array:
    return a * b


def _is_diagonal(factor: Array) -> bool:
    return bool(factor.shape[-2] == 1)


@dataclass(frozen=True)
class KFAC:
    """Computes, inverts and applies the K-FAC Kronecker factors of one network."""

    network: Network
    fuse: Fuse
    identities: Sequence[Array]  # per layer: the identity, or a row of ones for diagonal factors
    allreduce_sum: Callable[[Array], Array]  # sums an array over the MPI ranks

    @property
    def xp(self) -> Namespace:
        return self.network.xp

    def _compute_gram_matrix(self, x: Array, layer: int) -> Array:
        if _is_diagonal(self.identities[layer]):
            squares = self.fuse(_compute_squared_norms)(self.xp, x.mT)
            return self.allreduce_sum(squares.mT)
        return self.allreduce_sum(self.xp.matmul(x.mT, x))

    def _get_diagonal(self, factor: Array) -> Array:
        return factor if _is_diagonal(factor) else self.xp.linalg.diagonal(factor)[..., None, :]

    def _normalize_row_weights(self, w: Array) -> Array:
        total = self.allreduce_sum(self.xp.sum(w, axis=-2, keepdims=True))
        return self.fuse(_normalize_weights)(self.xp, w, total)

    def _compute_moments(self, a: Array, w: Array, layer: int) -> tuple[Array, Array]:
        normalized_w = self._normalize_row_weights(w)
        mean = self.allreduce_sum(self.xp.matmul(normalized_w.mT, a))
        deviations = self.fuse(_compute_weighted_deviations)(self.xp, a, mean, normalized_w)
        return mean, self._compute_gram_matrix(deviations, layer)

    def _damp_factor(
        self, factor: Array, layer: int, numerator: Array, denominator: Array | None = None
    ) -> Array:
        eye = self.identities[layer]
        denominator = eye[0, 0] if denominator is None else denominator  # eye[0, 0] is 1
        return self.fuse(_add_damping)(self.xp, factor, eye, numerator, denominator)

    def compute_input_moments(self, X: Array, w: Array) -> tuple[Array, Array]:
        """Return the mean and the covariance C of X, which are constant during training."""
        return self._compute_moments(X, w, 0)

    def damp_input_factor(self, C: Array, inverse_penalty_factors: Array) -> tuple[Array, Array]:
        """Return the damped covariance of X, and its alpha."""
        width = C.shape[-1]
        damping_scale = _INPUT_DAMPING * sqrt(width)  # a wider input needs more damping
        alpha = self.fuse(_compute_input_alpha)(
            self.xp, self._get_diagonal(C), inverse_penalty_factors, width, damping_scale
        )
        return self._damp_factor(C, 0, alpha, inverse_penalty_factors), alpha

    def compute_damping(self, grad: Array, decay_rate: Array) -> Array:
        """Return alpha * beta: large far from a minimum, and close to `decay_rate` near one."""
        squared_norm = self.xp.matmul(grad[..., None, :], grad[..., None])
        return self.fuse(_compute_damping)(self.xp, squared_norm, decay_rate)

    def compute_kronecker_factors(
        self, ThetaT: Sequence[Array], sample: Sequence[Array], input_alpha: Array, damping: Array
    ) -> list[Array]:
        """Return the damped Kronecker factors, except the input layer's.

        The list has G + beta I for the first Theta, then the mean of a, C + alpha I and G + beta I
        for each other Theta. `sample` holds rows of X, their weights, and a random sign for each of
        their outputs.
        """
        xp, network = self.xp, self.network
        X, w, signs = sample
        forward = network.forward(ThetaT, X)
        d_last = self.fuse(_sample_output_delta)(
            xp, network.loss, forward.z[-1], signs, self._normalize_row_weights(w)
        )
        d = network.backward(ThetaT, forward, d_last)
        factors = [self._damp_factor(self._compute_gram_matrix(d[0], 1), 1, damping, input_alpha)]
        for l in range(1, len(ThetaT)):
            G = self._compute_gram_matrix(d[l], l + 1)
            # The weight of each row in C.
            row_curvatures = self.fuse(_compute_squared_norms)(xp, d[l])
            mean, C = self._compute_moments(forward.a[l], row_curvatures, l)
            trace = xp.sum(self._get_diagonal(G), axis=-1, keepdims=True)
            widths = ThetaT[l].shape[-2:]
            alpha = self.fuse(_compute_alpha)(
                xp, self._get_diagonal(C), mean, trace, damping, *widths
            )
            C, G = self._damp_factor(C, l, alpha), self._damp_factor(G, l + 1, damping, alpha)
            factors += [mean, C, G]
        return factors

    def invert_factor(self, factor: Array) -> Array:
        if _is_diagonal(factor):
            return self.fuse(_reciprocal)(self.xp, factor)
        return self.xp.linalg.inv(factor)

    def solve(self, inverses: Sequence[Array], VT: Sequence[Array]) -> Array:
        """Return inv(A) V inv(G) for each V in `VT`, unrolled into one vector.

        `inverses` holds the mean of a, inv(C) and inv(G) for each Theta.
        """
        xp, multiply, pieces = self.xp, self.fuse(_multiply), []
        for l, V in enumerate(VT):
            mean, C_inverse, G_inverse = inverses[3 * l : 3 * l + 3]
            V = multiply(xp, V, G_inverse) if _is_diagonal(G_inverse) else xp.matmul(V, G_inverse)
            W = self.fuse(_center_weights)(xp, get_weights(V), mean.mT, get_bias(V))
            if _is_diagonal(C_inverse):
                W = multiply(xp, W, C_inverse.mT)
            else:
                W = xp.matmul(C_inverse.mT, W)
            pieces += [self.fuse(subtract)(xp, get_bias(V), xp.matmul(mean, W)), W]
        return join_thetas(xp, pieces)
