"""The parameter vector: initialization, and conversion to and from the weight matrices."""

from collections.abc import Sequence
from itertools import pairwise
from math import sqrt
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj

from gpubp.network import layout
from gpubp.utils import checks
from gpubp.utils.arrays import Array, get_namespace
from gpubp.utils.devices import use_device_of
from gpubp.utils.memory import require_memory

_BYTES_PER_PARAMETER = 12  # while a float64 draw and its float32 copy both exist


def as_array(values: Any) -> Array:
    """Return an Array API object unchanged, and anything else as a NumPy array."""
    return values if is_array_api_obj(values) else np.asarray(values)


def roll(params: Array, layers: Sequence[int]) -> list[Array]:
    """Split a parameter vector into weight matrices.

    Parameters
    ----------
    params : array of shape (parameter_count,)
    layers : sequence of int
        The unit count of each layer, from the inputs to the outputs.

    Returns
    -------
    list of arrays of shape (s(l+1), s(l) + 1)
        Copies of the Thetas, with the bias in column 0.

    Raises
    ------
    ValueError
        If the length of `params` does not match `layers`.
    """
    params, layers = as_array(params), checks.check_layers(layers)
    checks.check_vector(params, layout.count_parameters(layers), layers)
    xp = get_namespace(params)
    with use_device_of(params):
        return [T.T for T in layout.split_thetas(xp, xp.asarray(params, copy=True), layers)]


def unroll(thetas: Sequence[Array]) -> Array:
    """Flatten weight matrices in column-major order, as Octave's [Theta1(:); Theta2(:)] does.

    Parameters
    ----------
    thetas : sequence of arrays of shape (s(l+1), s(l) + 1)

    Returns
    -------
    array of shape (parameter_count,)

    Raises
    ------
    ValueError
        If the shapes of consecutive Thetas do not match.
    """
    thetas = [as_array(theta) for theta in thetas]
    if not thetas or any(theta.ndim != 2 for theta in thetas):
        raise ValueError("unroll needs a list of matrices, such as [Theta1, Theta2]")
    for l, (previous, current) in enumerate(pairwise(thetas), start=1):
        if current.shape[1] != previous.shape[0] + 1:
            raise ValueError(
                f"Theta{l} has {previous.shape[0]} rows, so Theta{l + 1} needs "
                f"{previous.shape[0] + 1} columns (the bias first), but has {current.shape[1]}"
            )
    with use_device_of(thetas[0]):
        return layout.join_thetas(get_namespace(thetas[0]), [theta.T for theta in thetas])


def init_params(
    layers: Sequence[int],
    seed: int | None = 0,
    epsilon: float | None = None,
    dtype: Any = "float64",
) -> Array:
    """Draw random initial parameters, on the host so that every backend gets the same ones.

    Parameters
    ----------
    layers : sequence of int
    seed : int or None
    epsilon : float, optional
        Each Theta is uniform in +-epsilon. The default is Glorot initialization,
        sqrt(6 / (inputs + outputs)) for each layer, from which the course takes its 0.12.
    dtype : dtype

    Returns
    -------
    ndarray of shape (parameter_count,)
    """
    layers = checks.check_layers(layers)
    if epsilon is not None:
        epsilon = checks.check_number("epsilon", epsilon, positive=True)
    if seed is not None:
        seed = checks.check_count("seed", seed, minimum=0)
    nbytes = _BYTES_PER_PARAMETER * layout.count_parameters(layers)
    require_memory(nbytes, f"a network of {layers}", "use smaller layers")
    params = np.random.default_rng(seed).uniform(-1, 1, layout.count_parameters(layers))
    for T in layout.split_thetas(np, params, layers):
        T *= epsilon or sqrt(6 / (T.shape[0] - 1 + T.shape[1]))
    return params.astype(dtype, copy=False)
