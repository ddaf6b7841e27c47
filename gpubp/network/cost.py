"""The regularized cost and its gradient, from sums over rows.

J    = loss/m  + lam/(2m) |Theta(:, 2:end)|^2
grad = Delta/m + (lam/m) [0, Theta(:, 2:end)]
"""

from collections.abc import Sequence
from itertools import pairwise

from array_api_compat import device

from gpubp.utils.arrays import Array, Fuse, Namespace, skip_fusion


def make_decay_rates(
    xp: Namespace, layers: Sequence[int], lam: float, m: float, template: Array
) -> Array:
    """Return lam/m for each weight and 0 for each bias, in the dtype and device of `template`."""
    return xp.concat(
        [
            xp.full(size, rate, dtype=template.dtype, device=device(template))
            for inputs, outputs in pairwise(layers)
            for size, rate in ((outputs, 0.0), (inputs * outputs, lam / m))
        ]
    )


def compute_gradient(
    xp: Namespace, Delta: Array, inverse_m: float, params: Array, decay: Array | None
) -> tuple[Array, Array | None]:
    """Return the gradient and the penalty terms, decay .* params.^2. `inverse_m` is 1/m."""
    grad = Delta * inverse_m
    if decay is None:  # lam is 0
        return grad, None
    penalty_grad = decay * params
    grad += penalty_grad
    penalty_grad *= params  # in place, to save an allocation
    return grad, penalty_grad


def compute_cost(xp: Namespace, loss: Array, inverse_m: float, penalty_sum: Array | None) -> Array:
    """Return J, given the sum of the losses and the sum of the penalty terms."""
    return loss * inverse_m if penalty_sum is None else loss * inverse_m + 0.5 * penalty_sum


def compute_totals(
    xp: Namespace, sums: Array, penalty_terms: Array | None
) -> tuple[Array, Array | None]:
    """Return the sum of the losses and the sum of the penalty terms, over all ensemble members."""
    loss = sums[-1] if sums.ndim == 1 else xp.sum(sums[:, -1])
    return loss, None if penalty_terms is None else xp.sum(penalty_terms)


def regularize_sums(
    xp: Namespace,
    sums: Array,
    m: float,
    params: Array,
    decay: Array | None,
    fuse: Fuse = skip_fusion,
) -> tuple[Array, Array]:
    """Return J and its gradient, given the result of `Network.compute_sums`."""
    grad, penalty_terms = fuse(compute_gradient)(xp, sums[..., :-1], 1 / m, params, decay)
    loss, penalty_sum = compute_totals(xp, sums, penalty_terms)
    return fuse(compute_cost)(xp, loss, 1 / m, penalty_sum), grad
