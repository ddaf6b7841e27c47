"""The interface between an optimizer and the function that it minimizes."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from array_api_compat import device

from gpubp.utils import checks
from gpubp.utils.arrays import (
    Array,
    Function,
    Fuse,
    Namespace,
    asarray_like,
    get_namespace,
    repeat_step,
    skip_fusion,
)
from gpubp.utils.devices import use_device_of


class Batch(NamedTuple):
    """A minibatch, from which the cost and its gradient are estimated."""

    rows: Array  # row indices
    key: Array  # the seed of the dropout masks
    dropout: float


class Stepper(Hashable, Protocol):
    """A recordable step: it has no device-to-host transfer. Equal steppers share a recording."""

    @property
    def batch_size(self) -> int | None: ...

    @property
    def ring_count(self) -> int:
        """The number of leading arguments that are ring buffers: written in place, not copied."""

    @property
    def records_immediately(self) -> bool:
        """Whether to record at the first call, because the step nearly always repeats."""

    def build_step(self, problem: Problem) -> Function:
        """Return a function that computes the next values of its leading arguments."""


class Preconditioner(Protocol):
    """An approximate inverse Hessian that is cheap to apply, such as K-FAC."""

    interval: int  # iterations between two estimates

    def estimate_curvature(self, params: Array, grad: Array, key: int) -> tuple[Array, ...]:
        """Return the preconditioner's state at `params`, in a form that only `solve` reads."""

    def solve(self, estimate: tuple[Array, ...], vector: Array) -> Array:
        """Return the approximate inverse Hessian times `vector`."""


class Problem:
    """A function to minimize. The defaults apply to any callable; `Objective` overrides them."""

    xp: Namespace
    fuse: Fuse = staticmethod(skip_fusion)
    rows = 0  # the number of rows available for minibatches
    steps_per_read = 1
    history = 10  # the default number of L-BFGS correction pairs
    identity: str | None = None  # identifies the data and the network
    penalty: str | None = None  # equal `identity` and `penalty` imply the same function
    has_trusted_gradient = False

    # Methods that are valid inside a recorded step.

    def compute(self, params: Array) -> tuple[Array, Array]:
        """Return the cost (0-d) and its gradient."""
        raise NotImplementedError

    def apply_update(
        self, update: Function, batch: Batch | None, accumulators: Sequence[Array], *arrays: Array
    ) -> tuple[Array, ...]:
        """Apply update(xp, grad, *arrays), where `arrays[0]` is the parameter vector.

        `accumulators` holds the sum of the costs and the step count. Their new values are returned
        first, followed by the updated arrays.
        """
        J, grad = self.compute(arrays[0])
        cost_sum, step_count = accumulators
        return cost_sum + J, step_count + 1, *update(self.xp, grad, *arrays)

    # Methods that an optimizer calls between steps.

    def evaluate(self, params: Array) -> tuple[Array, Array]:
        """Run `compute` or replay its recording. Later calls do not overwrite the results."""
        return self.compute(params)

    def make_loop(self, stepper: Stepper) -> Function:
        """Return a function (*arrays, times) that repeats the step `times` times."""
        step = stepper.build_step(self)
        return lambda *arrays, times=1: repeat_step(step, arrays, times)

    def make_constant(self, values: Any, template: Array) -> Array:
        """Copy host values to the device of `template`, converting floats to its dtype."""
        values = np.asarray(values)
        dtype = None if values.dtype.kind == "i" else template.dtype
        return self.xp.asarray(values, dtype=dtype, device=device(template))

    @cached_property
    def constant_cache(self) -> dict[Hashable, Any]:
        """Results of `make_constant` that an optimizer uses at every step."""
        return {}

    def read_values(self, *arrays: Array) -> list[float]:
        """Return the values of 0-d and 1-d arrays, in one transfer if the library allows it."""
        if self.xp is np:
            return [value for array in arrays for value in array.ravel().tolist()]
        joined = self.xp.concat([self.xp.reshape(array, (-1,)) for array in arrays])
        if hasattr(joined, "tolist"):
            return joined.tolist()
        return [float(joined[i]) for i in range(joined.shape[0])]

    def make_epoch_order(self, seed: tuple[int, ...], shuffle: bool) -> tuple[Array, Array]:
        """Return one epoch's permutation of the row indices, and its dropout key."""
        raise NotImplementedError

    def require_vectors(self, count: int, purpose: str) -> None:
        """Raise MemoryError if `count` more parameter vectors are known not to fit."""

    @property
    def preconditioner(self) -> Preconditioner | None:
        return None

    # Methods that the driver calls.

    def copy(self, array: Array) -> Array:
        """Return a copy of `array` in the run's array library, dtype and device."""
        return self.xp.asarray(array, copy=True)

    def prepare_params(self, params: Array) -> Array:
        """Validate the initial parameters and return a copy of them."""
        checks.check_finite(self.xp, "params", params)
        return self.copy(params)

    def plan_run(self, iterations: int, batch_size: int | None) -> None:
        """Prepare for a run of up to `iterations` iterations."""

    def reserve_loops(self) -> AbstractContextManager[Self]:
        """Return a context that yields the problem with exclusive use of its recorded loops."""
        return nullcontext(self)

    def stop_recording(self) -> bool:
        """Free the recordings and disable recording. Return False if nothing was freed."""
        return False

    def detach_array(self, array: Array, caller_params: Any) -> Array:
        """Apply `convert_for_caller`, and copy the array if a recorded loop still writes to it."""
        return array

    def convert_for_caller(self, array: Array, caller_params: Any) -> Array:
        """Return `array` on the host or on the device, to match `caller_params`."""
        return array

    def open_session(self, batch_size: int | None = None) -> AbstractContextManager[Any]:
        """Return the context manager inside which an optimizer computes."""
        return np.errstate(all="ignore")  # the line search rejects a trial that overflows

    def allreduce_any(self, flags: tuple[bool, ...]) -> tuple[bool, ...]:
        """Return the logical OR of each flag over the MPI ranks."""
        return flags

    def check_consistent(self, settings: dict[str, Any]) -> None:
        """Raise ValueError unless `settings` is equal on all MPI ranks."""

    def guard_collectives(self) -> AbstractContextManager[None]:
        """Return a context in which an error on one MPI rank cannot deadlock the others."""
        return nullcontext()


class CallableProblem(Problem):
    """Adapts a `params -> (J, grad)` callable to the `Problem` interface."""

    def __init__(self, function: Function, template: Array) -> None:
        self.function, self.xp, self._template = function, get_namespace(template), template
        self._loops: dict[Stepper, Function] = {}

    def compute(self, params: Array) -> tuple[Array, Array]:
        J, grad = self.function(params)
        # The callable may reuse its output buffer.
        grad = self.xp.asarray(asarray_like(self.xp, grad, params), copy=True)
        if grad.shape != params.shape:
            raise ValueError(f"the gradient has shape {grad.shape}, but params has {params.shape}")
        J = asarray_like(self.xp, J, params)
        return self.xp.reshape(J, ()) if J.ndim else J, grad

    def make_loop(self, stepper: Stepper) -> Function:
        if stepper not in self._loops:
            self._loops[stepper] = super().make_loop(stepper)
        return self._loops[stepper]

    def guard_collectives(self) -> AbstractContextManager[None]:
        return use_device_of(self._template)
