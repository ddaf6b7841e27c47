"""The output functions h and their losses. In each pair, d(loss)/dz = h - Y.

Each `*_loss` returns h and the loss terms (m x K; a row's loss is the sum of its terms). The terms
are computed from the logits z, so they stay finite and accurate when h rounds to 0 or 1.

Each `apply_*_hessian_sqrt` multiplies every row of `signs` by a square root of that row's Hessian
d2(loss)/dz2, for the K-FAC preconditioner.
"""

from typing import NamedTuple

from gpubp.network.activations import identity, sigmoid
from gpubp.utils.arrays import Array, Function, Namespace

_MIN_POISSON_COUNT = 1e-30  # replaces Y = 0 in log(Y), so that Y log(Y) is 0


def logistic_loss(xp: Namespace, z: Array, Y: Array) -> tuple[Array, Array]:
    # -Y log(h) - (1 - Y) log(1 - h) = log(1 + exp(z)) - Y z
    return sigmoid(xp, z), xp.maximum(z, 0.0) - Y * z + xp.log1p(xp.exp(-xp.abs(z)))


def apply_logistic_hessian_sqrt(xp: Namespace, h: Array, signs: Array) -> Array:
    return xp.sqrt(h * (1 - h)) * signs


def _compute_softmax_parts(xp: Namespace, z: Array) -> tuple[Array, Array, Array]:
    shifted = z - xp.max(z, axis=-1, keepdims=True)  # prevents overflow in exp
    h = xp.exp(shifted)
    normalizer = xp.sum(h, axis=-1, keepdims=True)
    return h / normalizer, shifted, normalizer


def softmax(xp: Namespace, z: Array) -> Array:
    return _compute_softmax_parts(xp, z)[0]


def softmax_loss(xp: Namespace, z: Array, Y: Array) -> tuple[Array, Array]:
    h, shifted, normalizer = _compute_softmax_parts(xp, z)
    return h, Y * (xp.log(normalizer) - shifted)  # -Y log(h)


def apply_softmax_hessian_sqrt(xp: Namespace, h: Array, signs: Array) -> Array:
    r = xp.sqrt(h) * signs  # the Hessian is diag(h) - h'h
    return r - h * xp.sum(r, axis=-1, keepdims=True)


def squared_loss(xp: Namespace, z: Array, Y: Array) -> tuple[Array, Array]:
    error = z - Y
    return z, 0.5 * error * error


def apply_squared_hessian_sqrt(xp: Namespace, h: Array, signs: Array) -> Array:
    return signs


def exponential(xp: Namespace, z: Array) -> Array:
    return xp.exp(z)


def poisson_loss(xp: Namespace, z: Array, Y: Array) -> tuple[Array, Array]:
    # Half the deviance: Y log(Y/h) - Y + h, which is 0 where h = Y
    h = exponential(xp, z)
    return h, Y * (xp.log(xp.maximum(Y, _MIN_POISSON_COUNT)) - z - 1) + h


def apply_poisson_hessian_sqrt(xp: Namespace, h: Array, signs: Array) -> Array:
    return xp.sqrt(h) * signs


class Loss(NamedTuple):
    h: Function
    compute_h_and_terms: Function
    apply_hessian_sqrt: Function


LOSSES = {
    "logistic": Loss(sigmoid, logistic_loss, apply_logistic_hessian_sqrt),
    "softmax": Loss(softmax, softmax_loss, apply_softmax_hessian_sqrt),
    "squared": Loss(identity, squared_loss, apply_squared_hessian_sqrt),
    "poisson": Loss(exponential, poisson_loss, apply_poisson_hessian_sqrt),
}
