"""Collective operations for data-parallel training, over MPI or in a single process."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache, wraps
from typing import Any

import numpy as np

from gpubp.backends import Backend, select_backend
from gpubp.backends.cpu.threads import cores, get_affinity
from gpubp.backends.host import is_on_gpu, to_numpy
from gpubp.utils.arrays import Array
from gpubp.utils.logs import suppress_messages

type ErrorReporter = Callable[[BaseException], Any]

_FAILURE_TAG = 32767  # the largest tag that the MPI standard guarantees
_GRACE_SECONDS = 2.0  # how long a failed rank waits to learn whether the others failed too
_LOCAL_RANK_VARIABLES = (  # the node-local rank and size, in MPICH and in Open MPI
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
)
_REPORTED_BY_ROOT = "_gpubp_reported_by_root"  # an attribute of an error raised on all ranks
_guarded_comms: list[Any] = []  # communicators inside a guard


class Communicator:
    """MPI collectives, which every rank must call in the same order.

    Parameters
    ----------
    comm : mpi4py.MPI.Comm, optional
        By default there is a single rank, and MPI is not loaded.
    """

    def __init__(self, comm: Any = None) -> None:
        if comm is not None and not hasattr(comm, "Allreduce"):
            raise ValueError(f"comm must be a communicator such as MPI.COMM_WORLD, not {comm!r}")
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.rank
        self.size: int = 1 if comm is None else comm.size
        if self.size > 1:
            _abort_job_on_uncaught_error()

    def allgather[T](self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        return self.comm.allgather(value) if self.size > 1 else [value]

    def broadcast[T](self, value: T) -> T:
        """Return rank 0's value."""
        if self.size == 1:
            return value
        from mpi4py.util import pkl5  # whose messages may exceed the 2 GiB of a plain broadcast

        return pkl5.Intracomm(self.comm).bcast(value)

    def run_on_root[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only. All ranks return its result or raise its user error."""
        result: Any = None
        local_error = None
        try:
            result = None if self.rank else function()
        except (ValueError, OSError, ImportError) as error:
            local_error = error
        result, root_error = self.broadcast((result, local_error))
        if root_error:
            raise local_error or root_error
        return result

    def broadcast_numbers(self, numbers: list[float]) -> list[float]:
        """Return rank 0's numbers, using one message where `broadcast` needs two."""
        if self.size == 1:
            return numbers
        self.comm.Bcast(buffer := np.array(numbers, np.float64))
        return buffer.tolist()

    def allreduce_any(self, flags: tuple[bool, ...]) -> tuple[bool, ...]:
        """Return, for each flag, whether any rank has set it."""
        if self.size == 1:
            return flags
        return tuple(map(bool, self._allreduce(np.array(flags, np.int32))))

    def allreduce_sum(self, value: Array, backend: Backend) -> Array:
        """Return the sum over ranks, staged through the host since few MPIs are CUDA-aware."""
        return backend.asarray(self._allreduce(to_numpy(value))) if self.size > 1 else value

    def _allreduce(self, value: Array) -> Array:
        local = np.asarray(value, order="C")  # the memory order may depend on the local row count
        self.comm.Allreduce(local, total := np.empty_like(local))
        return total

    def locate_rows(self, row_count: int) -> tuple[int, int]:
        """Return the global index of this rank's first row, and the global row count."""
        counts = self.allgather(row_count)
        return sum(counts[: self.rank]), sum(counts)

    def resolve_dtype(self, dtype: Any, row_count: int) -> Any:
        """Return the common dtype of the ranks that have rows."""
        dtypes = self.allgather((dtype, row_count))
        return np.result_type(*[dtype for dtype, count in dtypes if count] or [dtypes[0][0]])

    def check_consistent(self, settings: dict[str, Any]) -> None:
        """Raise ValueError on every rank if `settings` differ, since collectives would mismatch."""
        root_settings, *other_ranks = self.allgather(settings)
        for rank, remote_settings in enumerate(other_ranks, start=1):
            for name, value in root_settings.items():
                other = remote_settings.get(name)
                if other != value and repr(other) != repr(value):  # by repr, NaN equals NaN
                    raise ValueError(
                        f"{name} is {value} on rank 0 but {other} on rank {rank}; give every rank "
                        "the same"
                    )

    def select_backend(
        self,
        data: Any,
        name: str | Backend,
        precision: str = "float32",
        job_flops: float | None = None,
    ) -> Backend:
        """Select this rank's backend. Ranks on one node divide its cores and take one GPU each.

        `job_flops` is the total over all ranks. Raises ValueError if device types differ.
        """
        if self.comm is None:
            return select_backend(data, name, precision, job_flops=job_flops)
        if any(self.allgather(is_on_gpu(data))):
            job_flops = None
        rank_flops = None if job_flops is None else self.broadcast(job_flops) / self.size
        backend = select_backend(
            data, name, precision, local_rank=self._partition_node(), job_flops=rank_flops
        )
        # The sizes of the K-FAC reductions and the number of collectives depend on the device type.
        self.check_consistent({"the backend": backend.name.partition(":")[0]})
        return backend

    def _partition_node(self) -> int:
        """Limit this rank to its share of the node's cores, and return its node-local rank."""
        from mpi4py import MPI

        node = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        slots, local_cores = [(node.rank, node.size)], get_affinity()
        cores.competing_process_count = sum(
            bool(local_cores & remote) for remote in node.allgather(local_cores)
        )
        node.Free()
        # A communicator may contain only some of the processes launched on this node.
        for rank, size in _LOCAL_RANK_VARIABLES:
            with suppress(KeyError, ValueError):
                slots.append((int(os.environ[rank]), int(os.environ[size])))
        local_rank, cores.local_process_count = max(slots, key=lambda slot: slot[1])
        return local_rank

    def guard_collectives(
        self, report_error: ErrorReporter = traceback.print_exception
    ) -> AbstractContextManager[None]:
        """Return a context manager that prevents a deadlock when only some ranks raise.

        An error on every rank propagates normally. An error on only some goes to `report_error`
        and aborts the job, because the other ranks are blocked in a collective call.
        """
        is_unneeded = self.size == 1 or any(comm is self.comm for comm in _guarded_comms)
        return nullcontext() if is_unneeded else self._abort_on_partial_failure(report_error)

    @contextmanager
    def _abort_on_partial_failure(self, report_error: ErrorReporter) -> Iterator[None]:
        _guarded_comms.append(self.comm)
        try:
            yield
        except BaseException as error:
            if len(failed := self._find_failed_ranks()) == self.size:
                vars(error)[_REPORTED_BY_ROOT] = self.rank > 0
                raise
            try:
                if self.rank != min(failed):  # the lowest failed rank reports, then aborts
                    time.sleep(2 * _GRACE_SECONDS)
                print(f"Rank {self.rank} of {self.size} ends the job.", file=sys.stderr)
                report_error(error)
                sys.stderr.flush()
                time.sleep(0.2)  # the launcher may drop output that arrives after the abort
            finally:
                self.comm.Abort(1)
                os._exit(1)  # the standard makes MPI_Abort best-effort
        finally:
            _guarded_comms.pop()

    def _find_failed_ranks(self) -> set[int]:
        """Notify the other ranks of this failure, and listen for theirs until a timeout."""
        comm, empty_message = self.comm, bytearray()
        other_ranks = set(range(self.size)) - {self.rank}
        sends = [comm.Isend(empty_message, rank, _FAILURE_TAG) for rank in other_ranks]
        receives = {rank: comm.Irecv(empty_message, rank, _FAILURE_TAG) for rank in other_ranks}
        deadline = time.monotonic() + _GRACE_SECONDS
        while not all([request.Test() for request in (*sends, *receives.values())]):  # noqa: C419
            if time.monotonic() > deadline:
                break
            time.sleep(0.005)
        return {self.rank, *[rank for rank, request in receives.items() if request.Test()]}


def with_collective_guard[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function to run in `guard_collectives` for its `comm`, logging on rank 0 only."""

    @wraps(function)
    def guarded_function(*args: P.args, **options: P.kwargs) -> T:
        communicator = Communicator(options.get("comm"))
        with (
            communicator.guard_collectives(),
            suppress_messages(communicator.rank > 0 or options.get("verbose") is False),
        ):
            return function(*args, **options)

    return guarded_function


@cache
def _abort_job_on_uncaught_error() -> None:
    """Install an excepthook, since an error between library calls would also block other ranks."""
    from mpi4py.run import set_abort_status

    previous_hook = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        if getattr(exception[1], _REPORTED_BY_ROOT, False):  # rank 0's abort ends this sleep
            time.sleep(2 * _GRACE_SECONDS)
        previous_hook(*exception)
        set_abort_status(1)

    sys.excepthook = report_and_abort
