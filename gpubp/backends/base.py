"""The interface of a backend. It runs the functions that it is given, and has no calculus."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from gpubp.utils.arrays import Array, Function, Namespace


class FallBackWarning(RuntimeWarning):
    """An optimized implementation failed or was wrong, so the reference implementation runs."""


class Recording(NamedTuple):
    launch: Callable[[], Any]  # reads the recorded inputs and overwrites the outputs
    outputs: Sequence[Array]
    close: Callable[[], Any]  # frees the recording's memory


class WorkloadSize(NamedTuple):
    """The size of one pass over some rows, from which a backend chooses blocks and threads."""

    row_count: int
    row_flops: int
    row_bytes: int  # of one row's temporaries
    sum_bytes: int  # of one block's result

    def with_row_count(self, row_count: int) -> WorkloadSize:
        return WorkloadSize(row_count, *self[1:])


def split_range(start: int, stop: int, max_length: int) -> Iterator[slice]:
    """Cover a range with the fewest slices of nearly equal length, none over `max_length`."""
    length = stop - start
    count = -(-length // max_length)
    for i in range(count):
        yield slice(start + length * i // count, start + length * (i + 1) // count)


class Backend(ABC):
    """A device and its execution strategy. `gpubp.get_backend` returns one.

    Its arrays are used only inside `open_session`. A *source* is anything that gives a dense block
    when it is indexed by a slice: one of the backend's arrays, or storage on the host.
    """

    name: str  # "cpu" or "cuda:N"
    reason: str  # a sentence that says why this backend was selected
    precision = "float32"  # of float32 products
    xp: Namespace
    steps_per_read: int  # fixed steps between two reads of the cost
    call_flops: float  # flops of a large product in the time of one call from Python
    runs_before_recording: int  # up to which recording a step is not profitable
    # Whether a step that streams its data or spans MPI ranks records each block's part.
    replays_blocks = False

    def __repr__(self) -> str:
        return f"<gpubp backend {self.name}: {self.reason}>"

    @property
    def reference(self) -> Backend:
        """The reference implementation: the same device, through its array library alone."""
        return self

    def get_versions(self) -> dict[str, str]:
        """Return the versions of the device and its libraries."""
        return {}

    def calibrate(self) -> dict[str, dict[str, float]]:
        """Return the `estimate` and the `measured` value of each performance constant."""
        return {}

    @abstractmethod
    def asarray(self, values: Any, dtype: Any = None) -> Array:
        """Convert an array of any library, with no copy if it is already this backend's."""

    @abstractmethod
    def is_resident(self, source: Any) -> bool:
        """Whether a source is one of this backend's arrays."""

    @abstractmethod
    def fits_in_memory(self, nbytes: int) -> bool:
        """Whether data of this size may stay on the device for a whole run."""

    @abstractmethod
    def require_memory(self, nbytes: int, description: str, advice: str) -> None:
        """Raise MemoryError, with the sizes and the advice, unless `nbytes` are free."""

    @abstractmethod
    def read_values(self, *arrays: Array) -> list[float]:
        """Return the values of 0-d arrays and vectors, with one synchronization."""

    @abstractmethod
    def estimate_inverse_flops(self, width: int) -> float:
        """Return the flops of a large product that takes as long as one `linalg.inv`."""

    @abstractmethod
    def open_session(self, workload: WorkloadSize) -> AbstractContextManager[Any]:
        """Return a re-entrant context that configures the device for a workload."""

    @abstractmethod
    def sum_rows(self, function: Function, sources: Sequence[Any], workload: WorkloadSize) -> Array:
        """Return the sum of function(*block) over blocks that cover at least one row."""

    @abstractmethod
    def map_rows(
        self, function: Function, sources: Sequence[Any], workload: WorkloadSize
    ) -> list[Any]:
        """Return function(*block) for each block, in row order."""

    def copy(self, array: Array) -> Array:
        """Copy one of this backend's arrays, in the same memory order."""
        return array.copy(order="K")

    def copy_into(self, target: Array, source: Array) -> None:
        """Copy an array into another of the same shape."""
        target[...] = source

    def copy_arrays(self, targets: Sequence[Array], sources: Sequence[Array]) -> None:
        """As `copy_into` for each pair, inside a recorded step. No target overlaps a source."""
        for target, source in zip(targets, sources, strict=True):
            target[...] = source

    def arrange_targets(self, targets: Array) -> Array:
        """Return a matrix in the memory order that `xp.matmul` gives a result of its shape."""
        return targets

    def prepare_product_inputs(self, inputs: Array, unit_count: int) -> Any:
        """Return a source of a matrix's blocks, in the fastest layout for a layer of this width."""
        return inputs

    def fuse(self, function: Function) -> Function:
        """Return function(xp, *arguments) as one kernel, if the device can generate one."""
        return function

    def fuse_update(self, function: Function) -> Function:
        """As `fuse`, for an optimizer's update: arithmetic on vectors of one length."""
        return self.fuse(function)

    def plan_updates(self, size: int, step_count: float) -> None:  # noqa: B027
        """Prepare for up to `step_count` updates of `size` parameters."""

    def can_record(self, workload: WorkloadSize) -> bool:
        """Whether recording a step of this size on resident data is profitable."""
        return False

    def get_recording_key(self) -> Hashable:
        """Return the session's state on which a recording depends, beside the shapes."""
        return 0

    def record(self, step: Function, inputs: Sequence[Array]) -> Recording:
        """Record step(*inputs). This may run the step, and so change the inputs."""
        raise NotImplementedError

    def report_fallback(self, cause: str) -> None:
        """Warn that the reference implementation replaces an optimized one."""
        message = f"an optimization failed ({cause}), so the slower reference implementation runs"
        warnings.warn(message, FallBackWarning, stacklevel=2)
