"""An objective's L2 penalty, in arrays that are updated in place, so that recordings stay valid."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpubp.backends.host import to_numpy
from gpubp.network import layout
from gpubp.network.cost import make_decay_rates
from gpubp.objective.batch_evaluator import BatchEvaluator
from gpubp.utils import checks
from gpubp.utils.arrays import Array


def _validate_factors(factors: Any, members: int, inputs: int) -> Array:
    factors = np.array(to_numpy(factors), float)
    is_valid = np.isfinite(factors) & (factors > 0)
    if factors.shape not in ((inputs,), (members, inputs)) or not is_valid.all():
        raise ValueError(
            f"input_factors must be a finite number above 0 for each of the {inputs} inputs, or a "
            "row of them for each member"
        )
    return factors


class Penalty:
    def __init__(self, evaluator: BatchEvaluator, total_weights: Sequence[float]) -> None:
        """`total_weights` has each member's m."""
        self._evaluator = evaluator
        self._total_weights = np.broadcast_to(np.array(total_weights), evaluator.members)
        self.lam = 0.0
        self.identity = ""  # equal for equal penalties
        self.input_factors: Array | None = None  # on the host
        self.decay: Array | None = None  # of each parameter; None until lam has been above 0
        self.rates: Array = None  # lam/m, as a 1 x 1 matrix for each member

    def set_lam(self, lam: float, input_factors: Any = None) -> None:
        evaluator, layers = self._evaluator, self._evaluator.architecture.layers
        lam = checks.check_number("lam", lam)
        factors = input_factors
        if factors is not None:
            factors = _validate_factors(factors, evaluator.members, layers[0])
        self.lam, self.input_factors = lam, factors
        self.identity = f"{lam!r} {0 if factors is None else zlib.crc32(factors.tobytes())}"
        rates = lam / self._total_weights[:, None]
        leading = (evaluator.members,) if evaluator.members > 1 else ()
        self.rates = evaluator.backend.asarray(rates.reshape(*leading, 1, 1), evaluator.dtype)
        if self.decay is None and not lam:
            return
        decay = rates.astype(evaluator.dtype) * make_decay_rates(
            np, layers, 1, 1, np.empty(0, evaluator.dtype)
        )
        if factors is not None:
            layout.get_weights(layout.split_thetas(np, decay, layers)[0])[...] *= factors[..., None]
        decay = evaluator.backend.asarray(decay.reshape(*leading, -1))
        if self.decay is None:
            self.decay = decay
        else:
            self.decay[...] = decay
